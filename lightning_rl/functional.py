"""Returns and advantages, as pure functions of arrays."""

import numpy as np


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
    reward: np.ndarray, terminated: np.ndarray, last: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum the rewards of `[batch, n]` windows, each up to its first `terminated` or `last` step.

    Returns the discounted sum, the discount of the value to bootstrap from (0 after
    termination), and the position in the window of the last step used.
    """
    stop = terminated | last
    stop[:, -1] = True
    position = stop.argmax(1)
    offsets = np.arange(reward.shape[1])
    total = (reward * gamma**offsets * (offsets <= position[:, None])).sum(1)
    discount = gamma ** (position + 1) * ~terminated[np.arange(len(reward)), position]
    return total, discount, position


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
