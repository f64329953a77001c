"""The final observations of the episodes in a replay."""

from collections.abc import Callable

import numpy as np

from lightning_rl.envs.spaces import Leaves

_RESERVE = 160
"""The most bytes set aside for each step: 38 floats, or an Atari frame for every 45 steps."""


class FinalObservations:
    """A ring of frames, in which the newest replace those whose rows have left the replay.

    Small observations have a place for every step. Large ones, which would double the replay's
    size, have fewer, and the ring grows if episodes turn out to be too short for that.

    Args:
        frames: The replay's columns of frames, `[row, env, ...]`.
        steps: The replay's capacity, which bounds the number of episodes in it.
        before_growing: Called with the bytes that the ring is about to add.
    """

    def __init__(self, frames: Leaves, steps: int, before_growing: Callable[[int], None]) -> None:
        self._steps, self._before_growing = steps, before_growing
        self.entry_bytes = self._entry_bytes(sum(x[0, 0].nbytes for x in frames.values()))
        size = max(1, steps * min(self.entry_bytes, _RESERVE) // self.entry_bytes)
        self._frames = {n: np.zeros((size, *x.shape[2:]), x.dtype) for n, x in frames.items()}
        self._rows = np.zeros(size, np.int64)
        self._length, envs = next(iter(frames.values())).shape[:2]
        self._places = np.zeros((self._length, envs), np.min_scalar_type(steps))
        self._cursor = 0

    @classmethod
    def bytes_per_step(cls, frame_bytes: int) -> int:
        """The memory that is set aside for each step of the replay."""
        return min(cls._entry_bytes(frame_bytes), _RESERVE) + 4

    def add(self, rows: np.ndarray, envs: np.ndarray, frames: Leaves, first: int) -> None:
        """Keep frames under their rows, which ascend. Those up to row `first` are not needed."""
        if not (count := int(np.count_nonzero(rows > first))):
            return
        while count > (size := len(self._rows)) or (
            self._rows[(self._cursor + count - 1) % size] > first
        ):
            self._grow()
        places = np.arange(self._cursor, self._cursor + count) % size
        self._cursor = (self._cursor + count) % size
        self._rows[places] = rows[-count:]
        self._places[rows[-count:] % self._length, envs[-count:]] = places
        for name, column in self._frames.items():
            column[places] = frames[name][-count:]

    def at(self, slots: np.ndarray) -> Leaves:
        """The frames that are kept under flat indices of the replay's arrays."""
        places = self._places.take(slots)
        return {name: column.take(places, 0) for name, column in self._frames.items()}

    def _grow(self) -> None:
        """Double the ring, and turn it so that its oldest frame comes first."""
        old, cursor = len(self._rows), self._cursor
        size = min(2 * old, self._steps)
        assert size > old
        self._before_growing((size - old) * self.entry_bytes)

        def grown(column: np.ndarray) -> np.ndarray:
            larger = np.zeros((size, *column.shape[1:]), column.dtype)
            np.concatenate([column[cursor:], column[:cursor]], out=larger[:old])
            return larger

        self._frames = {name: grown(column) for name, column in self._frames.items()}
        self._rows = grown(self._rows)
        self._places[:] = (self._places.astype(np.int64) - cursor) % old
        self._cursor = old

    @staticmethod
    def _entry_bytes(frame_bytes: int) -> int:
        return frame_bytes + 8  # with the number of its row
