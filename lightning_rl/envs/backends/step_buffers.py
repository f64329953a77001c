"""The arrays into which single environments write their results, one row each."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from lightning_rl.envs.backends.action_rows import ActionRows
from lightning_rl.envs.spaces import ARRAY_SPACES, MASK, Layout, Leaves, action_choices
from lightning_rl.envs.step import Step


class StepBuffers:
    """The fields of a `Step` in one block of memory, which worker processes can share.

    Args:
        observation_space: That of one environment.
        action_space: That of one environment.
        count: How many environments there are.
        log_info: The keys of `info` to keep.
        allocate: Gives the block, for a size in bytes.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        count: int,
        log_info: Sequence[str],
        allocate: Callable[[int], Any] = bytearray,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.count, self.log_info = count, tuple(log_info)
        self.layout = Layout(observation_space)
        frame: list[Any] = [((count, *leaf.shape), leaf.dtype) for leaf in self.layout.leaves]
        frame.append(((count, sum(action_choices(action_space))), bool))
        fields = [((3, count), bool), *[((count,), np.float64)] * (2 + len(log_info)), *frame * 2]
        self.rows = None if isinstance(action_space, ARRAY_SPACES) else ActionRows(action_space)
        """Turns nested actions into an array."""
        shape = (action_space.shape or ()) if self.rows is None else (self.rows.size,)
        fields.append(((count, *shape), action_space.dtype or np.float64))
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields]
        offsets = [0, *itertools.accumulate(size + -size % 8 for size in sizes)]
        self.memory = allocate(offsets[-1])
        arrays = (
            np.ndarray(shape, dtype, self.memory, offset)
            for (shape, dtype), offset in zip(fields, offsets, strict=False)
        )
        self.ends = next(arrays)
        """Terminated, truncated and life lost. An environment writes them only at an end."""
        self.reward, self.success = next(arrays), next(arrays)
        self.info = {key: next(arrays) for key in log_info}
        self.obs = {name: next(arrays) for name in (*self.layout.spaces, MASK)}
        self.final_obs = {name: next(arrays) for name in self.obs}
        self.actions = next(arrays)
        """What workers step with."""
        self._names = list(self.layout.spaces)
        never, self._valid = np.zeros(count, bool), np.ones(count, bool)
        self._no_end = (False, never, never, never, never, self._valid, np.full(count, np.nan))

    def first_obs(self, masked: bool) -> Leaves:
        """A copy of the observations after a reset, which decides whether masks come with them."""
        self._names = list(self.obs if masked else self.layout.spaces)
        self.ends.fill(False)
        return {name: self.obs[name].copy() for name in self._names}

    def as_array(self, actions: Any) -> np.ndarray:
        """A batch of actions, with one row for each environment."""
        return actions if self.rows is None else self.rows.join(actions)

    def take(self) -> Step:
        """A copy of the step that the environments have written."""
        obs = {name: self.obs[name].copy() for name in self._names}
        info = {key: values.copy() for key, values in self.info.items()} if self.info else {}
        if not np.count_nonzero(self.ends):
            return Step(obs, self.reward.copy(), info, obs, *self._no_end)
        ends = self.ends.copy()
        self.ends.fill(False)
        return Step(
            obs,
            self.reward.copy(),
            info,
            final_obs={name: self.final_obs[name].copy() for name in self._names},
            any_ended=True,
            terminated=ends[0],
            truncated=ends[1],
            done=ends[0] | ends[1],
            life_lost=ends[2],
            valid=self._valid,
            success=self.success.copy(),
        )
