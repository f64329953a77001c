"""Saving a replay beside its checkpoint, a slice at a time, and reading it back."""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.data.replay import Replay
from lightning_rl.runs.chunks import Chunk, ChunkStore, Columns

_CHUNK_BYTES = 32_000_000


class ReplayFiles:
    """Closed rows go into chunk files once. What can still change stays in the checkpoint."""

    def __init__(self, replay: Replay, rank: int) -> None:
        self.replay = replay
        self.store = ChunkStore(rank)
        frames = {f"frames{index}": x for index, x in enumerate(replay.frames.values())}
        names = ("age", "action", "reward", "terminated", "valid")
        self._columns: Columns = {**frames, **{name: getattr(replay, name) for name in names}}

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the rows that `folder` lacks, and return the state for the checkpoint."""
        replay = self.replay
        rows = range(max(0, replay.first - replay.depth + 1), replay.head)
        state: dict[str, Any] = {
            "chunks": [tuple(chunk) for chunk in self.store.save(folder, rows, self._read)],
            "first": replay.first,
            "head": replay.head,
            "has_skips": replay.has_skips,
            "open_row": self._read(replay.head, replay.head + 1)[1],
        }
        if replay.priorities is not None:
            state["priorities"] = replay.priorities.values[self._live_slots()].astype(np.float32)
            state["highest_priority"] = replay.priorities.highest
        return state

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        """Fill an empty replay, whose capacity may differ. Raises `MissingRowsError`."""
        replay, head = self.replay, state["head"]
        first = max(state["first"], head - replay.capacity)
        chunks = [Chunk(*chunk) for chunk in state["chunks"] if chunk[2] > first - replay.depth + 1]
        replay.first, replay.has_skips = first, state["has_skips"]
        for chunk, columns in self.store.load(folder, chunks):
            self._write(chunk.start, columns)
        self._write(head, state["open_row"])
        if replay.priorities is not None:
            slots = self._live_slots()
            saved = state.get("priorities", replay.valid.flat[slots])
            replay.priorities.assign(slots, saved[len(saved) - len(slots) :])
            replay.priorities.highest = state.get("highest_priority", 1.0)

    def _live_slots(self) -> np.ndarray:
        replay = self.replay
        return np.arange(replay.first * replay.envs, replay.head * replay.envs) % replay.age.size

    def _read(self, start: int, stop: int) -> tuple[int, Columns]:
        replay = self.replay
        row = start % replay.length
        row_bytes = sum(column[0].nbytes for column in self._columns.values())
        count = min(stop - start, replay.length - row, max(1, _CHUNK_BYTES // row_bytes))
        columns = {name: column[row : row + count] for name, column in self._columns.items()}
        keys = np.argwhere(columns["age"] == 0) + np.array([start, 0])
        columns["final_keys"] = keys = keys[keys[:, 0] > replay.first]
        finals = replay.finals.at(keys[:, 0] % replay.length * replay.envs + keys[:, 1])
        columns |= {f"finals{index}": x for index, x in enumerate(finals.values())}
        return start + count, columns

    def _write(self, start: int, columns: Columns) -> None:
        replay, first = self.replay, self.replay.first
        replay.head = max(start, first)
        skip = max(0, first - replay.depth + 1 - start)
        rows = np.arange(start + skip, start + len(columns["age"])) % replay.length
        for name, column in self._columns.items():
            column[rows] = columns[name][skip:]
        finals = {name: columns[f"finals{index}"] for index, name in enumerate(replay.frames)}
        keys = columns["final_keys"].reshape(-1, 2)
        replay.finals.add(keys[:, 0], keys[:, 1], finals, first)
