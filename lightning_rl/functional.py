"""Returns and advantages, as pure functions of arrays."""

import numpy as np
import torch
from torch import Tensor


def generalized_advantages(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """GAE, eq. 16 of Schulman et al. (2016). Every array is `[time, env]`.

    `next_value` is the value of the true next observation, so a time limit (`done` but not
    `terminated`) bootstraps. No advantage flows back across either kind of end. With
    `gae_lambda=1`, advantage plus value is the n-step return.
    """
    advantage = reward + gamma * next_value * ~terminated - value
    carry = gamma * gae_lambda * ~(terminated | done)
    for t in range(len(reward) - 2, -1, -1):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def n_step_returns(
    reward: Tensor, terminated: Tensor, last: Tensor, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum the rewards of `[batch, n]` windows, each up to its first `terminated` or `last` step.

    Returns the discounted sum, the discount of the value to bootstrap from (0 after
    termination), and the position in the window of the last step used. Each is `[batch]`.
    """
    offsets = torch.arange(reward.shape[1], device=reward.device)
    position = torch.where(terminated | last, offsets, offsets[-1]).amin(1, keepdim=True)
    total = (reward * gamma ** offsets.to(reward.dtype) * (offsets <= position)).sum(1)
    discount = gamma ** (position + 1).to(reward.dtype) * ~terminated.gather(1, position)
    return total, discount.squeeze(1), position.squeeze(1)


def running_returns(
    reward: np.ndarray, done: np.ndarray, carried: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """The discounted sum of each episode's rewards so far, `[time, env]`, and what to carry on."""
    returns = np.empty(reward.shape)
    goes_on = ~done
    for t in range(len(reward)):
        returns[t] = carried = gamma * carried + reward[t]
        carried = carried * goes_on[t]
    return returns, carried
