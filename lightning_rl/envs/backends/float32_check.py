"""Refusing an entry of the observation whose changes float32 cannot hold, such as a Unix time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.envs.backends.returned_values import numbers
from lightning_rl.envs.spaces import Leaf
from lightning_rl.errors import InputError

_LARGE, _COARSE = 2.0**13, 2.0**24
"""From these on, float32's spacing is about a thousandth, and more than 1."""

_NOISE = 1e-3
"""A smaller change of a number below `_COARSE` is taken for a simulator's rounding."""

_ENOUGH, _MOSTLY = 8, 0.75
_FIRST_LOOKS, _LOOKS_IF_LARGE = 4, 1000


class Resolution:
    """Compares consecutive observations as they were given with what float32 makes of them.

    Attributes:
        looks_left: How many more observations are worth showing to `watch`.
    """

    def __init__(self, leaves: Sequence[Leaf], setting: str = "data.env") -> None:
        self._leaves = [leaf for leaf in leaves if not leaf.is_category and leaf.dtype.itemsize > 2]
        self._setting, self._last = setting, dict[str, np.ndarray]()
        self._counts: dict[str, Any] = {}
        self.looks_left = _FIRST_LOOKS

    def watch(self, observation: Any) -> None:
        """Take the next observation of an environment, or the next batch of a vector."""
        self.looks_left -= 1
        for leaf in self._leaves:
            given = leaf.find(observation)
            if "float32" in str(getattr(given, "dtype", "")):
                continue
            values = numbers(given, leaf.place).astype(np.float64).reshape(-1, *leaf.shape)
            if leaf.name in self._last:
                self.compare(leaf, self._last[leaf.name], values)
            self._last[leaf.name] = values

    def compare(self, leaf: Leaf, before: np.ndarray, after: np.ndarray) -> None:
        """Count the changes between two `[batch, ...]` arrays, and those of them that are lost."""
        if leaf not in self._leaves or not (np.abs(after) >= _LARGE).any():
            return
        if leaf.name not in self._counts:
            self.looks_left = _LOOKS_IF_LARGE
        with np.errstate(all="ignore"):  # what is not finite is refused elsewhere
            change = after.astype(np.float64) - before
            kept = after.astype(np.float32).astype(np.float64) - before.astype(np.float32)
            changed = (np.abs(change) >= _NOISE) | ((change != 0) & (np.abs(after) >= _COARSE))
            lost = changed & (np.abs(kept - change) > np.abs(change) / 2)
        counts = self._counts.get(leaf.name, 0) + np.stack([changed.sum(0), lost.sum(0)])
        self._counts[leaf.name] = counts
        counts = counts.reshape(2, *(after.shape[1:] or (1,)))
        for index in np.argwhere((counts[1] >= _ENOUGH) & (counts[1] >= _MOSTLY * counts[0]))[:1]:
            value = np.atleast_1d(after[-1])[tuple(index)]
            raise InputError(
                f"{self._setting}: entry {index.tolist()} of {leaf.place} is {value:.10g}, where "
                f"float32 has steps of {np.spacing(np.float32(abs(value))):.3g}, so the policy "
                "cannot see its changes. Subtract an offset, such as its first value, or drop it."
            )
