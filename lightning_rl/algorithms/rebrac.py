"""Revisited behavior-regularized actor-critic, from Tarasov et al. (2023), arXiv:2305.09836."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms import inspection
from lightning_rl.algorithms.blueprint import require_bounded_actions
from lightning_rl.algorithms.critics import CriticSettings, make_critics, make_optimizers
from lightning_rl.algorithms.offline import OfflineAlgorithm
from lightning_rl.config.imports import ComponentLike
from lightning_rl.datasets import LoggedSteps
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.target import Target
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.validation import Count, NonNegative, PositiveFraction, validated

_NORMALIZED = {"class_path": "MLP", "init_args": {"norm": "layer"}}


class ReBRAC(CriticSettings, OfflineAlgorithm):
    """TD3 on a dataset, with penalties that keep actor and critics near the dataset's actions.

    Args:
        actor_bc_coef: The weight of the actor's distance from the dataset's action.
        critic_bc_coef: The weight of the target action's distance from the dataset's next action.
            By default 0.0001, or 0.01 where rewards are not normalized.
        n_critics: How many critics there are. The lowest of their values counts.
        policy_delay: Critic updates for each actor update.
        target_policy_noise: The standard deviation of the noise on the target action.
        target_noise_clip: The bound on that noise.
        tau: How far target networks move towards the trained ones.
        critic_network: A bundled network or your own module. It needs LayerNorm.
    """

    @validated("model.")
    def __init__(
        self,
        *,
        actor_bc_coef: NonNegative = 0.01,
        critic_bc_coef: NonNegative | None = None,
        n_critics: Count = 2,
        policy_delay: Count = 2,
        target_policy_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        tau: PositiveFraction = 0.005,
        critic_network: ComponentLike | None = _NORMALIZED,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count = 1024,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            critic_network=critic_network,
            learning_rate=learning_rate,
            batch_size=batch_size,
            **kwargs,
        )
        self.actor_bc_coef, self.critic_bc_coef = actor_bc_coef, critic_bc_coef
        self.in_reward_units = bool(critic_bc_coef)
        self.critic_count, self.policy_delay, self.tau = n_critics, policy_delay, tau
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip

    def build(self, spec: EnvSpec) -> None:
        require_bounded_actions(spec.action_space, type(self).__name__)
        self.policy = self.make_policy(spec, "deterministic", [256] * 3, image_top="layer_norm")
        if self.critic_bc_coef is None:
            self.critic_bc_coef = 1e-4 if self.reward_scaler else 0.01
        self.critics = make_critics(self)
        self.target_critics, self.target_encoder = Target(self.critics), Target(self.critic_encoder)
        self.target_actor = Target(self.policy.actor)
        shared = self.own_critic_encoder is None
        self.target_actor_encoder = None if shared else Target(self.policy.encoder)

    def configure_optimizers(self) -> list[Optimizer]:
        self.actor_optimizer, self.critic_optimizer = make_optimizers(self, self.critics)
        return [self.actor_optimizer, self.critic_optimizer]

    def update(self, batch: LoggedSteps) -> Metrics:
        """TD3's order: the critics, and on its turn the actor and then the targets."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        if batch.actor_turn:
            metrics["actor_loss"] = self.actor_loss(batch)
            metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
            self.target_critics.follow(self.critics, self.tau)
            self.target_encoder.follow(self.critic_encoder, self.tau)
            self.target_actor.follow(self.policy.actor, self.tau)
            if self.target_actor_encoder is not None:
                self.target_actor_encoder.follow(self.policy.encoder, self.tau)
        return metrics

    def critic_loss(self, batch: LoggedSteps) -> Tensor:
        """The Bellman error, with the next value lowered as its action leaves the data, eq. 4."""
        with torch.no_grad():
            for_critics, own = self.target_encoder(batch.next_obs), self.target_actor_encoder
            action = self.target_actor(for_critics if own is None else own(batch.next_obs))
            noise = self.target_policy_noise * torch.randn_like(action)
            clip = self.target_noise_clip
            action = (action + noise.clamp(-clip, clip)).clamp(-1, 1)
            distance = (action - batch.next_action).square().sum(1) * batch.continues
            next_value = self.target_critics(for_critics, action).amin(0)
            target = batch.reward + batch.discount * (next_value - self.critic_bc_coef * distance)
        values = self.critics(self.critic_encoder(batch.obs), batch.action)
        self.record(q_value=values.mean())
        return self.regression(values, target)

    def actor_loss(self, batch: LoggedSteps) -> Tensor:
        """Eq. 3. Values are divided by their size, so that the weight suits any reward's scale."""
        for_actor, for_critics = self.actor_loss_features(batch.obs)
        action = self.policy.actor(for_actor)
        with evaluating(self.critics):
            value = self.critics(for_critics, action).amin(0)
        distance = (action - batch.action).square().sum(1).mean()
        self.record(action_distance=distance)
        return self.actor_bc_coef * distance - value.mean() / value.abs().mean().detach()

    q_values, value = inspection.critics_q_values, inspection.critics_value
