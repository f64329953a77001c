"""Independent copies of a network that are called as one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.errors import InputError
from lightning_rl.networks.modes import ELEMENTWISE
from lightning_rl.networks.normalization import Stackable
from lightning_rl.networks.residual import Block
from lightning_rl.validation import Count, validated


class Ensemble(nn.Module):
    """Members with their own weights and statistics, whose outputs are stacked on a first axis.

    In a `Sequential`, each linear layer of all members runs as one batched product. Any other
    module runs once for each member, and may take several inputs and return a tuple or a dict.

    Args:
        member: A function that makes one member, or a module. Its copies are initialized by each
            layer's `reset_parameters`, so pass a function to keep another initialization.
        count: How many members.
    """

    @validated()
    def __init__(self, member: Callable[[], nn.Module] | nn.Module, count: Count) -> None:
        super().__init__()
        self.count = count
        members = [
            _fresh_copy(member) if isinstance(member, nn.Module) else member()
            for _ in range(self.count)
        ]
        first: Any = members[0]
        layered = type(first).forward is nn.Sequential.forward and _is_plain(first)
        # A layer that stands twice in a member must keep one set of weights.
        if layered and len(set(first)) == len(first) > 0:
            self.network = nn.Sequential(*map(_joined, zip(*members, strict=True)))
        else:
            self.network = nn.Sequential(EachMember(members))

    def forward(self, *inputs: Tensor) -> Any:
        """`[batch, ...]` inputs, which all members share, to `[member, batch, ...]`."""
        x: Any = [one.expand(self.count, *one.shape) for one in inputs]
        for index, layer in enumerate(self.network):
            x = layer(x) if index else layer(*x)
        return x

    def member(self, index: int, *inputs: Tensor) -> Any:
        """One member's output. Of a perceptron, it costs no more than one member does."""
        if any(isinstance(layer, Stackable | Block) for layer in self.network):
            return self(*inputs)[index]
        x: Any = inputs
        for position, layer in enumerate(self.network):
            own = layer.members[index] if isinstance(layer, EachMember) else layer
            given = (x,) if position else x
            x = layer.member(index, *given) if isinstance(layer, BatchedLinear) else own(*given)
        return x


class Critics(Ensemble):
    """Independent estimates of an action's value."""

    def forward(self, features: Tensor, action: Tensor) -> Tensor:  # type: ignore[override]
        """`[critic, batch]`, or `[critic, batch, outputs]` where a critic has several."""
        values: Tensor = super().forward(torch.cat([features, action], 1))
        return values.squeeze(2).float()

    def first(self, features: Tensor, action: Tensor) -> Tensor:
        """The first critic alone, `[batch]` or `[batch, outputs]`."""
        values: Tensor = self.member(0, torch.cat([features, action], 1))
        return values.squeeze(1).float()


class BatchedLinear(nn.Module):
    """The members' linear layers as one product, on `[member, batch, ..., features]`."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in members]))
        biases = [layer.bias.detach()[None] for layer in members if layer.bias is not None]
        self.bias = nn.Parameter(torch.stack(biases)) if biases else None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > 3:
            return self.forward(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])
        if self.weight.shape[2] == 1:  # a sum fuses with its neighbours, and a thin product cannot
            product = (x * self.weight.mT).sum(2, keepdim=True)
        else:
            product = torch.bmm(x, self.weight)
        return product if self.bias is None else product + self.bias

    def member(self, index: int, x: Tensor) -> Tensor:
        """One member's layer."""
        product = x @ self.weight[index]
        return product if self.bias is None else product + self.bias[index]


class EachMember(nn.Module):
    """Any other layer: each member's own runs on that member's share of the inputs."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, *inputs: Tensor) -> Any:
        # Copies, since a layer may work in place on what the members share.
        outputs = [own(*(x[i].clone() for x in inputs)) for i, own in enumerate(self.members)]
        if isinstance(outputs[0], Tensor):
            return torch.stack(outputs)
        if isinstance(outputs[0], dict):
            return {key: torch.stack([own[key] for own in outputs]) for key in outputs[0]}
        return tuple(torch.stack(parts) for parts in zip(*outputs, strict=True))


def _joined(layers: Sequence[Any]) -> nn.Module:
    first = layers[0]
    if not _is_plain(first):
        return EachMember(layers)
    if type(first) is nn.Linear:
        return BatchedLinear(layers)
    if type(first) is Block:
        branches = zip(*(block.branch for block in layers), strict=True)
        return Block(nn.Sequential(*map(_joined, branches)))
    if isinstance(first, Stackable):
        for name in first.state_dict():
            getattr(first, name).data = torch.stack([getattr(one, name).data for one in layers])
        return first
    return first if type(first) in ELEMENTWISE else EachMember(layers)


def _is_plain(module: nn.Module) -> bool:
    """Whether nothing would be lost if its own call were skipped: no hook, and nothing frozen."""
    frozen = any(not weight.requires_grad for weight in module.parameters(recurse=False))
    return not (frozen or module._forward_hooks or module._forward_pre_hooks)


def _fresh_copy(module: nn.Module) -> nn.Module:
    fresh = copy.deepcopy(module)
    for layer in fresh.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
        elif any(
            w.requires_grad and w.unique().numel() > 1 for w in layer.parameters(recurse=False)
        ):
            raise InputError(
                f"Ensemble: {type(layer).__name__} has no reset_parameters, so its copies would be "
                "equal. Pass a function that makes one member."
            )
    return fresh
