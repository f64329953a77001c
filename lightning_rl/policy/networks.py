"""Multilayer perceptrons, alone and as ensembles."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl import checks
from lightning_rl.errors import InputError, first_line
from lightning_rl.settings.imports import component

WEIGHT_INITS = ("pytorch", "orthogonal", "xavier")
HIDDEN_GAIN = math.sqrt(2)


@dataclass(frozen=True)
class Layers:
    """Makes layers with one choice of activation and initialization."""

    activation: Callable[[], nn.Module]
    weight_init: str

    def initialized(self, layer: nn.Linear | nn.Conv2d, gain: float = HIDDEN_GAIN) -> nn.Module:
        """Apply the initialization. Only the orthogonal one uses `gain`."""
        if self.weight_init != "pytorch":
            if self.weight_init == "orthogonal":
                nn.init.orthogonal_(layer.weight, gain)
            else:
                nn.init.xavier_uniform_(layer.weight)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
        return layer

    def mlp(
        self, inputs: int, widths: Sequence[int], outputs: int, output_gain: float = 1.0
    ) -> nn.Sequential:
        """Hidden layers of `widths`, then a linear output."""
        sizes = [inputs, *widths]
        layers: list[nn.Module] = []
        for before, after in pairwise(sizes):
            layers += [self.initialized(nn.Linear(before, after)), self.activation()]
        return nn.Sequential(*layers, self.initialized(nn.Linear(sizes[-1], outputs), output_gain))


class EnsembleLinear(nn.Module):
    """Independent linear layers as one batched product, `[member, batch, features]`."""

    def __init__(self, members: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in members]))
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in members]))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.shape[2] == 1:  # a sum fuses with its neighbours, and a thin product cannot
            return (x * self.weight.mT).sum(2, keepdim=True) + self.bias
        return torch.bmm(x, self.weight) + self.bias


class Critics(nn.Module):
    """Independent estimates of an action's value."""

    def __init__(self, count: int, inputs: int, widths: Sequence[int], layers: Layers) -> None:
        super().__init__()
        self.count = count
        members = [layers.mlp(inputs, widths, 1) for _ in range(count)]
        self.network = nn.Sequential(
            *(
                EnsembleLinear(group) if isinstance(group[0], nn.Linear) else group[0]
                for group in zip(*members, strict=True)
            )
        )

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """`[batch, features]` and `[batch, action]` to `[critic, batch]`."""
        x = torch.cat([features, action], 1).expand(self.count, -1, -1)
        values: Tensor = self.network(x)
        return values.squeeze(2).float()

    def first(self, features: Tensor, action: Tensor) -> Tensor:
        """The first critic alone, `[batch]`, at the cost of one."""
        x = torch.cat([features, action], 1)
        for layer in self.network:
            x = x @ layer.weight[0] + layer.bias[0] if type(layer) is EnsembleLinear else layer(x)
        return x.squeeze(1).float()


class Dueling(nn.Module):
    """Separate value and advantage streams, eq. 9 of Wang et al. (2016)."""

    def __init__(self, inputs: int, widths: Sequence[int], actions: int, layers: Layers) -> None:
        super().__init__()
        self.value = layers.mlp(inputs, widths, 1)
        self.advantage = layers.mlp(inputs, widths, actions)

    def forward(self, features: Tensor) -> Tensor:
        advantage: Tensor = self.advantage(features)
        value: Tensor = self.value(features)
        return value + advantage - advantage.mean(1, keepdim=True)


def checked_widths(net_arch: Any, critic_key: str) -> dict[str, list[int]]:
    """`model.net_arch`, as the widths that it gives for `pi` and for the critic."""
    keys = dict.fromkeys(("pi", critic_key))
    if isinstance(net_arch, Mapping):
        given = checks.options("model.net_arch", net_arch, keys)
    else:
        given = dict.fromkeys(keys, net_arch)
    if not all(isinstance(widths, list | tuple | None) for widths in given.values()):
        raise InputError(f"model.net_arch: expected widths such as [256, 256], got {net_arch!r}.")
    return {
        key: [checks.count("model.net_arch", width) for width in widths]
        for key, widths in given.items()
        if widths is not None
    }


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
