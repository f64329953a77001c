"""Returns, advantages and losses, as pure functions of tensors.

A loss gives each sample's own value, so that the caller can weigh it or use it as a priority.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.transfers import quick_views

__all__ = [
    "categorical_loss",
    "categorical_projection",
    "generalized_advantages",
    "huber",
    "lambda_returns",
    "n_step_returns",
    "quantile_loss",
    "running_returns",
]


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """GAE, eq. 16 of Schulman et al. (2016). Every tensor is `[time, env]`.

    `next_value` is the value of the true next observation, so a time limit (`done` but not
    `terminated`) bootstraps. No advantage flows back across either kind of end. With
    `gae_lambda=1`, advantage plus value is the n-step return.
    """
    rewards, values, next_values, over, ended = quick_views(
        reward, value, next_value, terminated, done
    )
    error = rewards + gamma * next_values * ~over - values
    decay = (error * 0 + gamma * gae_lambda) * ~(over | ended)  # in the precision of the errors
    return torch.as_tensor(_discounted_sums(error, decay))


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, lam: float
) -> Tensor:
    """`R = r + gamma ((1 - lam) next_value + lam R')`. Every tensor is `[time, env]`.

    At the last step and at a time limit, the return ends on `next_value` alone. With the highest
    action value as `next_value`, this is the Q(lambda) of Peng and Williams (1996).
    """
    discount = gamma * (~terminated).to(reward)
    decay = lam * discount * ~done
    decay[-1] = 0
    return torch.as_tensor(_discounted_sums(reward + (discount - decay) * next_value, decay))


def n_step_returns(
    reward: Tensor, terminated: Tensor, last: Tensor, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum the rewards of `[batch, n]` windows, each up to its first `terminated` or `last` step.

    Returns the discounted sum, the discount of the value to bootstrap from (0 after
    termination), and the position in the window of the last step used. Each is `[batch]`.
    """
    steps = reward.shape[1]
    offsets = torch.arange(steps, device=reward.device)
    powers = gamma ** torch.arange(steps + 1, dtype=reward.dtype, device=reward.device)
    position = torch.where(terminated | last, offsets, steps - 1).min(1, keepdim=True).values
    total = (reward * powers[:-1]).masked_fill(offsets > position, 0).sum(1)
    discount = powers[1:].take(position).masked_fill(terminated.gather(1, position), 0)
    return total, discount.squeeze(1), position.squeeze(1)


def running_returns(
    reward: Tensor, done: Tensor, carried: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """The discounted sum of each episode's rewards so far, `[time, env]`, and what to carry on.

    `carried` is `[env]`: the sums with which the episodes in progress come in.
    """
    values = torch.cat([carried[None].to(reward), reward]).flip(0)
    decay = torch.full_like(values, gamma)
    decay[:-2] *= ~done[:-1].flip(0)  # nothing reaches a step from before its episode
    sums = _discounted_sums(*quick_views(values, decay))
    returns = torch.as_tensor(sums).flip(0)[1:]
    return returns, returns[-1] * ~done[-1]


def huber(error: Tensor, kappa: float = 1.0) -> Tensor:
    """Half the square of each error up to `kappa`, and a straight line from there."""
    size = error.abs()
    return torch.where(size < kappa, 0.5 * size.square(), kappa * (size - 0.5 * kappa))


def quantile_loss(quantiles: Tensor, target: Tensor, kappa: float = 1.0) -> Tensor:
    """The quantile Huber loss, eq. 10 of Dabney et al. (2018), as a mean over all pairs.

    Args:
        quantiles: `[..., batch, n]`, the estimates at the midpoints of `n` equal parts.
        target: `[batch, m]`, samples of the return.
        kappa: Where the loss turns from a square to a line.

    Returns:
        `[..., batch]`.
    """
    count = quantiles.shape[-1]
    midpoints = (torch.arange(count, device=quantiles.device) + 0.5) / count
    error = target[..., None, :] - quantiles[..., None]
    weight = (midpoints[:, None] - (error.detach() < 0).float()).abs()
    return (weight * huber(error, kappa) / kappa).mean((-2, -1))


def categorical_projection(probabilities: Tensor, values: Tensor, support: Tensor) -> Tensor:
    """Move probability onto fixed atoms, eq. 7 of Bellemare et al. (2017).

    Args:
        probabilities: `[..., m]`.
        values: `[..., m]`, where each one lies, such as `reward + discount * support`.
        support: `[n]`, evenly spaced and rising. What lies outside goes to its nearer end.

    Returns:
        `[..., n]`. Each probability is shared between the two atoms beside its value.
    """
    last = len(support) - 1
    place = ((values - support[0]) / (support[-1] - support[0])).clamp(0, 1) * last
    below = place.nan_to_num().floor().clamp(max=last - 1)  # a NaN must not become an index
    upper_share = probabilities * (place - below)
    shares = torch.cat([probabilities - upper_share, upper_share], -1)
    atoms = torch.cat([below, below + 1], -1).long()
    return shares.new_zeros(*shares.shape[:-1], last + 1).scatter_add(-1, atoms, shares)


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy from `[..., n]` target probabilities to `[..., n]` logits, as `[...]`."""
    return -(target * logits.log_softmax(-1)).sum(-1)


def _discounted_sums(values: Any, decay: Any) -> Any:
    """`sums[t] = values[t] + decay[t] * sums[t + 1]`, for arrays or tensors.

    Each round doubles the span that a sum covers, so 2,048 steps take 11 rounds.
    """
    span = 1
    while span < len(values):
        longer, further = values + 0, decay + 0
        longer[:-span] += decay[:-span] * values[span:]
        further[:-span] *= decay[span:]
        values, decay, span = longer, further, 2 * span
    return values
