"""A run's CSV files and TensorBoard events: append, read, and cut back to a checkpoint."""

import csv
import hashlib
import io
import os
import re
import struct
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import InputError, notice
from lightning_rl.storage.atomic import atomic_write, write_text, writing
from lightning_rl.storage.spreadsheet import COUNTS, Spreadsheet, column_name

EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
COLUMNS = {
    EPISODES: ("step", "reward", "length", "seconds"),
    EVALUATIONS: (
        *("step", "mean_reward", "std_reward", "min_reward", "max_reward"),
        *("mean_length", "seconds"),
    ),
}
HELD_OUT_LOSS = "val/loss"
EPISODE_TAGS = {
    "rollout/ep_rew_mean": "reward",
    "rollout/ep_len_mean": "length",
    "rollout/success_rate": "is_success",
}
EVENTS = "events.out.tfevents.*"
_NUMERALS = b"0123456789.e+-,naif\n\0"
_FURTHER = re.compile(r"is_success|eval/[^\r]+")
"""The columns that follow the fixed ones, where a task reports more than rewards."""


def place_of(tag: str) -> tuple[str, str]:
    """The file and the column that hold an `eval/` tag, or the episodes behind a `rollout/` tag."""
    if tag in EPISODE_TAGS:
        return EPISODES, EPISODE_TAGS[tag]
    short = tag.removeprefix("eval/")
    return EVALUATIONS, short if short in COLUMNS[EVALUATIONS][1:-1] else column_name(tag)


def append_rows(
    path: Path, rows: Sequence[Sequence[Any]], sync: bool = False, names: Sequence[str] = ()
) -> None:
    """Add rows, and the header if the file is new. `sync` waits until they are on disk.

    `names` are the rows' columns, by default the fixed ones. A further column joins the file with
    its first value. Where a row has none, which is None here, the file says `nan`.
    """
    fixed, given = COLUMNS[path.name], names or COLUMNS[path.name]
    columns = dict(zip(given, zip(*rows, strict=True), strict=True)) if rows else {}
    with writing(path):
        header = _header(path)
        filled = [name for name, values in columns.items() if values.count(None) < len(rows)]
        wanted = list(dict.fromkeys([*(header or fixed), *filled]))
        if header and wanted != header:
            _write(path, wanted, read_columns(path))
        with path.open("a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not header:
                writer.writerow(wanted)
            cells = (columns.get(name, [None] * len(rows)) for name in wanted)
            writer.writerows(
                zip(*(["nan" if x is None else x for x in c] for c in cells), strict=True)
            )
            if sync:
                file.flush()
                os.fsync(file.fileno())


def read_columns(path: Path) -> dict[str, np.ndarray]:
    """A run's CSV file, in the order of its steps. A line that is half written is left out."""
    data = _read_bytes(path)
    return _columns_as_written(path, data) or _in_order(_sheet(path, data))


def trim_table(path: Path, step: int) -> None:
    """Drop the rows past `step` and a half-written line, and leave a file that a run can add to."""
    if not path.exists():
        return
    data = _read_bytes(path)
    columns = _columns_as_written(path, data)
    if columns is None:
        return _rewrite(path, data, step)
    kept_lines = 1 + int(np.count_nonzero(columns["step"] <= step))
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


def _header(path: Path) -> list[str]:
    """Of a file that a run has trimmed or written."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return next(csv.reader(file), [])


def _columns_as_written(path: Path, data: bytes) -> dict[str, np.ndarray] | None:
    """The columns if the file is as a run left it, which may mean millions of rows."""
    fixed = COLUMNS[path.name]
    if f"{','.join(fixed)}\n".encode().startswith(data):
        return {name: np.empty(0) for name in fixed}
    header, _, body = data.partition(b"\n")
    names = header.decode(errors="replace").split(",")
    count, unfinished = body.count(b"\n"), body[body.rfind(b"\n") + 1 :]
    if (
        count < 1
        or tuple(names[: len(fixed)]) != fixed
        or not all(_FURTHER.fullmatch(n) and column_name(n) == n for n in names[len(fixed) :])
        or body.translate(None, _NUMERALS)
        or unfinished.count(b",") >= len(names) - 1
        or b"\n\n" in data
    ):
        return None
    try:
        rows = np.loadtxt(io.BytesIO(body), delimiter=",", max_rows=count, ndmin=2)
    except ValueError:
        return None
    is_whole = rows.shape[1] == len(names) and np.isfinite(rows[:, : len(fixed)]).all()
    if not is_whole or (rows[1:, 0] < rows[:-1, 0]).any():
        return None
    return dict(zip(names, rows.T, strict=True))


def _sheet(path: Path, data: bytes) -> Spreadsheet:
    return Spreadsheet(path, data, COLUMNS[path.name], _FURTHER)


def _in_order(sheet: Spreadsheet) -> dict[str, np.ndarray]:
    rows = sheet.numbers()
    return dict(zip(sheet.names, rows[np.argsort(rows[:, 0], kind="stable")].T, strict=True))


def _rewrite(path: Path, data: bytes, step: int) -> None:
    """Put a file that was saved in another form back into a run's own."""
    sheet = _sheet(path, data)
    columns = _in_order(sheet)
    if sheet.has_notes:
        copy = path.with_suffix(f".{hashlib.sha256(data).hexdigest()[:6]}.csv")
        with atomic_write(copy) as file:
            file.write(data)
        notice(f"{path} keeps only the run's own columns. The file as you saved it is {copy.name}.")
    _write(path, sheet.names, {name: x[columns["step"] <= step] for name, x in columns.items()})


def _write(path: Path, names: Sequence[str], columns: dict[str, np.ndarray]) -> None:
    absent = np.full(len(columns["step"]), np.nan)
    cells = (columns.get(n, absent).astype(int if n in COUNTS else float).tolist() for n in names)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([names, *zip(*cells, strict=True)])
    write_text(path, text.getvalue())
