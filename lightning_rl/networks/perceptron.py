"""The multilayer perceptron, and the choices that every bundled network shares."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import nn

from lightning_rl.config.imports import ComponentLike, component
from lightning_rl.errors import InputError, first_line
from lightning_rl.validation import Count, checked, validated

WeightInit = Literal["pytorch", "orthogonal", "xavier"]
Norm = Literal["layer", "batch"]
HIDDEN_GAIN = math.sqrt(2)
_NORMS = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d}


class Bundled(nn.Sequential):
    """One of the package's networks. It takes a model's `net_arch`, `activation`, `weight_init`."""

    def __getitem__(self, index: Any) -> Any:
        """A slice is a plain `Sequential`, since it is no longer a whole network."""
        found = list(self)[index]
        return nn.Sequential(*found) if isinstance(index, slice) else found


class MLP(Bundled):
    """Hidden layers and a linear output, from `[batch, inputs]` to `[batch, outputs]`.

    As a model's `actor_network` or `critic_network`, it takes the model's `net_arch`, `activation`
    and `weight_init` unless it is given its own.

    Args:
        inputs: The width of the input.
        outputs: The width of the output.
        widths: Of the hidden layers.
        norm: `layer` or `batch` normalizes each hidden layer before its activation.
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
        norm: Norm | None = None,
        activation: ComponentLike = "ReLU",
        weight_init: WeightInit = "pytorch",
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        sizes = [inputs, *checked_widths("widths", widths)]
        for before, after in pairwise(sizes):
            self.append(initialized(nn.Linear(before, after), weight_init))
            if norm is not None:
                self.append(make_norm(norm, after))
            self.append(make_activation(activation))
        self.append(initialized(nn.Linear(sizes[-1], outputs), weight_init, output_gain))


def initialized(layer: nn.Linear | nn.Conv2d, weight_init: str, gain: float = HIDDEN_GAIN) -> Any:
    """The layer with its weights drawn by `weight_init`. Only the orthogonal one uses `gain`."""
    if weight_init != "pytorch":
        if weight_init == "orthogonal":
            nn.init.orthogonal_(layer.weight, gain)
        else:
            nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer


def make_norm(norm: str | None, width: int) -> nn.Module:
    """LayerNorm, BatchNorm, or for None no change."""
    return nn.Identity() if norm is None else _NORMS[norm](width)


def make_activation(activation: ComponentLike) -> nn.Module:
    """A new layer of the given activation."""
    create, arguments = component("model.activation", activation, "torch.nn")
    layer: nn.Module = create(**arguments)
    return layer


def checked_widths(setting: str, widths: Any) -> list[int]:
    """A list of hidden widths."""
    if not isinstance(widths, list | tuple):
        raise InputError(f"{setting}: expected widths such as [256, 256], got {widths!r}.")
    return [checked(setting, width, Count) for width in widths]


def checked_activation(activation: Any) -> Any:
    """`model.activation`, once it has been tried on a batch."""
    create, arguments = component("model.activation", activation, "torch.nn")
    try:
        if create(**arguments)(torch.zeros(2, 4)).shape != (2, 4):
            raise ValueError("it changes the shape")
    except Exception as error:
        raise InputError(
            f"model.activation: {activation} cannot serve as one ({first_line(error)}). Try ReLU."
        ) from error
    return activation
