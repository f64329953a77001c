"""Running means and variances."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

CLIP = 10.0
EPSILON = 1e-8

Summation = Callable[[np.ndarray], np.ndarray]
"""Adds an array up over all ranks."""


class Normalizer(nn.Module):
    """Standardizes and clips. The statistics change only in `update`, so evaluation is frozen."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], center: bool = True) -> None:
        super().__init__()
        self.center = center
        self.register_buffer("count", torch.tensor(0.0, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) * self.scale).clamp(-CLIP, CLIP)

    def update(self, batch: np.ndarray, summed: Summation | None = None) -> None:
        """Merge `[sample, ...]` into the statistics, by the method of Chan et al. (1979)."""
        count, mean, variance = (t.cpu().numpy() for t in (self.count, self.mean, self.variance))
        deviation = batch - mean
        sums = np.stack([np.full(mean.shape, len(batch)), deviation.sum(0), (deviation**2).sum(0)])
        added, first, second = summed(sums) if summed else sums
        if not (total := count + added.flat[0]):
            return
        mean = mean + first / total
        variance = np.maximum((variance * count + second) / total - (first / total) ** 2, 0.0)
        results = {"count": total, "mean": mean, "variance": variance}
        results |= {"shift": mean * self.center, "scale": (variance + EPSILON) ** -0.5}
        for name, value in results.items():
            self.get_buffer(name).copy_(torch.as_tensor(value))
