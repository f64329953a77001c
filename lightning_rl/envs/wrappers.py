"""Wrappers that change what the agent sees or how often it acts."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
from PIL import Image

from lightning_rl.envs.rendering import render_frame, simplify_scene
from lightning_rl.envs.step import LIFE_LOST
from lightning_rl.errors import InputError
from lightning_rl.validation import Bounds


class PixelOptions(NamedTuple):
    """`data.pixels`."""

    size: Annotated[int, Bounds(ge=16)] = 84
    grayscale: bool = True


class Pixels(gym.ObservationWrapper[Any, Any, Any]):
    """Observes the rendered frame: `[size, size]` in gray, or `[size, size, 3]`."""

    def __init__(self, env: gym.Env[Any, Any], size: int, grayscale: bool) -> None:
        super().__init__(env)
        self._size, self._grayscale = size, grayscale
        shape = (size, size) if grayscale else (size, size, 3)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        simplify_scene(env, size)

    def observation(self, observation: Any) -> np.ndarray:
        image = Image.fromarray(render_frame(self.env))
        if self._grayscale:
            image = image.convert("L")
        return np.asarray(image.resize((self._size, self._size), Image.Resampling.BOX))


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Applies each action several times and sums the rewards, up to an end or a lost life."""

    changes = "time"

    def __init__(self, env: gym.Env[Any, Any], times: int) -> None:
        super().__init__(env)
        self._times = times

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        for _ in range(self._times):
            own = action.copy() if isinstance(action, np.ndarray) else action
            observation, reward, terminated, truncated, info = self.env.step(own)
            rewards = np.asarray(reward)  # several, if a later wrapper is to weigh them
            total = total + (rewards.item() if rewards.size == 1 else rewards)
            if terminated or truncated or LIFE_LOST in info:
                break
        return observation, total, terminated, truncated, info


class SelectObservation(gym.ObservationWrapper[Any, Any, Any]):
    """Keeps the given entries of a vector observation, which makes a task need memory."""

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        size = space.shape[0] if isinstance(space, gym.spaces.Box) and len(space.shape) == 1 else 0
        if not indices or not all(isinstance(i, int) and 0 <= i < size for i in indices):
            raise InputError(f"data.wrappers: cannot select the entries {indices} of {space}.")
        self._indices = np.array(indices)
        low, high = space.low[self._indices], space.high[self._indices]
        self.observation_space = gym.spaces.Box(low, high, dtype=space.dtype)

    def observation(self, observation: Any) -> Any:
        return observation[self._indices]
