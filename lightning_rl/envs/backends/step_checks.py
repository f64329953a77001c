"""The checks of values that are cheapest on a whole vector step at once."""

import math

import numpy as np
from gymnasium import Space

from lightning_rl.envs.backends.returned_values import MisfitError
from lightning_rl.envs.spaces import MASK, Layout, Leaves, action_choices
from lightning_rl.envs.step import Step


class NotFiniteError(MisfitError):
    """NaN or infinity, which is the failure of a simulation rather than a wrong space."""


class NoLegalActionError(Exception):
    """The mask of the environment with the given index allows nothing."""


class Screen:
    """Refuses values that are not finite, unknown categories, and masks that allow nothing.

    Args:
        observation_space: That of one environment, before frame stacking.
        action_space: That of one environment.
    """

    def __init__(self, observation_space: Space[object], action_space: Space[object]) -> None:
        leaves = Layout(observation_space).leaves
        self._floats = [leaf for leaf in leaves if leaf.dtype.kind == "f"]
        self._categories = [leaf for leaf in leaves if leaf.is_category]
        self._part_starts = np.cumsum([0, *action_choices(action_space)[:-1]])

    def check_step(self, step: Step, resetting: np.ndarray | None) -> None:
        """`resetting` marks the rows of `step.obs` that still show an episode's last state."""
        if not _all_finite(step.reward):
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
            for leaf in () if _all_finite(values) else floats:
                _require_finite(obs[leaf.name], leaf.place)


def _all_finite(values: np.ndarray) -> bool:
    # For a few numbers, Python is quicker than two calls of NumPy.
    if values.size <= 64 and math.hypot(*values.ravel().tolist()) < math.inf:
        return True
    return bool(np.isfinite(values).all())


def _require_finite(values: np.ndarray, place: str) -> None:
    for index in np.argwhere(~np.isfinite(values))[:1].tolist():
        raise NotFiniteError(values[tuple(index)], place, "it must be finite", index[0])
