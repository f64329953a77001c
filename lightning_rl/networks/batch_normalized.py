"""The networks of FlashSAC and CrossQ, which normalize by the batch from their input on."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_rl.config.imports import ComponentLike
from lightning_rl.errors import InputError
from lightning_rl.networks.ensemble import BatchedLinear
from lightning_rl.networks.normalization import BatchNorm, BatchRenorm, RMSNorm
from lightning_rl.networks.perceptron import (
    Bundled,
    WeightInit,
    checked_widths,
    initialized,
    make_activation,
)
from lightning_rl.networks.residual import Block
from lightning_rl.validation import Count, Positive, PositiveFraction, Whole, validated


class FlashNetwork(Bundled):
    """BatchNorm, a linear embedding, residual blocks, RMSNorm and a linear output.

    A block adds twice over linear, BatchNorm and activation to its input. Only the output has a
    bias.

    Args:
        inputs: The width of the input.
        outputs: The width of the output.
        widths: Of each block. A linear layer joins two blocks that differ.
        residual: False gives each width one plain layer instead: linear, BatchNorm, activation.
        expansion: How many times wider a block is inside.
        activation: A name in `torch.nn`, or a class.
        weight_init: `pytorch`, `orthogonal` or `xavier`.
        output_gain: The scale of the last layer's orthogonal weights.
    """

    @validated()
    def __init__(
        self,
        inputs: int,
        outputs: int,
        widths: Sequence[int] = (256, 256),
        residual: bool = True,
        expansion: Count = 4,
        activation: ComponentLike = "ReLU",
        weight_init: WeightInit = "orthogonal",
        output_gain: float = 1.0,
    ) -> None:
        super().__init__(BatchNorm(inputs))
        if not (sizes := checked_widths("widths", widths)):
            raise InputError("widths: a FlashNetwork needs at least one, such as [128].")

        def linear(before: int, after: int) -> nn.Module:
            return initialized(nn.Linear(before, after, bias=False), weight_init, 1.0)

        def layer(before: int, after: int) -> list[nn.Module]:
            return [linear(before, after), BatchNorm(after), make_activation(activation)]

        for index, (before, width) in enumerate(pairwise([inputs, *sizes])):
            if not residual:
                self.extend(layer(before, width))
                continue
            if index == 0 or before != width:
                self.append(linear(before, width))
            inner = width * expansion
            self.append(Block(nn.Sequential(*layer(width, inner), *layer(inner, width))))
        if residual:
            self.append(RMSNorm(sizes[-1]))
        self.append(initialized(nn.Linear(sizes[-1], outputs), weight_init, output_gain))


class RenormMLP(Bundled):
    """A perceptron with batch renormalization before each linear layer.

    Args:
        inputs: The width of the input.
        outputs: The width of the output.
        widths: Of the hidden layers.
        batch_norm_momentum: How far one batch moves the running statistics.
        batch_norm_eps: Is added to the variance.
        renorm_warmup_steps: Batches of plain batch normalization, before the correction begins.
        activation: A name in `torch.nn`, or a class.
        weight_init: `pytorch`, `orthogonal` or `xavier`.
        output_gain: The scale of the last layer's orthogonal weights.
    """

    @validated()
    def __init__(
        self,
        inputs: int,
        outputs: int,
        widths: Sequence[int] = (256, 256),
        batch_norm_momentum: PositiveFraction = 0.01,
        batch_norm_eps: Positive = 0.001,
        renorm_warmup_steps: Whole = 100_000,
        activation: ComponentLike = "ReLU",
        weight_init: WeightInit = "pytorch",
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        options = (batch_norm_momentum, batch_norm_eps, renorm_warmup_steps)
        sizes = [inputs, *checked_widths("widths", widths)]
        for before, after in pairwise(sizes):
            hidden = initialized(nn.Linear(before, after), weight_init)
            self.extend([BatchRenorm(before, *options), hidden, make_activation(activation)])
        self.append(BatchRenorm(sizes[-1], *options))
        self.append(initialized(nn.Linear(sizes[-1], outputs), weight_init, output_gain))


@torch.no_grad()
def project_weights(network: nn.Module) -> None:
    """Scale each output's weights to length 1, and each normalization's to sqrt(features)."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | BatchedLinear):
            _rescale([layer.weight], 1 if isinstance(layer, BatchedLinear) else -1, 1.0)
        elif isinstance(layer, BatchNorm | RMSNorm):
            _rescale(list(layer.parameters()), -1, math.sqrt(layer.weight.shape[-1]))


def _rescale(parts: Sequence[Tensor], axis: int, length: float) -> None:
    square = torch.cat(list(parts), axis).square().sum(axis, keepdim=True)
    for part in parts:
        part.mul_(length * (square + 1e-12).rsqrt())
