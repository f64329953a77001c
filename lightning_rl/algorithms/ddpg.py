"""Deep Deterministic Policy Gradient, from Lillicrap et al. (2016), arXiv:1509.02971."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms import inspection
from lightning_rl.algorithms.blueprint import require_bounded_actions
from lightning_rl.algorithms.cloning import HeldNearData
from lightning_rl.algorithms.critics import CriticSettings, make_critics, make_optimizers
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.exploration import ActionNoise
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.target import Target
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.policy.remembering import Inputs
from lightning_rl.transfers import Array


class DDPG(CriticSettings, HeldNearData):
    """A deterministic actor that climbs one critic.

    Args:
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

    def build(self, spec: EnvSpec) -> None:
        require_bounded_actions(spec.action_space, type(self).__name__)
        self.policy = self.make_policy(spec, "deterministic", [256, 256], image_top="layer_norm")
        self.critics = make_critics(self)
        self.build_targets()
        self.target_actor = Target(self.policy.actor)
        shared = self.own_critic_encoder is None
        self.target_actor_encoder = None if shared else Target(self.policy.encoder)

    def build_targets(self) -> None:
        """Copy the critics and their encoder."""
        self.target_critics, self.target_encoder = Target(self.critics), Target(self.critic_encoder)

    def configure_optimizers(self) -> list[Optimizer]:
        self.actor_optimizer, self.critic_optimizer = make_optimizers(self, self.critics)
        return [self.actor_optimizer, self.critic_optimizer]

    def explore(self, obs: Leaves, start: Array) -> Array:
        """The actor's action plus noise, eq. 7."""
        action = self.player.act(obs, start, None)
        return self.action_noise.perturb(action, start, self.steps, self.rng)

    def update(self, batch: Transitions) -> Metrics:
        """Algorithm 1."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        if batch.actor_turn:  # always, unless a subclass sets a `policy_delay`
            metrics["actor_loss"] = self.with_cloning(self.actor_loss(batch), batch)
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

    def target_features(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        """What the target actor reads and what the target critic reads."""
        for_critic, own = self.target_encoder(obs), self.target_actor_encoder
        return for_critic if own is None else own(obs), for_critic

    def target_action(self, features: Tensor) -> Tensor:
        """The action whose value the critic bootstraps from."""
        action: Tensor = self.target_actor(features)
        return action

    def update_actor_target(self) -> None:
        """Move the actor's target towards the trained actor."""
        self.target_actor.follow(self.policy.actor, self.tau)
        if self.target_actor_encoder is not None:
            self.target_actor_encoder.follow(self.policy.encoder, self.tau)

    def update_targets(self) -> None:
        """Move the targets of the critics and their encoder towards the trained ones."""
        self.target_critics.follow(self.critics, self.tau)
        self.target_encoder.follow(self.critic_encoder, self.tau)

    q_values, value = inspection.critics_q_values, inspection.critics_value
