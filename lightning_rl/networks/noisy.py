"""Noisy networks, from Fortunato et al. (2018), arXiv:1706.10295."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FIRST_NOISE = 0.5


class NoisyLinear(nn.Module):
    """A linear layer whose weights have learned, factorized Gaussian noise, eqs. 9 to 11.

    In training each call draws one sample of the weights, and in evaluation it uses their means.
    """

    reads_mode = True
    explores = False

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        std = _FIRST_NOISE / layer.in_features**0.5
        self.weight_std = nn.Parameter(torch.full_like(layer.weight, std))
        self.bias_std = nn.Parameter(torch.full((layer.out_features,), std))

    def forward(self, x: Tensor) -> Tensor:
        mean = linear(x, self.weight, self.bias)
        if not (self.training or self.explores):
            return mean
        rows = len(x) if self.explores else 1
        noise = torch.randn(rows, sum(self.weight.shape), device=x.device)
        after, before = (noise.sign() * noise.abs().sqrt()).split(list(self.weight.shape), 1)
        return mean + linear(x * before, self.weight_std, self.bias_std) * after


def with_noise(network: nn.Module) -> nn.Module:
    """The network, with each of its linear layers made noisy."""
    if type(network) is nn.Linear:
        return NoisyLinear(network)
    for name, child in network.named_children():
        setattr(network, name, with_noise(child))
    return network


@contextlib.contextmanager
def exploring(network: nn.Module) -> Iterator[None]:
    """For a block, give each row its own sample of the weights, in any mode."""
    layers = [layer for layer in network.modules() if isinstance(layer, NoisyLinear)]
    for layer in layers:
        layer.explores = True
    try:
        yield
    finally:
        for layer in layers:
            layer.explores = False
