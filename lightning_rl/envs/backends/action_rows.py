"""Dict and Tuple actions as rows of numbers, which shared memory and a checkpoint can hold."""

import math
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.spaces import Layout, nest


class ActionRows:
    """Lays the parts of a nested action end to end, in float64, which holds all of them exactly."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self._space, self._leaves = space, Layout(space).leaves
        *self._ends, self.size = accumulate(math.prod(leaf.shape) for leaf in self._leaves)

    def join(self, actions: Any) -> np.ndarray:
        """A nested batch to `[env, size]`."""
        parts = [leaf.find(actions) for leaf in self._leaves]
        return np.concatenate([x.reshape(len(x), -1) for x in parts], 1, dtype=np.float64)

    def split(self, row: np.ndarray) -> Any:
        """One row to an action in the space."""
        parts = zip(self._leaves, np.split(row, self._ends), strict=True)
        values = (x.astype(leaf.space.dtype).reshape(leaf.shape)[()] for leaf, x in parts)
        return nest(self._space, values)


class TakesRows(gym.ActionWrapper[Any, Any, Any]):
    """An environment with nested actions, which takes each as one row."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._rows = ActionRows(env.action_space)

    def action(self, action: np.ndarray) -> Any:
        return self._rows.split(action)
