"""The checks of values that are cheapest on a whole vector step at once."""

import math

import numpy as np
from gymnasium import Space

from lightning_rl.envs.spaces import MASK, Layout, Leaves, action_choices
from lightning_rl.envs.step import Step
from lightning_rl.envs.values import MisfitError
from lightning_rl.errors import notice

_FLOAT32_EXACT = 2.0**24
"""From here on, float32 cannot tell neighbouring whole numbers apart."""


class NotFiniteError(MisfitError):
    """NaN or infinity, which is the failure of a simulation rather than a wrong space."""


class NoLegalActionError(Exception):
    """The mask of the environment with the given index allows nothing."""


class Screen:
    """Refuses values that are not finite, unknown categories, and masks that allow nothing.

    Args:
        observation_space: That of one environment, before frame stacking.
        action_space: That of one environment.
        warn: Whether to name, once, a value that is too large for float32 to resolve.
    """

    def __init__(
        self, observation_space: Space[object], action_space: Space[object], warn: bool
    ) -> None:
        leaves = Layout(observation_space).leaves
        self._floats = [leaf for leaf in leaves if leaf.dtype.kind == "f"]
        # Networks take wide integers as float32 too.
        wide = [leaf for leaf in leaves if leaf.dtype.kind in "iu" and leaf.dtype.itemsize >= 4]
        self._floats += [leaf for leaf in wide if not leaf.is_category]
        self._categories = [leaf for leaf in leaves if leaf.is_category]
        self._part_starts = np.cumsum([0, *action_choices(action_space)[:-1]])
        self._limit = _FLOAT32_EXACT if warn else math.inf

    def check_step(self, step: Step, resetting: np.ndarray | None) -> None:
        """`resetting` marks the rows of `step.obs` that still show an episode's last state."""
        if not _all_below(step.reward, math.inf):
            _require_finite(step.reward, "the reward")
        self.check_obs(step.obs, None if resetting is None else ~resetting)
        if step.any_ended:
            self._check_floats(step.final_obs)
            # Nothing is learned from a terminal state, so it may lie one step off the board.
            for leaf in self._categories:
                leaf.check_categories(step.final_obs[leaf.name], step.done & ~step.terminated)

    def check_obs(self, obs: Leaves, used: np.ndarray | None = None) -> None:
        """`used` marks the rows that an action will be chosen from. By default that is all."""
        self._check_floats(obs)
        for leaf in self._categories:
            leaf.check_categories(obs[leaf.name], used)
        if MASK in obs:
            legal = np.logical_or.reduceat(obs[MASK], self._part_starts, axis=1).all(1)
            if not legal.all():
                raise NoLegalActionError(int(legal.argmin()))

    def _check_floats(self, obs: Leaves) -> None:
        if floats := self._floats:
            if len(floats) == 1:
                values = obs[floats[0].name]
            else:
                values = np.concatenate([obs[leaf.name] for leaf in floats], axis=None)
            if not _all_below(values, self._limit):
                self._explain(obs)

    def _explain(self, obs: Leaves) -> None:
        for leaf in self._floats:
            _require_finite(obs[leaf.name], leaf.place)
        for leaf in self._floats:
            for index in np.argwhere(np.abs(obs[leaf.name]) >= self._limit)[:1].tolist():
                value = obs[leaf.name][tuple(index)]
                spacing = np.spacing(np.float32(abs(value)))
                notice(
                    f"Warning: entry {index[1:] or [0]} of {leaf.place} is {value:.3g}. "
                    f"Observations are held as float32, which at that size loses changes below "
                    f"{spacing:.3g}, even with data.normalize_obs. Subtract an "
                    "offset in the environment if such changes matter."
                )
        self._limit = math.inf


def _all_below(values: np.ndarray, limit: float) -> bool:
    """Whether every magnitude is below `limit`. NaN is not."""
    # For a few numbers, Python is quicker than two calls of NumPy.
    if values.size <= 64 and math.hypot(*values.ravel().tolist()) < limit:
        return True
    return bool(np.abs(values).max(initial=0) < limit)


def _require_finite(values: np.ndarray, place: str) -> None:
    for index in np.argwhere(~np.isfinite(values))[:1].tolist():
        raise NotFiniteError(values[tuple(index)], place, "it must be finite", index[0])
