"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), arXiv:1602.01783."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lightning_rl.algorithms.blueprint import require_bounded_actions
from lightning_rl.algorithms.on_policy import Distribution, Minibatch, OnPolicyAlgorithm
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spaces import MASK, Layout, Leaves
from lightning_rl.errors import InputError
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.transfers import Array, where
from lightning_rl.validation import Count, Fraction, validated

_RMSPROP = {"class_path": "torch.optim.RMSprop", "init_args": {"alpha": 0.99, "eps": 1e-5}}


class A2C(OnPolicyAlgorithm):
    """One policy-gradient step on each short rollout of many environments.

    That is the default of `OnPolicyAlgorithm`: its feed computes the advantages, and its
    `update` adds the value loss and the entropy bonus to the `actor_loss` below.

    Args:
        random_action_rates: For each environment, the chance of a uniform random action: a number
            or a schedule. The gradient takes such actions for the policy's own, which biases it.
    """

    @validated("model.")
    def __init__(
        self,
        *,
        random_action_rates: list[ScheduleLike] | None = None,
        n_steps: Count = 5,
        gae_lambda: Fraction = 1.0,
        normalize_advantage: bool = False,
        learning_rate: ScheduleLike = 7e-4,
        optimizer: ComponentLike = _RMSPROP,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            n_steps=n_steps,
            gae_lambda=gae_lambda,
            normalize_advantage=normalize_advantage,
            learning_rate=learning_rate,
            optimizer=optimizer,
            **kwargs,
        )
        name = "model.random_action_rates"
        if not isinstance(random_action_rates, list | tuple | None):
            raise InputError(f"{name}: expected a list, with one rate for each environment.")
        self.random_rates = [Schedule(name, rate, Fraction) for rate in random_action_rates or ()]
        self.by_row = bool(self.random_rates)
        self._schedules = nn.ModuleList(self.random_rates)

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        count = len(next(iter(obs.values())))
        if (rates := len(self.random_rates)) and rates != count:
            raise InputError(
                f"model.random_action_rates: has {rates} rates for {count} environments."
            )
        for part in Layout(self.policy.action_space).spaces.values() if rates else ():
            if isinstance(part, spaces.Box):
                require_bounded_actions(part, "model.random_action_rates")

    def explore(self, obs: Leaves, start: Array) -> Array:
        """A sample of the policy, or at each environment's own rate a uniform action."""
        action = super().explore(obs, start)
        if not self.random_rates:
            return action
        at_random = self.rng.random(len(start)) < [
            rate.at(self.steps) for rate in self.random_rates
        ]
        uniform = self.policy.actions.uniform(len(start), obs.get(MASK), self.rng)
        return where(at_random[:, None], uniform, action)

    def actor_loss(self, batch: Minibatch, distribution: Distribution) -> Tensor:
        """The policy gradient, section 4."""
        return -torch.mean(batch.advantage * distribution.log_prob(batch.action))
