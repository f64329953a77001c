"""A residual network with normalization before each block, as in SimBa (Lee et al., 2025)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from lightning_rl.config.imports import ComponentLike
from lightning_rl.errors import InputError
from lightning_rl.networks.perceptron import (
    Bundled,
    Norm,
    WeightInit,
    checked_widths,
    initialized,
    make_activation,
    make_norm,
)
from lightning_rl.validation import Count, validated


class Residual(Bundled):
    """A linear embedding, residual blocks, a last normalization and a linear output.

    As a model's `actor_network` or `critic_network`, it takes the model's `net_arch`, `activation`
    and `weight_init` unless it is given its own.

    Args:
        inputs: The width of the input.
        outputs: The width of the output.
        widths: Of each block. A linear layer joins two blocks that differ.
        norm: `layer`, `batch` or None.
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
        norm: Norm | None = "layer",
        expansion: Count = 4,
        activation: ComponentLike = "ReLU",
        weight_init: WeightInit = "pytorch",
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        if not (sizes := checked_widths("widths", widths)):
            raise InputError("widths: a Residual needs at least one block, such as [128].")
        for index, (before, width) in enumerate(pairwise([inputs, *sizes])):
            if index == 0 or before != width:
                self.append(initialized(nn.Linear(before, width), weight_init, 1.0))
            inner = width * expansion
            branch = nn.Sequential(
                make_norm(norm, width),
                initialized(nn.Linear(width, inner), weight_init),
                make_activation(activation),
                initialized(nn.Linear(inner, width), weight_init, 1.0),
            )
            self.append(Block(branch))
        self.append(make_norm(norm, sizes[-1]))
        self.append(initialized(nn.Linear(sizes[-1], outputs), weight_init, output_gain))


class Block(nn.Module):
    """Adds a branch's output to its input."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.branch(x)
        return x + change
