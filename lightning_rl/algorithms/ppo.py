"""Proximal Policy Optimization, from Schulman et al. (2017), arXiv:1707.06347."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.algorithms.on_policy import Distribution, Minibatch, OnPolicyAlgorithm
from lightning_rl.config.imports import ComponentLike
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Rollout
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.validation import Count, Positive, validated

_ADAM = {"class_path": "torch.optim.Adam", "init_args": {"eps": 1e-5}}


class PPO(OnPolicyAlgorithm):
    """Several epochs of minibatch steps on each rollout, on an objective that is clipped.

    Args:
        batch_size: Steps in one minibatch.
        n_epochs: Passes over each rollout.
        clip_range: How far the probability ratio may leave 1. A number or a schedule.
        clip_range_vf: How far a value may leave its old estimate. By default any distance.
        target_kl: End a rollout's updates after one whose approximate KL is 1.5 times this.
    """

    adapts_rate = True

    @validated("model.")
    def __init__(
        self,
        *,
        batch_size: Count = 64,
        n_epochs: Count = 10,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        target_kl: Positive | None = None,
        optimizer: ComponentLike = _ADAM,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer=optimizer, **kwargs)
        self.batch_size, self.n_epochs, self.target_kl = batch_size, n_epochs, target_kl
        self.clip_range = Schedule("model.clip_range", clip_range)
        self.clip_range_vf = None
        if clip_range_vf is not None:
            self.clip_range_vf = Schedule("model.clip_range_vf", clip_range_vf)
            self.in_reward_units = True

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, None]]:
        """Algorithm 1: each of `n_epochs` visits every step once, in a new order."""
        for _ in range(self.n_epochs):
            yield from ((rows, None) for rows in self.feed.shuffled(rollout))

    def update(self, batch: Minibatch) -> Metrics:
        """One gradient step on eq. 9: the clipped objective, the value loss and the entropy."""
        distribution, value = self.assess(batch)
        metrics = {
            "policy_loss": self.actor_loss(batch, distribution),
            "value_loss": self.critic_loss(batch, value),
            "entropy": distribution.entropy().mean(),
        }
        loss = metrics["policy_loss"] + self.vf_coef * metrics["value_loss"]
        loss = loss - self.ent_coef.tensor * metrics["entropy"]
        log_ratio = distribution.log_prob(batch.action).detach() - batch.log_prob
        approx_kl = torch.mean(log_ratio.exp() - 1 - log_ratio)
        self.updater.adapt_rates(approx_kl)  # only if the learning rate's kind is `adaptive`
        grad_norm = self.optimize(loss, self.optimizer)
        return {**metrics, "loss": loss, "approx_kl": approx_kl, "grad_norm": grad_norm}

    def actor_loss(self, batch: Minibatch, distribution: Distribution) -> Tensor:
        """The clipped surrogate objective, eq. 7."""
        ratio = torch.exp(distribution.log_prob(batch.action) - batch.log_prob)
        clip = self.clip_range.tensor
        self.record(clip_fraction=torch.mean(((ratio - 1).abs() > clip).float()))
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
            raise InputError("model.target_kl: update must return an `approx_kl`.")
        total = self.ranks.sum(np.array([metrics["approx_kl"]]))[0]
        return bool(total / self.ranks.count > 1.5 * self.target_kl)

    def drivers(self) -> dict[str, Schedule]:
        return {**super().drivers(), "clip_range": self.clip_range}
