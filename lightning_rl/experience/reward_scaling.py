"""Reward normalization."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_rl.experience.rollout import Rollout
from lightning_rl.functional import running_returns
from lightning_rl.policy.normalizer import CLIP, Normalizer, Summation
from lightning_rl.transfers import upload

BOUND = 5.0

Gathering = Callable[[float], list[float]]
"""Gives every rank's number."""


class RewardScaler(nn.Module):
    """Divides rewards by the discounted return's standard deviation (Engstrom et al., 2020)."""

    carried = ("returns",)

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.normalizer = Normalizer((), center=False)
        self.returns: Tensor | None = None

    @property
    def scale(self) -> Tensor:
        """What rewards are multiplied by."""
        return self.normalizer.scale

    def update(
        self, rollout: Rollout, summed: Summation | None = None, gathered: Gathering | None = None
    ) -> None:
        """Add a rollout's running returns to the statistics."""
        device = self.normalizer.scale.device
        reward, start = upload(rollout.steps.reward, device), upload(rollout.steps.start, device)
        so_far = (0.0 if self.returns is None else upload(self.returns, device)) * ~start[0]
        returns, self.returns = running_returns(reward.double(), start[1:], so_far, self.gamma)
        valid = rollout.valid
        self._take(
            returns.flatten() if valid.all() else returns[upload(valid, device)], summed, gathered
        )

    def _take(self, returns: Tensor, summed: Summation | None, gathered: Gathering | None) -> None:
        self.normalizer.update(returns, summed)

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * self.scale).clamp(-CLIP, CLIP)


class BoundedRewardScaler(RewardScaler):
    """Scales rewards further, until the largest discounted return so far is at most `BOUND`.

    So none is clipped, which would make a rare large reward count as much as a smaller one.
    """

    largest: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__(gamma)
        self.register_buffer("largest", torch.tensor(0.0))

    @property
    def scale(self) -> Tensor:
        bounded = torch.minimum(self.normalizer.scale, BOUND / self.largest)
        return torch.where(self.largest > 0, bounded, 1.0)

    def forward(self, reward: Tensor) -> Tensor:
        return reward * self.scale

    def _take(self, returns: Tensor, summed: Summation | None, gathered: Gathering | None) -> None:
        super()._take(returns, summed, gathered)
        self.largest.copy_(torch.cat([self.largest[None], returns.abs()]).max())
        if gathered is not None:
            self.largest.fill_(max(gathered(float(self.largest))))
