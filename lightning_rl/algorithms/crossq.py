"""CrossQ, from Bhatt et al. (2024), arXiv:1902.05605."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.algorithms.sac import SAC
from lightning_rl.config.imports import ComponentLike
from lightning_rl.networks.choice import NetArch
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.validation import Count

_ADAM = {"class_path": "torch.optim.Adam", "init_args": {"betas": [0.5, 0.999]}}
_WIDTHS = {"pi": [256, 256], "qf": [1024, 1024]}


class CrossQ(SAC):
    """SAC with batch renormalization in place of target networks.

    Args:
        critic_network: In place of each critic's perceptron. It needs batch normalization.
    """

    takes_discrete_actions = False

    def __init__(
        self,
        *,
        net_arch: NetArch = _WIDTHS,
        actor_network: ComponentLike | None = "RenormMLP",
        critic_network: ComponentLike | None = "RenormMLP",
        policy_delay: Count | None = 3,
        learning_rate: ScheduleLike = 1e-3,
        optimizer: ComponentLike = _ADAM,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            net_arch=net_arch,
            actor_network=actor_network,
            critic_network=critic_network,
            policy_delay=policy_delay,
            learning_rate=learning_rate,
            optimizer=optimizer,
            **kwargs,
        )

    def build_targets(self) -> None:
        """There are none."""

    def update_targets(self) -> None:
        """There are none."""

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The soft Bellman error, with the critics as their own targets.

        Stored actions and the policy's next ones are distributed differently. One pass over both
        normalizes them with the same statistics, those of their mixture.
        """
        with torch.no_grad(), evaluating(self.policy.actor):
            action, log_prob = self.policy.actor(self.actor_features(batch.next_obs)).sample()
        features = [self.critic_encoder(obs) for obs in (batch.obs, batch.next_obs)]
        joined = self.critics(torch.cat(features), torch.cat([batch.action, action]))
        values, next_values = joined.chunk(2, 1)
        soft = next_values.detach().amin(0) - self.alpha * log_prob
        self.record(q_value=values.mean())
        return 0.5 * self.regression(values, batch.reward + batch.discount * soft, batch.weight)
