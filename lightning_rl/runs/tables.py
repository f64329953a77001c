"""A run's CSV files and TensorBoard events: append, read, and cut back to a checkpoint."""

import csv
import math
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError
from lightning_rl.runs.atomic import writing

EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
COLUMNS = {
    EPISODES: ("step", "reward", "length", "seconds"),
    EVALUATIONS: (
        *("step", "mean_reward", "std_reward", "min_reward", "max_reward"),
        *("mean_length", "seconds"),
    ),
}
EVENTS = "events.out.tfevents.*"


def append_rows(path: Path, rows: Iterable[Sequence[float]], sync: bool = False) -> None:
    """Add rows, and the header if the file is new. `sync` waits until they are on disk."""
    with writing(path), path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if file.tell() == 0:
            writer.writerow(COLUMNS[path.name])
        writer.writerows(rows)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def read_columns(path: Path) -> dict[str, list[float]]:
    """Read a run's CSV file. A last line that is still being written is left out."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    expected = COLUMNS[path.name]
    rows = list(csv.reader(line.replace("\0", "?") for line in lines))
    if not rows or not set(expected) <= set(rows[0]):
        raise InputError(f"{path} is damaged: its first line should be {','.join(expected)}.")
    header = rows[0]
    if len(rows) > 1 and not lines[-1].endswith("\n") and not _is_whole(rows[-1], header):
        rows.pop()
    for number, row in enumerate(rows[1:], 2):
        if row and not _is_whole(row, header):
            raise InputError(
                f"{path} is damaged at line {number}: expected {len(header)} numbers, "
                f"got {','.join(row)[:80]!r}. Mend or delete that line."
            )
    return {name: [float(row[header.index(name)]) for row in rows[1:] if row] for name in expected}


def trim_table(path: Path, step: int) -> None:
    """Cut off the rows past `step`, and a line that a kill left unfinished."""
    if not path.exists():
        return
    size = 0
    with writing(path), path.open("r+b") as file:
        for line in file:
            first = line.partition(b",")[0]
            if not line.endswith(b"\n") or (first.isdigit() and int(first) > step):
                break
            size += len(line)
        file.truncate(size)


def trim_events(path: Path, step: int, evaluated: int) -> None:
    """Cut a TensorBoard file past `step`, at a score past `evaluated`, or at a broken record."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    def is_late(event: Any) -> bool:
        scores = any(value.tag.startswith("eval/") for value in event.summary.value)
        return bool(event.step > (evaluated if scores else step))

    size, total = 0, path.stat().st_size
    with writing(path), path.open("r+b") as file:
        # A record is a length (8 bytes), a checksum (4), the event, and a checksum (4).
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", header[:8])
            try:
                if size + length + 16 > total or is_late(Event.FromString(file.read(length))):
                    break
            except DecodeError:
                break
            size = file.seek(size + length + 16)
        file.truncate(size)


def _is_whole(row: list[str], header: list[str]) -> bool:
    try:
        return len(row) == len(header) and all(math.isfinite(float(cell)) for cell in row)
    except ValueError:
        return False
