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
from lightning_rl.storage.spreadsheet import Kind, Spreadsheet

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
_COUNTS = ("step", "length")
_NUMERALS = b"0123456789.e+-,naif\n"
_WHOLE_CELL = re.compile(rb"nan|-?inf|.*\d")
_FURTHER = re.compile(r"is_success|eval/[^\r]+")
"""The columns that follow the fixed ones, where a task reports more than rewards."""


def column_name(title: str) -> str:
    """A title on one line. What a reader would break at or strip is written as an escape."""
    return re.sub(r"[^\S ]|[\0-\x1f]| $", lambda found: f"\\x{ord(found[0]):02x}", title)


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
    return _read(path, _whole_lines(path, _read_bytes(path)))[0]


def trim_table(path: Path, step: int) -> None:
    """Drop the rows past `step` and a half-written line, and leave a file that a run can add to."""
    if not path.exists():
        return
    data = _read_bytes(path)
    columns, has_notes, is_as_written = _read(path, whole := _whole_lines(path, data))
    kept = columns["step"] <= step
    if is_as_written:
        if (size := sum(map(len, islice(io.BytesIO(whole), 1 + kept.sum())))) < len(data):
            with writing(path):
                os.truncate(path, size)
        return
    if has_notes:
        copy = path.with_suffix(f".{hashlib.sha256(data).hexdigest()[:6]}.csv")
        with atomic_write(copy) as file:
            file.write(data)
        notice(f"{path} keeps only the run's own columns. The file as you saved it is {copy.name}.")
    _write(path, list(columns), {name: x[kept] for name, x in columns.items()})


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


def _whole_lines(path: Path, data: bytes) -> bytes:
    """Without the line that a run was writing when it was killed, or the power failed."""
    if f"{','.join(COLUMNS[path.name])}\n".encode().startswith(data):
        return b""
    last = data[(end := data.rfind(b"\n") + 1) :]
    if not (end and last and data.startswith(b"step,")) or last.translate(None, _NUMERALS + b"\0"):
        return data
    cells, width = (
        last.split(b","),
        len(next(csv.reader([data[: data.index(b"\n")].decode("latin-1")]))),
    )
    return data if len(cells) >= width and _WHOLE_CELL.fullmatch(cells[-1]) else data[:end]


def _read(path: Path, data: bytes) -> tuple[dict[str, np.ndarray], bool, bool]:
    """The columns, whether the file has notes besides, and whether it is as a run left it."""
    fixed = COLUMNS[path.name]
    if not data:
        return {name: np.empty(0) for name in fixed}, False, True
    sheet = Spreadsheet(path, fixed, data)
    titles = {
        x: column_name(x.strip()) if x.startswith("eval/") else x.strip().lower()
        for x in sheet.titles
    }
    further = {name: title for title, name in titles.items() if _FURTHER.fullmatch(name)}
    kinds: dict[str, Kind] = {name: "count" if name in _COUNTS else "number" for name in fixed}
    found = sheet.read(kinds | dict.fromkeys(further.values(), "optional"))
    order = np.argsort(found["step"], kind="stable")
    columns = {name: found.pop(further.get(name, name))[order] for name in (*fixed, *further)}
    del found
    header, lines = f"{','.join(columns)}\n".encode(), 1 + len(order)
    is_plain = data.translate(None, _NUMERALS) == header.translate(None, _NUMERALS)
    is_tidy = (data.count(b"\n"), data.count(b",")) == (lines, lines * (len(columns) - 1))
    is_as_written = is_plain and is_tidy and data.startswith(header) and data.endswith(b"\n")
    return (
        columns,
        bool(sheet.text and sheet.text.has_notes),
        is_as_written and bool((order[1:] > order[:-1]).all()),
    )


def _write(path: Path, names: Sequence[str], columns: dict[str, np.ndarray]) -> None:
    absent = np.full(len(columns["step"]), np.nan)
    cells = (columns.get(n, absent).astype(int if n in _COUNTS else float).tolist() for n in names)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([names, *zip(*cells, strict=True)])
    write_text(path, text.getvalue())
