"""Truncated Quantile Critics, from Kuznetsov et al. (2020), arXiv:2005.04269."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.algorithms.sac import SAC
from lightning_rl.errors import InputError
from lightning_rl.functional import quantile_loss
from lightning_rl.networks.modes import evaluating
from lightning_rl.validation import Several, Whole, validated


class TQC(SAC):
    """SAC whose critics give quantiles of the return. Dropping the highest curbs overestimation.

    Args:
        n_quantiles: The number of quantiles that each critic predicts.
        top_quantiles_to_drop_per_net: The target pools all critics' quantiles and drops the
            highest: this many for each critic.
    """

    @validated("model.")
    def __init__(
        self,
        *,
        n_quantiles: Several = 25,
        top_quantiles_to_drop_per_net: Whole = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.critic_outputs, dropped = n_quantiles, top_quantiles_to_drop_per_net
        if dropped >= n_quantiles:
            raise InputError(
                "model.top_quantiles_to_drop_per_net: must be below model.n_quantiles, "
                f"got {dropped}."
            )
        self.kept_quantiles = self.critic_count * (self.critic_outputs - dropped)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The quantile loss of every critic, against the lowest of all the targets' quantiles."""
        with torch.no_grad(), evaluating(self.policy.actor):
            action, log_prob = self.policy.actor(self.actor_features(batch.next_obs)).sample()
            following = self.target_critics(self.target_encoder(batch.next_obs), action)
            pooled = following.transpose(0, 1).flatten(1)  # [batch, critic * quantile]
            lowest = pooled.sort(1).values[:, : self.kept_quantiles]
            soft = lowest - (self.alpha * log_prob)[:, None]
            target = batch.reward[:, None] + batch.discount[:, None] * soft
        quantiles = self.critics(self.critic_encoder(batch.obs), batch.action)
        self.record(q_value=quantiles.mean())
        return self.weighted(quantile_loss(quantiles, target), batch.weight) / self.critic_count

    def actor_loss(self, batch: Transitions) -> Tensor:
        """SAC's, on the mean of all quantiles. None is dropped here, or it would count twice."""
        for_actor, for_critics = self.actor_loss_features(batch.obs)
        action, log_prob = self.policy.actor(for_actor).sample()
        self.sampled_entropy = -log_prob.detach().mean()
        self.record(entropy=self.sampled_entropy)
        with evaluating(self.critics):
            value = self.critics(for_critics, action).mean((0, 2))
        return torch.mean(self.alpha * log_prob - value)
