"""Normalization layers that also run for all members of an `Ensemble` at once.

They take `[batch, feature]` or `[member, batch, feature]`, and their tensors are `[1, feature]` or
`[member, 1, feature]`.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.transfers import download, upload


class Stackable(nn.Module):
    """A layer whose copies become one layer when their tensors are stacked."""


class RMSNorm(Stackable):
    """Scales each row to a root mean square of 1 (Zhang and Sennrich, 2019)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, width))

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


class BatchNorm(Stackable):
    """Batch normalization (Ioffe and Szegedy, 2015). Evaluation uses the running statistics."""

    reads_mode = True
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, momentum: float = 0.01, eps: float = 1e-5) -> None:
        super().__init__()
        self.momentum, self.eps = momentum, eps
        self.weight = nn.Parameter(torch.ones(1, width))
        self.bias = nn.Parameter(torch.zeros(1, width))
        self.register_buffer("running_mean", torch.zeros(1, width))
        self.register_buffer("running_var", torch.ones(1, width))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            scale = (self.running_var + self.eps).rsqrt() * self.weight
            return (x - self.running_mean) * scale + self.bias
        rows = x.shape[-2]
        mean = x.float().mean(-2, keepdim=True)
        centered = x - mean
        variance = centered.square().mean(-2, keepdim=True)
        scale, shift = self.coefficients(mean, variance, rows)
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (rows / max(rows - 1, 1)), self.momentum)
        return centered * scale + shift

    def coefficients(self, mean: Tensor, variance: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """What multiplies a centered batch in training, and what is then added."""
        return (variance + self.eps).rsqrt() * self.weight, self.bias


class BatchRenorm(BatchNorm):
    """After `warmup` batches, corrects each one towards the running statistics (Ioffe, 2017)."""

    batches: Tensor

    def __init__(self, width: int, momentum: float, eps: float, warmup: int) -> None:
        super().__init__(width, momentum, eps)
        self.warmup = warmup
        self.register_buffer("batches", torch.zeros(1, 1, dtype=torch.long))

    def coefficients(self, mean: Tensor, variance: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        std = (variance * (rows / max(rows - 1, 1)) + self.eps).sqrt()
        with torch.no_grad():
            running_std, is_warm = (self.running_var + self.eps).sqrt(), self.batches > self.warmup
            r = torch.where(is_warm, (std / running_std).clamp(1 / 3, 3), 1)
            d = torch.where(is_warm, ((mean - self.running_mean) / running_std).clamp(-5, 5), 0)
            self.batches += 1
        return r / std * self.weight, d * self.weight + self.bias


def average_statistics(
    network: nn.Module, summed: Callable[[np.ndarray], np.ndarray], ranks: int
) -> None:
    """Give every rank the mean of the running statistics that each took from its batches."""
    names = ("running_mean", "running_var")
    statistics = [x for name, x in network.named_buffers() if name.endswith(names)]
    if statistics:
        total = summed(download(torch.cat([x.flatten() for x in statistics])))
        means = upload(total / ranks, statistics[0].device)
        for x, mean in zip(statistics, means.split([x.numel() for x in statistics]), strict=True):
            x.copy_(mean.view_as(x))
