"""Twin Delayed DDPG, from Fujimoto et al. (2018), arXiv:1802.09477."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.ddpg import DDPG


class TD3(DDPG):
    """DDPG with three guards against overestimation.

    It bootstraps from the lower of twin critics (section 4.2), updates the actor and the targets
    less often than the critics (5.2), and smooths the target action with noise (5.3).

    Args:
        policy_delay: Critic updates for each actor update.
        target_policy_noise: The spread of the noise on the target action.
        target_noise_clip: The bound on that noise.
    """

    critic_count = 2

    def __init__(
        self,
        *,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.policy_delay = checks.count("model.policy_delay", policy_delay)
        self.target_policy_noise = checks.number(
            "model.target_policy_noise", target_policy_noise, 0
        )
        self.target_noise_clip = checks.number("model.target_noise_clip", target_noise_clip, 0)

    def target_action(self, features: Tensor) -> Tensor:
        """Target policy smoothing, eq. 14."""
        action = super().target_action(features)
        noise = self.target_policy_noise * torch.randn_like(action)
        return (action + noise.clamp(-self.target_noise_clip, self.target_noise_clip)).clamp(-1, 1)
