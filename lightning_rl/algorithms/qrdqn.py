"""Quantile regression DQN, from Dabney et al. (2018), arXiv:1710.10044."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_rl.algorithms.dqn import DQN
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.config.imports import ComponentLike
from lightning_rl.functional import quantile_loss
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.policy.actors import ILLEGAL
from lightning_rl.validation import Positive, Several, validated

_ADAM = {"class_path": "torch.optim.Adam", "init_args": {"eps": 0.01 / 32}}


class QRDQN(DQN):
    """DQN that learns quantiles of each action's return, and acts on their mean.

    Args:
        n_quantiles: The number of quantiles for each action.
        exploration: Epsilon, the chance of a random action. By default it falls from 1 to 0.01 over
            100,000 steps, or with noisy layers is 0.
    """

    default_exploration: ClassVar = {**DQN.default_exploration, "end": 0.01}

    @validated("model.")
    def __init__(
        self,
        *,
        n_quantiles: Several = 200,
        exploration: ScheduleLike | None = None,
        learning_rate: ScheduleLike = 5e-5,
        optimizer: ComponentLike = _ADAM,
        max_grad_norm: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            exploration=exploration,
            learning_rate=learning_rate,
            optimizer=optimizer,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.n_quantiles = n_quantiles

    def critic_loss(self, batch: Transitions) -> Tensor:
        """Algorithm 1: the quantile Huber loss, against the best legal next action's quantiles."""
        trained: Any = self.policy.actor
        target_network: Any = self.target_values.copy
        with torch.no_grad():
            following = target_network.quantiles(self.target_encoder(batch.next_obs))
            next_values = following.mean(1)
            if batch.next_mask is not None:
                next_values = next_values.masked_fill(~batch.next_mask, ILLEGAL)
            best = _of(self.next_action(batch, next_values), following)
            target = batch.reward[:, None] + batch.discount[:, None] * best
        quantiles = _of(batch.action, trained.quantiles(self.policy.encoder(batch.obs)))
        self.record(q_value=quantiles.mean())
        # The paper sums over the estimated quantiles, and averages over the target's.
        return self.n_quantiles * self.weighted(quantile_loss(quantiles, target), batch.weight)


def _of(action: Tensor, quantiles: Tensor) -> Tensor:
    """From `[batch, quantile, action]` to `[batch, quantile]`."""
    return quantiles.take_along_dim(action[:, None], 2).squeeze(2)
