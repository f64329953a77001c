"""Holding an actor near a dataset's actions, as in TD3+BC (Fujimoto and Gu, 2021)."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm, Transitions
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.schedules import Schedule, ScheduleLike


class HeldNearData(OffPolicyAlgorithm):
    """An actor that climbs its critics, and may pay for leaving `data.dataset`.

    Args:
        bc_coef: The weight of the actor's distance from the dataset's actions, against values that
            are divided by their size. A number or a schedule. After `init_from` BC or ReBRAC with a
            dataset, it starts at 1 or at ReBRAC's `actor_bc_coef`, and falls to a tenth of that.
    """

    def __init__(self, *, bc_coef: ScheduleLike | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bc_schedule = Schedule("model.bc_coef", bc_coef) if bc_coef else None

    def with_cloning(self, loss: Tensor, batch: Transitions) -> Tensor:
        """An actor's loss, which is minus a mean value, with the penalty of `bc_coef`."""
        if self.bc_schedule is None:
            return loss
        actor, features = self.policy.actor, self.actor_features(batch.obs)
        with evaluating(actor):
            if batch.action.is_floating_point():
                distances = (actor.best(features) - batch.action).square().sum(1)
            else:
                distances = -actor(features, batch.mask).log_prob(batch.action)
        distance = distances[-self.feed.dataset_rows :].mean()
        self.record(action_distance=distance)
        size = torch.maximum(loss.detach().abs(), batch.reward.abs().mean())
        return loss + self.bc_schedule.tensor * size * distance
