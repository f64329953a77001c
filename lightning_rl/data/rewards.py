"""Reward normalization."""

import numpy as np
from torch import nn

from lightning_rl.data.rollout import Rollout
from lightning_rl.functional import running_returns
from lightning_rl.policy.normalizer import CLIP, Normalizer, Summation


class RewardScaler(nn.Module):
    """Divides rewards by the spread of the discounted return (Engstrom et al., 2020)."""

    carried = ("returns",)

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.normalizer = Normalizer((), center=False)
        self.returns: np.ndarray | None = None

    def update(self, rollout: Rollout, summed: Summation | None = None) -> None:
        """Add a rollout's running returns to the statistics."""
        so_far = np.where(rollout.start[0], 0.0, 0.0 if self.returns is None else self.returns)
        returns, self.returns = running_returns(rollout.reward, rollout.done, so_far, self.gamma)
        self.normalizer.update(returns[rollout.valid], summed)

    def forward(self, reward: np.ndarray) -> np.ndarray:
        return (reward * self.normalizer.scale.item()).clip(-CLIP, CLIP)
