"""Deep Deterministic Policy Gradient, from Lillicrap et al. (2016), arXiv:1509.02971."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.algorithms.actor_critic import OffPolicyActorCritic
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.data.exploration import ActionNoise
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.optim.targets import Target
from lightning_rl.optim.updater import Metrics


class DDPG(OffPolicyActorCritic):
    """A deterministic actor that climbs one critic.

    Args:
        learning_rate: A number or a schedule.
        action_noise: `{kind: gaussian, sigma, clip}` or `{kind: ou, sigma, theta}`, in units where
            the action bounds are -1 and 1. By default Gaussian with a `sigma` of 0.1.
    """

    actor_kind = "deterministic"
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

    def build(self, spec: EnvSpec) -> None:
        super().build(spec)
        self.target_actor = Target(self.policy.actor)

    def explore(self, obs: Leaves, start: np.ndarray) -> np.ndarray:
        """The actor's action plus noise, eq. 7."""
        action = self.player.act(obs, start, None)
        return self.action_noise.perturb(action, start, self.steps, self.rng)

    def update(self, batch: Transitions) -> Metrics:
        """Algorithm 1."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        if batch.actor_turn:
            metrics["actor_loss"] = self.actor_loss(batch)
            metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
            self.target_actor.follow(self.policy.actor, self.tau)
            self.update_targets()
        return metrics

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The Bellman error against the target networks, eqs. 4 and 5."""
        with torch.no_grad():
            features = self.target_encoder(batch.next_obs)
            next_value = self.target_critics(features, self.target_action(features)).amin(0)
            target = batch.reward + batch.discount * next_value
        values = self.critics(self.policy.encoder(batch.obs), batch.action)
        self.record(q_value=values.mean())
        return self.regression(values, target, batch.weight)

    def target_action(self, features: Tensor) -> Tensor:
        """The action whose value the critic bootstraps from."""
        action: Tensor = self.target_actor(features)
        return action

    def actor_loss(self, batch: Transitions) -> Tensor:
        """Minus the value of the actor's own action. Its gradient is eq. 6."""
        features = self.actor_features(batch.obs)
        return -self.critics.first(features, self.policy.actor(features)).mean()
