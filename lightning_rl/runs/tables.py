"""A run's CSV files and TensorBoard events: append, read, and cut back to a checkpoint."""

import csv
import hashlib
import io
import os
import struct
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import InputError, notice
from lightning_rl.runs.atomic import atomic_write, writing
from lightning_rl.runs.spreadsheet import COUNTS, Spreadsheet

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
_NUMERALS = b"0123456789.e+-,\n\0"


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


def read_columns(path: Path) -> dict[str, np.ndarray]:
    """A run's CSV file, in the order of its steps. A line that is half written is left out."""
    data, names = _read_bytes(path), COLUMNS[path.name]
    rows = _rows_as_written(data, names)
    if rows is None:
        rows = _in_order(Spreadsheet(path, data, names).numbers())
    return dict(zip(names, rows.T, strict=True))


def trim_table(path: Path, step: int) -> None:
    """Drop the rows past `step` and a half-written line, and leave a file that a run can add to."""
    if not path.exists():
        return
    data, names = _read_bytes(path), COLUMNS[path.name]
    rows = _rows_as_written(data, names)
    if rows is None:
        return _rewrite(path, data, step)
    kept_lines = 1 + int(np.count_nonzero(rows[:, 0] <= step))
    size = sum(len(line) for line in islice(io.BytesIO(data), kept_lines) if line.endswith(b"\n"))
    if size < len(data):
        with writing(path):
            os.truncate(path, size)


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


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _rows_as_written(data: bytes, names: Sequence[str]) -> np.ndarray | None:
    """`[row, column]` if the file is as a run left it, which may mean millions of rows."""
    header = f"{','.join(names)}\n".encode()
    if header.startswith(data):
        return np.empty((0, len(names)))
    count, unfinished = data.count(b"\n") - 1, data[data.rfind(b"\n") + 1 :]
    if (
        count < 1
        or not data.startswith(header)
        or data.translate(None, _NUMERALS) != header.translate(None, _NUMERALS)
        or unfinished.count(b",") >= len(names) - 1
        or b"\n\n" in data
    ):
        return None
    try:
        rows = np.loadtxt(io.BytesIO(data), delimiter=",", skiprows=1, max_rows=count, ndmin=2)
    except ValueError:
        return None
    is_whole = rows.shape[1] == len(names) and np.isfinite(rows).all()
    return rows if is_whole and (rows[1:, 0] >= rows[:-1, 0]).all() else None


def _in_order(rows: np.ndarray) -> np.ndarray:
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _rewrite(path: Path, data: bytes, step: int) -> None:
    """Put a file that was saved in another form back into a run's own."""
    names = COLUMNS[path.name]
    sheet = Spreadsheet(path, data, names)
    rows = _in_order(sheet.numbers())
    if sheet.has_notes:
        copy = path.with_suffix(f".{hashlib.sha256(data).hexdigest()[:6]}.csv")
        with atomic_write(copy) as file:
            file.write(data)
        notice(f"{path} keeps only the run's own columns. The file as you saved it is {copy.name}.")
    line = ",".join("{:.0f}" if name in COUNTS else "{}" for name in names) + "\n"
    with atomic_write(path) as file:
        file.write(f"{','.join(names)}\n".encode())
        file.writelines(line.format(*row).encode() for row in rows if row[0] <= step)
