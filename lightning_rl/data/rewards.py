"""Reward normalization."""

from torch import Tensor, nn

from lightning_rl.data.rollout import Rollout
from lightning_rl.functional import running_returns
from lightning_rl.policy.normalizer import CLIP, Normalizer, Summation
from lightning_rl.transfers import upload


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
        device = self.normalizer.scale.device
        reward, start = (upload(rollout.stored(name), device) for name in ("reward", "start"))
        so_far = (0.0 if self.returns is None else upload(self.returns, device)) * ~start[0]
        returns, self.returns = running_returns(reward.double(), start[1:], so_far, self.gamma)
        valid = rollout.valid
        self.normalizer.update(
            returns.flatten() if valid.all() else returns[upload(valid, device)], summed
        )

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * self.normalizer.scale).clamp(-CLIP, CLIP)
