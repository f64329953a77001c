"""A stack of torch's own layers as plain data, so that a checkpoint can rebuild it."""

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from lightning_rl.config.imports import component
from lightning_rl.config.plain_values import plain


def describe_layers(network: nn.Module) -> list[dict[str, Any]] | None:
    """None unless it is a `Sequential` of stock layers that `rebuild_layers` gives back exactly."""
    if not isinstance(network, nn.Sequential) or type(network).forward is not nn.Sequential.forward:
        return None
    if not all(getattr(nn, type(layer).__name__, None) is type(layer) for layer in network):
        return None
    layers = [{"class_path": type(one).__name__, "init_args": _arguments(one)} for one in network]
    with contextlib.suppress(TypeError, ValueError), torch.random.fork_rng(devices=[]):
        rebuilt = rebuild_layers(layers)
        same = [*map(repr, rebuilt)] == [*map(repr, network)]
        if same and rebuilt.state_dict().keys() == network.state_dict().keys():
            return layers
    return None


def rebuild_layers(layers: list[dict[str, Any]]) -> nn.Sequential:
    """Undo `describe_layers`, with new weights."""
    found = [component("model.activation", layer, "torch.nn") for layer in layers]
    return nn.Sequential(*(create(**arguments) for create, arguments in found))


def _arguments(layer: nn.Module) -> dict[str, Any]:
    """Torch's layers keep each argument of their constructor under its own name."""
    names = [name for name in inspect.signature(type(layer)).parameters if hasattr(layer, name)]
    return {
        name: layer.bias is not None if name == "bias" else plain(getattr(layer, name))
        for name in names
    }
