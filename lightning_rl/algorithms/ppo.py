"""Proximal Policy Optimization, from Schulman et al. (2017), arXiv:1707.06347."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.on_policy import Distribution, Minibatch, OnPolicyAlgorithm
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Rollout
from lightning_rl.functional import generalized_advantages
from lightning_rl.networks.lstm import Sequences
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.updater import Metrics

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

    adapts_rate = True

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

    def learn(self, rollout: Rollout) -> None:
        """Algorithm 1: estimate the advantages once, and then run the epochs."""
        experience = rollout.to(self.device)
        old = self.estimate(experience)
        advantage = generalized_advantages(
            self.scale_rewards(experience.reward),
            old.value,
            old.next_value,
            experience.terminated,
            experience.done,
            self.gamma,
            self.gae_lambda,
        )
        data = self.training_data(experience, old, advantage)
        for rows, sequences in self.minibatches(rollout):
            metrics = self.run_update(data, rows, sequences)  # `update`, on those rows
            if self.should_stop(metrics):
                break

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, Sequences | None]]:
        """Each epoch visits every step once, in a new order."""
        return ((rows, None) for rows in self.shuffled_rows(rollout, self.batch_size))

    def update(self, batch: Minibatch) -> Metrics:
        """One gradient step on eq. 9: the clipped objective, the value loss and the entropy.

        In `batch`, the returns are advantage plus old value, and the advantages are standardized.
        """
        distribution, value = self.assess(batch)
        terms = {
            "policy_loss": self.actor_loss(batch, distribution),
            "value_loss": self.critic_loss(batch, value),
            "entropy": distribution.entropy().mean(),
        }
        loss = terms["policy_loss"] + self.vf_coef * terms["value_loss"]
        loss = loss - self.ent_coef.tensor * terms["entropy"]
        self.updater.adapt_rates(self.recorded("approx_kl"))
        return {**terms, "loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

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
        return self.regression(value, batch.returns)

    def should_stop(self, metrics: Mapping[str, float]) -> bool:
        """Whether the approximate KL has passed its limit, on average over the ranks."""
        if self.target_kl is None:
            return False
        if "approx_kl" not in metrics:
            raise InputError("model.target_kl: actor_loss must call self.record(approx_kl=...).")
        total = self.ranks.sum(np.array([metrics["approx_kl"]]))[0]
        return bool(total / self.ranks.count > 1.5 * self.target_kl)

    def drivers(self) -> dict[str, Schedule]:
        return {**super().drivers(), "clip_range": self.clip_range}

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        self.require_whole_minibatch(self.batch_size, obs)
