"""Twin Delayed DDPG, from Fujimoto et al. (2018), arXiv:1802.09477."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.ddpg import DDPG
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.metrics import Metrics
from lightning_rl.validation import Count, NonNegative, validated


class TD3(DDPG):
    """DDPG's networks and exploration, with three guards against overestimation.

    Args:
        n_critics: How many, by default 2. The target takes the lowest of their values.
        policy_delay: Critic updates for each actor update.
        target_policy_noise: The standard deviation of the noise on the target action.
        target_noise_clip: The bound on that noise.
    """

    critic_count = 2

    @validated("model.")
    def __init__(
        self,
        *,
        n_critics: Count | None = None,
        policy_delay: Count = 2,
        target_policy_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.critic_count, self.policy_delay = n_critics or self.critic_count, policy_delay
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip

    def update(self, batch: Transitions) -> Metrics:
        """Algorithm 1."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        # Delayed policy updates, section 5.2. The actor has one turn in `policy_delay` updates.
        if batch.actor_turn:
            metrics["actor_loss"] = self.with_cloning(self.actor_loss(batch), batch)
            metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
            self.update_actor_target()
            self.update_targets()
        return metrics

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The Bellman error of every critic, against one target from the target networks."""
        with torch.no_grad():
            for_actor, for_critics = self.target_features(batch.next_obs)
            action = self.target_action(for_actor)
            # Clipped double Q-learning, eq. 10: the lowest of the critics.
            next_value = self.target_critics(for_critics, action).amin(0)
            target = batch.reward + batch.discount * next_value
        values = self.critics(self.critic_encoder(batch.obs), batch.action)
        self.record(q_value=values.mean())
        return self.regression(values, target, batch.weight)

    def target_action(self, features: Tensor) -> Tensor:
        """Target policy smoothing, eq. 14."""
        action: Tensor = self.target_actor(features)
        noise = self.target_policy_noise * torch.randn_like(action)
        return (action + noise.clamp(-self.target_noise_clip, self.target_noise_clip)).clamp(-1, 1)

    def actor_loss(self, batch: Transitions) -> Tensor:
        """Minus the first critic's value of the actor's own action."""
        for_actor, for_critics = self.actor_loss_features(batch.obs)
        with evaluating(self.critics):
            return -self.critics.first(for_critics, self.policy.actor(for_actor)).mean()
