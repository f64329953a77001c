"""Proximal Policy Optimization, from Schulman et al. (2017), arXiv:1707.06347."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.on_policy import Distribution, Minibatch, OnPolicyAlgorithm
from lightning_rl.data.rollout import Rollout
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.policy.memory import Sequences
from lightning_rl.settings.imports import ComponentLike

_ADAM = {"class_path": "torch.optim.Adam", "init_args": {"eps": 1e-5}}


class PPO(OnPolicyAlgorithm):
    """Several epochs of minibatch steps on each rollout, on an objective that is clipped.

    Args:
        batch_size: Steps in one minibatch.
        n_epochs: Passes over each rollout.
        clip_range: How far the probability ratio may leave 1. A number or a schedule.
        clip_range_vf: How far a value may leave its old estimate. By default any distance.
        target_kl: End a rollout's updates after one whose approximate KL is 1.5 times this.
        optimizer: A name in `torch.optim`, or `{class_path, init_args}`.
    """

    def __init__(
        self,
        *,
        batch_size: int = 64,
        n_epochs: int = 10,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        target_kl: float | None = None,
        optimizer: ComponentLike = _ADAM,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer=optimizer, **kwargs)
        self.batch_size = checks.count("model.batch_size", batch_size)
        self.n_epochs = checks.count("model.n_epochs", n_epochs)
        self.clip_range = Schedule("model.clip_range", clip_range)
        self.clip_range_vf = None
        if clip_range_vf is not None:
            self.clip_range_vf = Schedule("model.clip_range_vf", clip_range_vf)
        self.target_kl = checks.optional_positive("model.target_kl", target_kl)

    def actor_loss(self, batch: Minibatch, distribution: Distribution) -> Tensor:
        """The clipped surrogate objective, eq. 7."""
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        ratio, clip = log_ratio.exp(), self.clip_range.tensor
        self.record(
            approx_kl=torch.mean(ratio - 1 - log_ratio),
            clip_fraction=torch.mean(((ratio - 1).abs() > clip).float()),
        )
        clipped = ratio.clamp(1 - clip, 1 + clip)
        return -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()

    def critic_loss(self, batch: Minibatch, value: Tensor) -> Tensor:
        """The error against the returns, of a value that may be held near its old estimate."""
        if self.clip_range_vf is not None:
            clip = self.clip_range_vf.tensor
            value = batch.value + (value - batch.value).clamp(-clip, clip)
        return super().critic_loss(batch, value)

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, Sequences | None]]:
        """Each epoch visits every step once, in a new order."""
        for _ in range(self.n_epochs):
            order = self.rng.permutation(self.valid_rows(rollout))
            for first in range(0, len(order), self.batch_size):
                yield order[first : first + self.batch_size], None

    def should_stop(self, metrics: dict[str, float]) -> bool:
        """Stop once the policy has moved too far, on average over the ranks."""
        if self.target_kl is None:
            return False
        if "approx_kl" not in metrics:
            raise InputError("model.target_kl: actor_loss must call self.record(approx_kl=...).")
        total = self.ranks.sum(np.array([metrics["approx_kl"]]))[0]
        return bool(total / self.ranks.count > 1.5 * self.target_kl)

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        steps = self.calls_per_batch * len(next(iter(obs.values())))
        if self.batch_size > steps:
            raise InputError(
                f"model.batch_size: a minibatch of {self.batch_size} is larger than the rollout of "
                f"{steps} (model.n_steps times data.num_envs). Lower it, or raise one of those."
            )
        super().check_feasible(obs, processes)

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        rows = steps_per_batch / ranks
        return steps / steps_per_batch * self.n_epochs * math.ceil(rows / self.batch_size)
