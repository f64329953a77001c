"""Proportional prioritized sampling (Schaul et al., 2016)."""

import numpy as np

_FANOUT = 32
_FLOOR = 1e-6  # keeps a transition with no error in play


class Priorities:
    """A sum tree over replay slots. It is wide, so that a whole batch descends in a few calls."""

    BYTES_PER_SLOT = 9

    def __init__(self, slots: int, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        self._levels: list[np.ndarray] = []
        while not self._levels or slots > 1:
            slots = -(-slots // _FANOUT)
            self._levels.append(np.zeros((slots, _FANOUT)))
        self.values = self._levels[0].reshape(-1)

    def assign(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        """Set sampling weights. Sums are recomputed, so they depend on no history of rounding."""
        self.values[slots] = values
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            slots = np.unique(slots // _FANOUT)
            above.reshape(-1)[slots] = below[slots].sum(1)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set priorities from absolute errors. New transitions get the highest so far."""
        values = ((errors.astype(np.float64) + _FLOOR) ** self.alpha).astype(np.float32)
        self.highest = max(self.highest, float(values.max()))
        self.assign(slots, values)

    def sample(
        self, size: int, beta: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """One slot from each of `size` equal ranges of the total, and its importance weight."""
        rows = np.arange(size)
        mass = (rows + rng.random(size)) / size * self._levels[-1].sum()
        slots = np.zeros(size, np.int64)
        for level in reversed(self._levels):
            children = level[slots]
            sums = children.cumsum(1)
            mass = np.clip(mass, 0, np.nextafter(sums[:, -1], 0))  # rounding must not overshoot
            child = (sums > mass[:, None]).argmax(1)
            mass = mass - (sums[rows, child] - children[rows, child])
            slots = slots * _FANOUT + child
        weights = self.values[slots] ** -beta
        return slots, (weights / weights.max()).astype(np.float32)
