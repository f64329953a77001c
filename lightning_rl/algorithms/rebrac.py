"""Revisited behavior-regularized actor-critic, from Tarasov et al. (2023), arXiv:2305.09836."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.actor_critic import DeterministicActorCritic
from lightning_rl.algorithms.offline import OfflineAlgorithm
from lightning_rl.config.imports import ComponentLike
from lightning_rl.datasets import LoggedSteps
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.optim.updater import Metrics

_NORMALIZED = {"class_path": "MLP", "init_args": {"norm": "layer"}}


class ReBRAC(DeterministicActorCritic, OfflineAlgorithm):
    """TD3 on a dataset, with penalties that keep actor and critics near the dataset's actions.

    Args:
        actor_bc_coef: The weight of the actor's distance from the dataset's action.
        critic_bc_coef: The weight of the target action's distance from the dataset's next action.
        n_critics: The lowest of their values counts.
        policy_delay: Critic updates for each actor update.
        target_policy_noise: The standard deviation of the noise on the target action.
        target_noise_clip: The bound on that noise.
        tau: How far target networks move towards the trained ones.
        critic_network: A bundled network or your own module. It needs LayerNorm.
        learning_rate: A number or a schedule.
        batch_size: Steps of the dataset in one update.
    """

    default_widths = (256, 256, 256)

    def __init__(
        self,
        *,
        actor_bc_coef: float = 0.01,
        critic_bc_coef: float = 0.01,
        n_critics: int = 2,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        tau: float = 0.005,
        critic_network: ComponentLike | None = _NORMALIZED,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: int = 1024,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            critic_network=critic_network,
            learning_rate=learning_rate,
            batch_size=batch_size,
            **kwargs,
        )
        self.actor_bc_coef = checks.number("model.actor_bc_coef", actor_bc_coef, 0)
        self.critic_bc_coef = checks.number("model.critic_bc_coef", critic_bc_coef, 0)
        self.critic_count = checks.count("model.n_critics", n_critics)
        self.policy_delay = checks.count("model.policy_delay", policy_delay)
        self.target_policy_noise = checks.number(
            "model.target_policy_noise", target_policy_noise, 0
        )
        self.target_noise_clip = checks.number("model.target_noise_clip", target_noise_clip, 0)
        self.tau = checks.positive("model.tau", tau, 1)

    def update(self, batch: LoggedSteps) -> Metrics:
        """TD3's order: the critics, and on its turn the actor and then the targets."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        if batch.actor_turn:
            metrics["actor_loss"] = self.actor_loss(batch)
            metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
            self.update_actor_target()
            self.update_targets()
        return metrics

    def critic_loss(self, batch: LoggedSteps) -> Tensor:
        """The Bellman error, with the next value lowered as its action leaves the data, eq. 4."""
        with torch.no_grad():
            for_actor, for_critics = self.target_features(batch.next_obs)
            action = self.target_actor(for_actor)
            noise, clip = (
                self.target_policy_noise * torch.randn_like(action),
                self.target_noise_clip,
            )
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
