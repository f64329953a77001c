"""Behavioral cloning (Pomerleau, 1991): supervised learning of a dataset's actions."""

from typing import Annotated, Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms.offline import OfflineAlgorithm
from lightning_rl.datasets import LoggedSteps
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.policy.actions import is_bounded
from lightning_rl.storage.tables import HELD_OUT_LOSS
from lightning_rl.validation import Bounds, validated

_TO_ZERO = {"kind": "cosine", "start": 1e-3, "end": 0.0}


class BC(OfflineAlgorithm):
    """A policy that imitates the dataset. It needs no rewards, and no environment.

    Args:
        validation_fraction: The share of the episodes that is held out, for `val/loss`.
    """

    needs_rewards = False

    @validated("model.")
    def __init__(
        self,
        *,
        validation_fraction: Annotated[float, Bounds(ge=0, le=0.9)] = 0.1,
        learning_rate: ScheduleLike = _TO_ZERO,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.validation_fraction = validation_fraction
        self.held_out_tags = (HELD_OUT_LOSS,) if validation_fraction else ()

    def build(self, spec: EnvSpec) -> None:
        space = spec.action_space
        self.regresses = isinstance(space, spaces.Box) and is_bounded(space)
        kind = "deterministic" if self.regresses else "stochastic"
        self.policy = self.make_policy(spec, kind, [] if spec.has_images else [256, 256])

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = self.make_optimizer(self.policy.parameters())
        return self.optimizer

    def update(self, batch: LoggedSteps) -> Metrics:
        loss = self.actor_loss(batch)
        return {"loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

    def actor_loss(self, batch: LoggedSteps) -> Tensor:
        """The squared error of an action in a bounded Box, and else the negative log-likelihood."""
        features = self.policy.encoder(batch.obs)
        if self.regresses:
            return torch.mean((self.policy.actor(features) - batch.action) ** 2)
        return -torch.mean(self.policy.actor(features, batch.mask).log_prob(batch.action))

    @torch.no_grad()
    def held_out_metrics(self) -> dict[str, float]:
        """The loss on the steps that no update sees."""
        feed, batches = self.feed, self.feed.held_out_batches()
        with evaluating(self.policy):
            losses = [
                len(x) * self.actor_loss(feed.prepared(feed.dataset.read(x))) for x in batches
            ]
        return {HELD_OUT_LOSS: float(sum(losses)) / sum(map(len, batches))} if losses else {}
