"""Deep Deterministic Policy Gradient, from Lillicrap et al. (2016), arXiv:1509.02971."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.actor_critic import DeterministicActorCritic, OffPolicyActorCritic
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.envs.spaces import Leaves
from lightning_rl.experience.exploration import ActionNoise
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.transfers import Array


class DDPG(DeterministicActorCritic, OffPolicyActorCritic):
    """A deterministic actor that climbs one critic.

    Args:
        learning_rate: A number or a schedule.
        action_noise: `{kind: gaussian, sigma, clip}` or `{kind: ou, sigma, theta}`, in units where
            the action bounds are -1 and 1. By default Gaussian with a `sigma` of 0.1.
    """

    critic_count = 1

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        action_noise: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.action_noise = ActionNoise(action_noise)

    def explore(self, obs: Leaves, start: Array) -> Array:
        """The actor's action plus noise, eq. 7."""
        action = self.player.act(obs, start, None)
        return self.action_noise.perturb(action, start, self.steps, self.rng)

    def update(self, batch: Transitions) -> Metrics:
        """Algorithm 1."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        if batch.actor_turn:  # always, unless a subclass sets a `policy_delay`
            metrics["actor_loss"] = self.actor_loss(batch)
            metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
            self.update_actor_target()
            self.update_targets()
        return metrics

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The Bellman error against the target networks, eqs. 4 and 5."""
        with torch.no_grad():
            for_actor, for_critic = self.target_features(batch.next_obs)
            next_value = self.target_critics(for_critic, self.target_action(for_actor)).amin(0)
            target = batch.reward + batch.discount * next_value
        value = self.critics(self.critic_encoder(batch.obs), batch.action)
        self.record(q_value=value.mean())
        return self.regression(value, target, batch.weight)

    def actor_loss(self, batch: Transitions) -> Tensor:
        """Minus the value of the actor's own action. Its gradient is eq. 6."""
        for_actor, for_critic = self.actor_loss_features(batch.obs)
        with evaluating(self.critics):
            return -self.critics.first(for_critic, self.policy.actor(for_actor)).mean()

    def target_action(self, features: Tensor) -> Tensor:
        """The action whose value the critic bootstraps from."""
        action: Tensor = self.target_actor(features)
        return action
