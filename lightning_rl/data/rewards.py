"""Reward normalization."""

import torch
from torch import Tensor, nn

from lightning_rl.data.rollout import Rollout
from lightning_rl.functional import running_returns
from lightning_rl.policy.normalizer import CLIP, Normalizer, Summation


class RewardScaler(nn.Module):
    """Divides rewards by the discounted return's standard deviation (Engstrom et al., 2020)."""

    carried = ("returns",)

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.normalizer = Normalizer((), center=False)
        self.returns: Tensor | None = None

    def update(self, rollout: Rollout, summed: Summation | None = None) -> None:
        """Add a rollout's running returns to the statistics."""
        arrays = (rollout.reward, rollout.start, rollout.valid)
        reward, start, valid = (
            torch.as_tensor(x, device=self.normalizer.scale.device) for x in arrays
        )
        carried = torch.as_tensor(
            0.0 if self.returns is None else self.returns, device=reward.device
        )
        so_far = carried * ~start[0]
        returns, self.returns = running_returns(reward.double(), start[1:], so_far, self.gamma)
        self.normalizer.update(returns[valid], summed)

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * self.normalizer.scale).clamp(-CLIP, CLIP)
