"""Running means and variances."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.transfers import quick_views

CLIP = 10.0
EPSILON, FINE_EPSILON = 1e-8, 1e-16
"""Added to a variance. The first suits pixels. The second lets numbers in any units count alike."""
_FROZEN = 1e18

Summation = Callable[[np.ndarray], np.ndarray]
"""Adds an array up over all ranks."""


class Normalizer(nn.Module):
    """Standardizes and clips. The statistics change only in `update`, so evaluation is frozen."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor
    epsilon: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        center: bool = True,
        clip: float = CLIP,
        epsilon: float = FINE_EPSILON,
    ) -> None:
        super().__init__()
        self.center, self.clip = center, clip
        self.register_buffer("count", torch.tensor(0.0, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("epsilon", torch.tensor(epsilon, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) * self.scale).clamp(-self.clip, self.clip)

    def freeze(self) -> None:
        """Count so many samples that no new one moves the statistics, in this run or a resume."""
        self.count.fill_(_FROZEN)

    @property
    def is_frozen(self) -> bool:
        """Whether `freeze` was called, here or in the run that these statistics come from."""
        return bool(self.count >= _FROZEN)

    def update(self, batch: Tensor, summed: Summation | None = None) -> None:
        """Merge `[sample, ...]` into the statistics, by the method of Chan et al. (1979)."""
        samples, count, mean, variance, shift, scale, epsilon = quick_views(
            batch, *self._buffers.values()
        )
        deviation = samples - mean
        added, first, second = len(batch), deviation.sum(0), (deviation**2).sum(0)
        if summed is not None:
            sums = [torch.as_tensor(x).cpu() for x in (first * 0 + added, first, second)]
            over_ranks = torch.from_numpy(summed(torch.stack(sums).numpy())).to(self.mean.device)
            (counts, first, second) = quick_views(*over_ranks)
            added = int(counts.reshape(-1)[0])
        if not added:
            return
        total = count + added
        variance[...] = ((variance * count + second) / total - (first / total) ** 2).clip(0.0)
        mean += first / total
        count[...] = total
        shift[...] = mean * self.center
        scale[...] = (variance + epsilon) ** -0.5
