"""Environments stepped in the trainer's own process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from lightning_rl.envs.spaces import ARRAY_SPACES


class InProcess(SyncVectorEnv[Any, Any]):
    """Gymnasium's synchronous vector, with a shorter step for observations that are one array.

    The general step spends longer on batching than a classic control task takes to simulate.
    """

    def __init__(self, makers: Sequence[Callable[[], gym.Env[Any, Any]]]) -> None:
        super().__init__(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
        self._is_array = isinstance(self.single_observation_space, ARRAY_SPACES)

    def step(self, actions: Any) -> Any:
        if not self._is_array:
            return super().step(actions)
        size, observations = self.num_envs, self._observations
        rewards, terminations, truncations = (
            np.empty(size),
            np.zeros(size, bool),
            np.zeros(size, bool),
        )
        infos: dict[str, Any] = {}
        for index, env in enumerate(self.envs):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            if terminated or truncated:
                terminations[index], truncations[index] = terminated, truncated
                infos = self._add_info(infos, {"final_obs": observation, "final_info": info}, index)
                observation, info = env.reset()
            observations[index] = observation
            if info:
                infos = self._add_info(infos, info, index)
        return observations, rewards, terminations, truncations, infos
