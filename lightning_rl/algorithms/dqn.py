"""Deep Q-learning, from Mnih et al. (2015), Nature 518."""

import contextlib
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms import inspection
from lightning_rl.algorithms.blueprint import require_discrete_actions
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm, Transitions
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.exploration import EpsilonGreedy
from lightning_rl.experience.rollout import Rollout
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.noisy import exploring
from lightning_rl.networks.target import Target
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.transfers import Array
from lightning_rl.validation import Count, Positive, PositiveFraction, validated


class DQN(OffPolicyAlgorithm):
    """A value for each discrete action, learned against a target network.

    Args:
        exploration: Epsilon, the chance of a random action. By default it falls from 1 to 0.05 over
            100,000 steps, or with noisy layers is 0.
        target_update_interval: Steps between moves of the target network.
        double: Choose the next action with the trained network (van Hasselt et al., 2016).
        dueling: Split the network into value and advantage streams (Wang et al., 2016).
        noisy: Explore by learned noise on the weights (Fortunato et al., 2018).
        tau: How far the target network moves. 1 copies.
    """

    default_exploration: ClassVar = {"kind": "linear", "start": 1.0, "end": 0.05, "steps": 100_000}
    net_arch_keys = (None, "qf")
    n_quantiles = 1

    @validated("model.")
    def __init__(
        self,
        *,
        exploration: ScheduleLike | None = None,
        target_update_interval: Count = 1_000,
        double: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        learning_rate: ScheduleLike = 1e-4,
        batch_size: Count = 32,
        train_freq: Count = 4,
        tau: PositiveFraction = 1.0,
        max_grad_norm: Positive | None = 10.0,
        value_loss: Literal["mse", "huber"] = "huber",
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
        self.noisy, self.double_q, self.dueling = noisy, double, dueling
        self.target_interval = target_update_interval
        epsilon = 0 if exploration is None and noisy else exploration
        self.exploration = EpsilonGreedy(epsilon, self.default_exploration)

    def build(self, spec: EnvSpec) -> None:
        """The policy's actor is the Q-network: it gives the value of each action."""
        require_discrete_actions(spec.action_space, type(self).__name__)
        head = {"dueling": self.dueling, "noisy": self.noisy, "quantiles": self.n_quantiles}
        widths = [512] if spec.has_images else [64, 64]
        self.policy = self.make_policy(spec, "greedy", widths, image_top="none", **head)
        self.target_encoder = Target(self.policy.encoder)
        self.target_values = Target(self.policy.actor, training=self.noisy)

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = self.make_optimizer(self.policy.parameters())
        return self.optimizer

    def explore(self, obs: Leaves, start: Array) -> Array:
        """Epsilon-greedy. With noisy layers, each environment has its own sample of the weights."""
        with exploring(self.policy.actor) if self.noisy else contextlib.nullcontext():
            return self.exploration.act(self.player, obs, start, self.steps, self.rng)

    def learn(self, rollout: Rollout) -> None:
        """Move the target once for each interval that the rollout completed, then update."""
        before = self.steps - rollout.size * self.ranks.count
        if moves := self.steps // self.target_interval - before // self.target_interval:
            tau = 1 - (1 - self.tau) ** moves
            self.target_encoder.follow(self.policy.encoder, tau)
            self.target_values.follow(self.policy.actor, tau)
        super().learn(rollout)

    def update(self, batch: Transitions) -> Metrics:
        """One gradient step of algorithm 1."""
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

    def diagnostics(self) -> dict[str, float]:
        return {**super().diagnostics(), "exploration_rate": self.exploration.at(self.steps)}

    q_values, value = inspection.greedy_q_values, inspection.greedy_value
