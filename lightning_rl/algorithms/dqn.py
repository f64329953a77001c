"""Deep Q-learning, from Mnih et al. (2015), Nature 518."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl import checks
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm, Transitions
from lightning_rl.data.rollout import Rollout
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.learner.inspection import inspect_values
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.target import Target
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.policy.observations import Observation
from lightning_rl.transfers import Array, where

_EXPLORATION = {"kind": "linear", "start": 1.0, "end": 0.05, "steps": 100_000}


class DQN(OffPolicyAlgorithm):
    """A value for each discrete action, learned against a target network.

    Args:
        exploration: Epsilon, the chance of a random action. By default it falls from 1 to 0.05 over
            100,000 steps.
        target_update_interval: Steps between moves of the target network.
        double: Choose the next action with the trained network (van Hasselt et al., 2016).
        dueling: Split the network into value and advantage streams (Wang et al., 2016).
        learning_rate: A number or a schedule.
        batch_size: Transitions in one update.
        train_freq: Vector steps between rounds of updates.
        tau: How far the target network moves. 1 copies.
        max_grad_norm: Clips the norm of the gradient.
        value_loss: `mse` or `huber`.
    """

    def __init__(
        self,
        *,
        exploration: ScheduleLike | None = None,
        target_update_interval: int = 1_000,
        double: bool = False,
        dueling: bool = False,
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
        if isinstance(widths := kwargs.get("net_arch"), dict) and widths.get("pi") is not None:
            raise InputError("model.net_arch.pi: DQN has no actor. Give one list, or `qf` alone.")
        epsilon = _EXPLORATION if exploration is None else exploration
        if isinstance(epsilon, dict) and not epsilon.keys() >= {"start", "end"}:
            epsilon = {**_EXPLORATION, **epsilon}
        self.exploration = Schedule("model.exploration", epsilon, 0, 1)
        self.target_interval = checks.count("model.target_update_interval", target_update_interval)
        self.double_q = checks.flag("model.double", double)
        self.dueling = checks.flag("model.dueling", dueling)

    def build(self, spec: EnvSpec) -> None:
        if not isinstance(spec.action_space, spaces.Discrete):
            others = (
                "SAC, TD3 or PPO" if isinstance(spec.action_space, spaces.Box) else "PPO or A2C"
            )
            raise InputError(
                f"data.env: DQN needs Discrete actions, but the environment takes "
                f"{spec.action_space}. Use {others}."
            )
        widths = self.widths("qf", [512] if spec.has_images else [64, 64])
        self.policy = self.make_policy(
            spec, "greedy", widths, image_top="none", dueling=self.dueling
        )
        self.target_encoder = Target(self.policy.encoder)
        self.target_values = Target(self.policy.actor)

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = self.make_optimizer(self.policy.parameters())
        return self.optimizer

    def explore(self, obs: Leaves, start: Array) -> Array:
        """Epsilon-greedy, decided for each environment."""
        at_random = self.rng.random((len(start), 1)) < self.exploration.at(self.steps)
        uniform = self.policy.actions.uniform(len(start), obs.get(MASK), self.rng)
        if at_random.all():
            return uniform
        return where(at_random, uniform, self.player.act(obs, start, None))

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
            ranking = next_values
            if self.double_q:
                features = self.policy.encoder(batch.next_obs)
                with evaluating(self.policy.actor):
                    ranking = self.policy.actor(features, batch.next_mask)
            next_value = next_values.gather(1, ranking.argmax(1, keepdim=True)).squeeze(1)
            target = batch.reward + batch.discount * next_value
        value = self.policy.actor(self.policy.encoder(batch.obs)).gather(1, batch.action).squeeze(1)
        self.record(q_value=value.mean())
        return self.regression(value, target, batch.weight)

    def q_values(self, observation: Any, action: Any = None, action_masks: Any = None) -> Any:
        """The value of every action, `[batch, action]`, or of the given one, `[batch]`.

        Observations are raw and actions are the environment's own, one or a batch.
        """
        if action is None and action_masks is None and hasattr(self, "policy"):
            self.policy.warn_of_missing_mask()
        return inspect_values(self, self._q_values, observation, action, action_masks)

    def value(self, observation: Any, action_masks: Any = None) -> Any:
        """The value of the best legal action."""
        return self.q_values(observation, None, action_masks).max(-1)

    def _q_values(self, obs: Observation, action: Tensor | None, mask: Tensor | None) -> Tensor:
        values: Tensor = self.policy.actor(self.policy.encoder(obs), mask)
        return values if action is None else values.gather(1, action).squeeze(1)

    def diagnostics(self) -> dict[str, float]:
        return {**super().diagnostics(), "exploration_rate": self.exploration.at(self.steps)}
