"""The final observations of the episodes in a replay."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_rl.replay.columns import Field
from lightning_rl.transfers import Array, take

_HOST = torch.device("cpu")
_RESERVE = 160
"""The most bytes set aside for each step: 38 floats, or an Atari frame for every 45 steps."""


class FinalObservations:
    """On the host: a ring of frames, in which the newest replace those that have left the replay.

    Small observations have a place for every step. Large ones, which would double the replay's
    size, have fewer, and the ring grows if episodes turn out to be too short for that.

    Args:
        fields: One frame of each leaf.
        steps: The replay's capacity, which bounds the number of episodes in it.
        slots: How many slots the replay's columns have.
        before_growing: Called with the bytes that the ring is about to add.
    """

    def __init__(
        self,
        fields: dict[str, Field],
        steps: int,
        slots: int,
        before_growing: Callable[[int], None],
    ) -> None:
        self._fields, self._steps = fields, steps
        self._before_growing = before_growing
        self.entry_bytes = _entry_bytes(fields)
        size = max(1, steps * min(self.entry_bytes, _RESERVE) // self.entry_bytes)
        self._frames = {name: field.zeros((size,), _HOST) for name, field in fields.items()}
        self._rows = np.zeros(size, np.int64)
        self._places = Field(np.int32 if steps < 2**31 else np.int64).zeros((slots,), _HOST)
        self._cursor = 0

    @staticmethod
    def bytes_per_step(fields: dict[str, Field]) -> int:
        """The memory that is set aside for each step of the replay."""
        return min(_entry_bytes(fields), _RESERVE) + 4

    def add(
        self, rows: np.ndarray, slots: np.ndarray, frames: dict[str, Tensor], first: int
    ) -> None:
        """Keep frames under their slots. `rows` ascend, and those up to `first` are not needed."""
        if not (count := int(np.count_nonzero(rows > first))):
            return
        while count > (size := len(self._rows)) or (
            self._rows[(self._cursor + count - 1) % size] > first
        ):
            self._grow()
        places = np.arange(self._cursor, self._cursor + count) % size
        self._cursor = (self._cursor + count) % size
        self._rows[places] = rows[-count:]
        index, keys = (torch.from_numpy(x) for x in (places, slots[-count:]))
        self._places.index_copy_(0, keys, index.to(self._places.dtype))
        for name, column in self._frames.items():
            column.index_copy_(0, index, frames[name][-count:].to(column))

    def at(self, name: str, slots: Array) -> Array:
        """One leaf of the frames that are kept under `slots`. Any other slot gives some frame."""
        return take(self._frames[name], take(self._places, slots, 1), 1)

    def clear(self) -> None:
        """Free every place."""
        self._rows[:] = 0

    def _grow(self) -> None:
        """Double the ring, and turn it so that its oldest frame comes first."""
        old, cursor = len(self._rows), self._cursor
        size = min(2 * old, self._steps)
        assert size > old
        self._before_growing((size - old) * self.entry_bytes)
        for name, column in self._frames.items():
            self._frames[name] = self._fields[name].zeros((size,), _HOST)
            torch.cat([column[cursor:], column[:cursor]], out=self._frames[name][:old])
        self._rows = np.pad(np.roll(self._rows, -cursor), (0, size - old))
        self._places.sub_(cursor).remainder_(old)
        self._cursor = old


class DenseFinals:
    """On a device: a frame for every slot, so that the host need not know where episodes end."""

    def __init__(self, columns: dict[str, Tensor]) -> None:
        self.columns = columns

    def add(
        self, rows: np.ndarray, slots: np.ndarray, frames: dict[str, Tensor], first: int
    ) -> None:
        """Keep frames under their slots. Those of rows up to `first` are not needed."""
        needed = torch.from_numpy(rows > first)
        for name, column in self.columns.items():
            index = torch.from_numpy(slots)[needed].to(column.device)
            column.flatten(0, 1).index_copy_(0, index, frames[name][needed].to(column))

    def at(self, name: str, slots: Array) -> Array:
        """One leaf of the frames that are kept under `slots`. Any other slot gives some frame."""
        return take(self.columns[name], slots)

    def clear(self) -> None:
        """Nothing has to be freed."""


def _entry_bytes(fields: dict[str, Field]) -> int:
    return sum(field.nbytes for field in fields.values()) + 8  # with the number of its row
