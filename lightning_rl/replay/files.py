"""Saving a replay beside its checkpoint, a slice at a time, and reading it back."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_rl.replay.buffer import Replay
from lightning_rl.storage.chunks import Chunk, ChunkStore, Columns, MissingRowsError

_CHUNK_BYTES = 32_000_000


class ReplayFiles:
    """One rank's replay on disk.

    Closed rows go into chunk files once. What can still change stays in the checkpoint.
    """

    def __init__(self, replay: Replay, rank: int) -> None:
        self.replay = replay
        self._store = ChunkStore(rank)

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the rows that `folder` lacks, and return the state for the checkpoint."""
        storage = self.replay.storage
        rows = range(max(0, storage.first - storage.depth + 1), storage.head)
        return {
            "chunks": [tuple(chunk) for chunk in self._store.save(folder, rows, self._read)],
            "first": storage.first,
            "head": storage.head,
            "has_skips": storage.has_skips,
            "open_row": self._read(storage.head, storage.head + 1)[1],
            **self.replay.sampler.state_dict(),
        }

    def prune(self, folder: Path) -> None:
        """Delete the files that the last save did not list. Call it once its checkpoint exists."""
        self._store.prune(folder)

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        """Fill an empty replay, whose capacity may differ.

        Raises:
            MissingRowsError: A file is gone or damaged. The replay is then still empty.
        """
        storage, head = self.replay.storage, state["head"]
        storage.first = max(state["first"], head - storage.capacity)
        storage.has_skips = state["has_skips"]
        oldest_frame = storage.first - storage.depth + 1
        chunks = [Chunk(*chunk) for chunk in state["chunks"] if chunk[2] > oldest_frame]
        try:
            for chunk, columns in self._store.load(folder, chunks):
                self._write(chunk.start, columns)
        except MissingRowsError:
            storage.clear()
            raise
        self._write(head, state["open_row"])
        self.replay.announce(storage.rows)
        self.replay.sampler.load_state_dict(state)

    def _columns(self) -> dict[str, torch.Tensor]:
        storage = self.replay.storage
        frames = {f"frames{index}": x for index, x in enumerate(storage.frames.values())}
        return {**frames, **storage.columns, "valid": torch.from_numpy(storage.valid)}

    def _read(self, start: int, stop: int) -> tuple[int, Columns]:
        storage, whole = self.replay.storage, self._columns()
        place = start % storage.length
        row_bytes = sum(column[0].nbytes for column in whole.values())
        count = min(stop - start, storage.length - place, max(1, _CHUNK_BYTES // row_bytes))
        columns = {name: x[place : place + count].numpy(force=True) for name, x in whole.items()}
        keys = np.argwhere(columns["age"] == 0) + np.array([start, 0])
        columns["final_keys"] = keys = keys[keys[:, 0] > storage.first]
        slots = torch.from_numpy(self._slots(keys)).to(storage.device)
        for index, name in enumerate(storage.frames):
            columns[f"finals{index}"] = storage.finals.at(name, slots).numpy(force=True)
        return start + count, columns

    def _write(self, start: int, columns: Columns) -> None:
        storage = self.replay.storage
        storage.move_head(max(start, storage.first))
        for name, column in self._columns().items():
            storage.write(column, start, torch.from_numpy(columns[name]))
        finals = {
            name: torch.from_numpy(columns[f"finals{index}"])
            for index, name in enumerate(storage.frames)
        }
        keys = columns["final_keys"].reshape(-1, 2)
        storage.finals.add(keys[:, 0], self._slots(keys), finals, storage.first)

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        """The slots of `(row, env)` pairs."""
        storage = self.replay.storage
        return keys[:, 0] % storage.length * storage.envs + keys[:, 1]
