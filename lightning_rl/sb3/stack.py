"""The wrappers between an environment and a model of Stable-Baselines3 (SB3).

A saved model does not name them, so they are read from the shapes on either side.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from lightning_rl.envs.spaces import Layout, is_image, value_range
from lightning_rl.envs.spec import shortened
from lightning_rl.errors import InputError
from lightning_rl.sb3.saved_model import SavedModel, sb3

_ORDERS = {-1: "last", 0: "first"}
"""`VecFrameStack` joins frames along one of these axes."""

_NEW_AXIS = None
"""Gymnasium's `FrameStackObservation` puts them along an axis of its own."""

_UNBOUNDED = 1e30


class Stack:
    """Frame stacking and `VecNormalize`, in either order.

    Args:
        saved: The model.
        frame: The space of one observation, as SB3's environment gave it.

    Attributes:
        depth: How many frames the model sees at once.
    """

    def __init__(self, saved: SavedModel, frame: Space[Any]) -> None:
        self.saved, self.frame = saved, frame
        self._frames = Layout(frame).spaces
        self._seen = seen = Layout(saved.model.observation_space).spaces
        if self._frames.keys() != seen.keys():
            raise self._misfit()
        first = next(iter(seen))
        self.depth = math.prod(seen[first].shape) // math.prod(self._frames[first].shape)
        for name, leaf in self._frames.items():
            if name in saved.moments and is_image(leaf):
                saved.refuse(f"has VecNormalize over the pixels of the image {name!r}")
            if is_image(leaf) and name not in saved.image_nets:
                saved.refuse(f"flattens the image {name!r}, which gets convolutions here")
        self._axes = {name: self._axis(name) for name in seen}
        self._is_gymnasiums = _NEW_AXIS in self._axes.values()
        self._normalizes_frames = self.depth > 1 and self._has_statistics_of_frames()
        self._require_statistics_that_fit()

    def places(self, name: str) -> np.ndarray:
        """For each number of a `[frame, ...]` stack, its place in the flat leaf that SB3 sees."""
        axis, shape = self._axes[name], (self.depth, *self._frames[name].shape)
        places = np.arange(math.prod(shape))
        if axis is _NEW_AXIS or self.depth == 1:
            return places.reshape(shape)
        return np.stack(np.split(places.reshape(self._seen[name].shape), self.depth, axis))

    def moments(self, name: str) -> list[np.ndarray]:
        """The mean and the variance of a standardized leaf, each `[frame, ...]`."""
        found, places = self.saved.moments[name], self.places(name)
        if self._normalizes_frames:
            return [np.stack([x] * self.depth) for x in (found.mean, found.var)]
        return [np.ravel(x)[places] for x in (found.mean, found.var)]

    def padding(self) -> Any:
        """`data.stack_padding`. A zero that follows `VecNormalize` is the mean frame."""
        if self._is_gymnasiums:
            return "reset"
        if not self._normalizes_frames:
            return "zero"
        return {name: moments.mean.tolist() for name, moments in self.saved.moments.items()}

    def around(self, env: gym.Env[Any, Any], padding: Any) -> Any:
        """SB3's own vector of `env`. The model's `predict` does what `VecTransposeImage` does."""
        vec_env = sb3("common.vec_env")
        if self._is_gymnasiums:
            kind = "zero" if padding == "zero" else "reset"
            env = gym.wrappers.FrameStackObservation(env, self.depth, padding_type=kind)
        vector = vec_env.DummyVecEnv([lambda: env])
        vector = self._normalized(vector) if self._normalizes_frames else vector
        if self.depth > 1 and not self._is_gymnasiums:
            orders = {name: _ORDERS[axis or 0] for name, axis in self._axes.items()}
            is_dict = isinstance(self.frame, spaces.Dict)
            order = orders if is_dict else next(iter(orders.values()))
            vector = vec_env.VecFrameStack(vector, self.depth, order)
        for name, leaf in Layout(vector.observation_space).spaces.items():
            if not _same_values(leaf, self._seen[name]):
                raise self._misfit()
        return vector if self._normalizes_frames else self._normalized(vector)

    def _normalized(self, vector: Any) -> Any:
        if (statistics := self.saved.statistics) is None:
            return vector
        statistics.venv, statistics.observation_space = None, vector.observation_space
        statistics.set_venv(vector)
        return statistics

    def _axis(self, name: str) -> int | None:
        frame, seen = self._frames[name], self._seen[name]
        joins = self.depth == 1 or (isinstance(frame, spaces.Box) and frame.shape)
        for axis in (*(_ORDERS if joins else ()), _NEW_AXIS):
            shape = self._stacked_shape(name, axis)
            if seen.shape in (shape, is_image(seen) and (*shape[-1:], *shape[:-1])):
                return axis
        raise self._misfit()

    def _stacked_shape(self, name: str, axis: int | None) -> tuple[int, ...]:
        shape = list(self._frames[name].shape)
        if axis is not None and shape:
            shape[axis] *= self.depth
        return (self.depth, *shape) if axis is None else tuple(shape)

    def _has_statistics_of_frames(self) -> bool:
        return any(
            name in self._frames and moments.mean.shape == self._frames[name].shape
            for name, moments in self.saved.moments.items()
        )

    def _require_statistics_that_fit(self) -> None:
        for name, moments in self.saved.moments.items():
            leaf = (self._frames if self._normalizes_frames else self._seen).get(name)
            if not isinstance(leaf, spaces.Box) or leaf.shape != moments.mean.shape:
                raise InputError(
                    f"--vecnormalize: it describes {name!r} with the shape {moments.mean.shape}, "
                    f"but the model observes {shortened(self.saved.model.observation_space)}. "
                    "Give the file of this model, and --env if its frames were stacked."
                )
            if self._normalizes_frames and np.dtype(leaf.dtype).kind != "f":
                self.saved.refuse(f"has a VecFrameStack that casts standardized {leaf} to integers")

    def _misfit(self) -> InputError:
        return InputError(
            f"--env: the model observes {shortened(self.saved.model.observation_space)}, but the "
            f"environment gives {shortened(self.frame)}. Give the environment that it was trained "
            "on, with its --data settings, such as env_kwargs, wrappers and atari."
        )


def _same_values(own: Any, seen: Any) -> bool:
    """Other bounds betray a missing wrapper. Versions of an id write infinity in different ways."""
    if is_image(own) or is_image(seen):
        return is_image(own) == is_image(seen)
    ends = [np.clip(np.array(value_range(x), float), -_UNBOUNDED, _UNBOUNDED) for x in (own, seen)]
    return type(own) is type(seen) and np.allclose(*ends)
