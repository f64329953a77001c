"""Training and evaluation mode, for the layers that act differently in the two."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

ELEMENTWISE = (
    *(nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.SELU, nn.CELU),
    *(nn.Sigmoid, nn.Softplus, nn.Softsign, nn.ReLU6, nn.Hardtanh, nn.Hardswish, nn.Identity),
)
"""Activations that have no state and treat each number alone."""

_INDIFFERENT = (
    *ELEMENTWISE,
    *(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.Flatten, nn.Sequential, nn.ModuleList),
)


def mode_dependent(network: nn.Module) -> list[nn.Module]:
    """The layers that may read their mode, such as BatchNorm, Dropout and any of a user's own."""
    return [
        layer
        for layer in network.modules()
        if getattr(layer, "reads_mode", False)
        or not (type(layer) in _INDIFFERENT or type(layer).__module__.startswith("lightning_rl."))
    ]


@contextlib.contextmanager
def evaluating(network: nn.Module | Iterable[nn.Module]) -> Iterator[None]:
    """Run a network in evaluation mode for a block. Each layer then gets its own mode back.

    So a layer that the user has frozen with `eval()` stays frozen. It works in a compiled update.
    """
    layers = mode_dependent(network) if isinstance(network, nn.Module) else network
    training = [layer for layer in layers if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
