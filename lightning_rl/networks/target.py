"""Target networks."""

import copy
from typing import Any

import torch
from torch import nn


class Target(nn.Module):
    """A slow copy of a network. No optimizer touches it, and its mode never changes.

    Call it like the network. `copy` is the network itself, for its other methods.

    Args:
        source: The trained network.
        training: Run in training mode, with the statistics of each batch and with its own noise.
    """

    def __init__(self, source: nn.Module, training: bool = False) -> None:
        super().__init__()
        self._mode = training
        self._copy_from(source)

    def _copy_from(self, source: nn.Module) -> None:
        self.copy = copy.deepcopy(source).requires_grad_(False).train(self._mode)
        self._originals = list(source.modules())

    def renew_if_outdated(self) -> None:
        """Copy the source again if a part of it has been replaced, as a subclass's `build` may."""
        if list(self._originals[0].modules()) != self._originals:
            self._copy_from(self._originals[0])

    def catch_up(self) -> None:
        """Take the source's weights as they are now."""
        self.follow(self._originals[0], 1.0)

    def forward(self, *inputs: Any) -> Any:
        return self.copy(*inputs)

    def train(self, mode: bool = True) -> "Target":
        return self

    def follow(self, source: nn.Module, tau: float) -> None:
        """Move weights and buffers a fraction `tau` of the way to those of `source`."""
        own = (*self.copy.parameters(), *self.copy.buffers())
        with torch.no_grad():
            for old, new in zip(own, (*source.parameters(), *source.buffers()), strict=True):
                if tau < 1 and old.is_floating_point():
                    old.lerp_(new, tau)
                else:
                    old.copy_(new)
