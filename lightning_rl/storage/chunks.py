"""Rows of a growing table, on disk as immutable files beside a checkpoint.

A save adds files and never changes one. The checkpoint, which lists them, is renamed into place
afterwards, and only then are unlisted files deleted. So a kill at any moment leaves a checkpoint
with all its rows.
"""

import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_rl.storage.atomic import PARTIAL_SUFFIX, atomic_write

Columns = dict[str, np.ndarray]

_NAME = re.compile(r"rank\d+-\d+-\d+-[0-9a-f]+\.npz")


class MissingRowsError(Exception):
    """A listed file is gone or damaged."""


class Chunk(NamedTuple):
    """A file that holds the rows from `start` up to `stop`."""

    name: str
    start: int
    stop: int


def folder_beside(checkpoint: Path) -> Path:
    """Where the replay of a checkpoint lies."""
    return checkpoint.with_suffix(".replay")


class ChunkStore:
    """One rank's files."""

    def __init__(self, rank: int) -> None:
        self.prefix = f"rank{rank}-"
        self.chunks: list[Chunk] = []
        self._paths: dict[str, list[Path]] = {}

    def save(
        self, folder: Path, rows: range, read: Callable[[int, int], tuple[int, Columns]]
    ) -> list[Chunk]:
        """Make `folder` hold `rows`. `read(start, stop)` gives the next piece and where it ends."""
        chunks: list[Chunk] = []
        known = [chunk for chunk in self.chunks if chunk.stop > rows.start]
        position = rows.start
        for chunk in [*known, None]:
            if chunk is not None and not self._place(chunk, folder):
                continue
            gap_end = rows.stop if chunk is None else chunk.start
            while position < gap_end:
                stop, columns = read(position, gap_end)
                chunks.append(self._write(folder, position, stop, columns))
                position = stop
            if chunk is not None:
                chunks.append(chunk)
                position = chunk.stop
        self.chunks = chunks
        self._paths = {chunk.name: self._paths[chunk.name] for chunk in chunks}
        return chunks

    def prune(self, folder: Path) -> None:
        """Delete this rank's files that the last save did not list."""
        for path in folder.glob(f"*{self.prefix}*"):
            name = path.name.removeprefix(".").removesuffix(PARTIAL_SUFFIX)
            if _NAME.fullmatch(name) and path.name not in self._paths:
                path.unlink(missing_ok=True)

    def load(self, folder: Path, chunks: list[Chunk]) -> Iterator[tuple[Chunk, Columns]]:
        """Read the listed files one at a time."""
        for chunk in chunks:
            if not _NAME.fullmatch(str(chunk.name)):  # a later save would write under this name
                raise MissingRowsError(f"{chunk.name!r} is not the name of a replay file")
            path = folder / chunk.name
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                    columns = dict(archive)
            except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
                state = "damaged" if path.exists() else "missing"
                raise MissingRowsError(f"{path} is {state}") from error
            self._paths[chunk.name] = [path]
            yield chunk, columns
        self.chunks = chunks

    def _write(self, folder: Path, start: int, stop: int, columns: Columns) -> Chunk:
        # The token keeps apart two histories that forked from one checkpoint.
        chunk = Chunk(f"{self.prefix}{start}-{stop}-{secrets.token_hex(4)}.npz", start, stop)
        with atomic_write(folder / chunk.name) as file:
            np.savez(file, allow_pickle=False, **columns)
        self._paths[chunk.name] = [folder / chunk.name]
        return chunk

    def _place(self, chunk: Chunk, folder: Path) -> bool:
        """Have a chunk in `folder` without writing it again, by a hard link if need be."""
        target = folder / chunk.name
        if target.exists():
            return True
        sources = self._paths[chunk.name] = [p for p in self._paths[chunk.name] if p.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.link(sources[0], target)
        except (OSError, IndexError):
            return False
        sources.append(target)
        return True
