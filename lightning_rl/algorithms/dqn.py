"""Deep Q-learning, from Mnih et al. (2015), Nature 518."""

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.action_values import ActionValues
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm, Transitions
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.rollout import Rollout
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.noisy import exploring
from lightning_rl.networks.target import Target
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.transfers import Array


class DQN(OffPolicyAlgorithm, ActionValues):
    """A value for each discrete action, learned against a target network.

    Args:
        exploration: Epsilon, the chance of a random action. By default it falls from 1 to 0.05 over
            100,000 steps, or with noisy layers is 0.
        target_update_interval: Steps between moves of the target network.
        double: Choose the next action with the trained network (van Hasselt et al., 2016).
        dueling: Split the network into value and advantage streams (Wang et al., 2016).
        noisy: Explore by learned noise on the weights (Fortunato et al., 2018).
        learning_rate: A number or a schedule.
        batch_size: Transitions in one update.
        train_freq: Vector steps between rounds of updates.
        tau: How far the target network moves. 1 copies.
        max_grad_norm: Clips the norm of the gradient.
        value_loss: `mse` or `huber`.
    """

    default_exploration: ClassVar = {"kind": "linear", "start": 1.0, "end": 0.05, "steps": 100_000}
    n_quantiles = 1

    def __init__(
        self,
        *,
        exploration: ScheduleLike | None = None,
        target_update_interval: int = 1_000,
        double: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        learning_rate: ScheduleLike = 1e-4,
        batch_size: int = 32,
        train_freq: int = 4,
        tau: float = 1.0,
        max_grad_norm: float | None = 10.0,
        value_loss: str = "huber",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            batch_size=batch_size,
            train_freq=train_freq,
            tau=tau,
            max_grad_norm=max_grad_norm,
            value_loss=value_loss,
            **kwargs,
        )
        self.noisy = checks.flag("model.noisy", noisy)
        self.configure_exploration(
            0 if exploration is None and noisy else exploration, self.default_exploration
        )
        self.target_interval = checks.count("model.target_update_interval", target_update_interval)
        self.double_q = checks.flag("model.double", double)
        self.dueling = checks.flag("model.dueling", dueling)

    def build(self, spec: EnvSpec) -> None:
        head = {"dueling": self.dueling, "noisy": self.noisy, "quantiles": self.n_quantiles}
        self.build_values(spec, [64, 64], **head)
        self.target_encoder = Target(self.policy.encoder)
        self.target_values = Target(self.policy.actor, training=self.noisy)

    def explore(self, obs: Leaves, start: Array) -> Array:
        """Epsilon-greedy. With noisy layers, each environment has its own sample of the weights."""
        with exploring(self.policy.actor) if self.noisy else contextlib.nullcontext():
            return super().explore(obs, start)

    def learn(self, rollout: Rollout) -> None:
        """Move the target once for each interval that the rollout completed, then update."""
        before = self.steps - rollout.size * self.ranks.count
        if moves := self.steps // self.target_interval - before // self.target_interval:
            tau = 1 - (1 - self.tau) ** moves
            self.target_encoder.follow(self.policy.encoder, tau)
            self.target_values.follow(self.policy.actor, tau)
        super().learn(rollout)

    def update(self, batch: Transitions) -> Metrics:
        loss = self.critic_loss(batch)
        return {"loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The error against the reward plus the value of the best legal next action."""
        with torch.no_grad():
            next_values = self.target_values(self.target_encoder(batch.next_obs), batch.next_mask)
            next_value = next_values.gather(1, self.next_action(batch, next_values)).squeeze(1)
            target = batch.reward + batch.discount * next_value
        value = self.policy.actor(self.policy.encoder(batch.obs)).gather(1, batch.action).squeeze(1)
        self.record(q_value=value.mean())
        return self.regression(value, target, batch.weight)

    def next_action(self, batch: Transitions, next_values: Tensor) -> Tensor:
        """The best by the target's values, or with `double` by the trained ones, `[batch, 1]`."""
        if self.double_q:
            features = self.policy.encoder(batch.next_obs)
            with evaluating(self.policy.actor):
                next_values = self.policy.actor(features, batch.next_mask)
        return next_values.argmax(1, keepdim=True)
