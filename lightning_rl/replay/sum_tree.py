"""Drawing indices in proportion to weights that keep changing."""

import numpy as np

_FANOUT = 32


class SumTree:
    """Each node holds the sum of its children. It is wide, so a batch descends in a few calls."""

    BYTES_PER_LEAF = 9

    def __init__(self, leaves: int) -> None:
        self._levels: list[np.ndarray] = []
        while not self._levels or leaves > 1:
            leaves = -(-leaves // _FANOUT)
            self._levels.append(np.zeros((leaves, _FANOUT)))

    @property
    def values(self) -> np.ndarray:
        """The weight of each leaf."""
        return self._levels[0].reshape(-1)

    def assign(self, leaves: np.ndarray, values: np.ndarray) -> None:
        """Set weights. Sums are recomputed, so they depend on no history of rounding."""
        self.values[leaves] = values
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            leaves = np.unique(leaves // _FANOUT)
            above.reshape(-1)[leaves] = below[leaves].sum(1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at which the running sum of weights passes each fraction of the total."""
        batch = np.arange(len(fractions))
        mass = fractions * self._levels[-1].sum()
        nodes = np.zeros(len(fractions), np.int64)
        for level in reversed(self._levels):
            children = level[nodes]
            sums = children.cumsum(1)
            mass = np.clip(mass, 0, np.nextafter(sums[:, -1], 0))  # rounding must not overshoot
            child = (sums > mass[:, None]).argmax(1)
            mass = mass - (sums[batch, child] - children[batch, child])
            nodes = nodes * _FANOUT + child
        return nodes
