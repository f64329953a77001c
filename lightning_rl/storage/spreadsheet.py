"""Named columns of a table, as a program, a spreadsheet or a historian has saved it."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_rl.errors import InputError, first_line, require
from lightning_rl.storage.cells import Calendar, is_compact, is_missing, number, numbers
from lightning_rl.storage.delimited import ROWS_AT_ONCE, Delimited, row_refusal
from lightning_rl.validation import suggestion

Kind = Literal["count", "number", "optional", "reading", "time", "label"]
"""A `count` and a `number` are finite. A `reading` is `optional`, and float32 if that holds it. A
`time` is a number, or a date in seconds. A `label` is the place of its text in `labels`."""

Columns = dict[str, np.ndarray]

ROW = "<row>"
"""The column of the rows' numbers, as a spreadsheet shows them."""

_WANTED = {"count": "a whole number", "time": "a number, or a date and time"}


class Spreadsheet:
    """A CSV, TSV or Parquet file whose header holds `names`, in any order and letter case.

    Attributes:
        titles: All that the header holds.
        rows: The most that `read` can give.
        text: The file, unless it is Parquet.
        labels: The texts that `read` has met in its `label` columns, in order.
    """

    def __init__(self, path: Path, names: Sequence[str], data: bytes | None = None) -> None:
        """`data` stands in for the file's contents."""
        self.path, self.labels = path, dict[str, int]()
        self.text: Delimited | None = None
        with self._reading():
            if path.suffix.lower() in (".parquet", ".pq"):
                parquet = require("pyarrow.parquet", "Reading Parquet", "offline")
                self._parquet = parquet.ParquetFile(path)
                self.titles: list[str] = self._parquet.schema_arrow.names
            else:
                self.text = Delimited(path, names, data)
                self.titles = self.text.titles
            for name in names:
                self._place(name)
            self.rows: int = self.text.rows if self.text else self._parquet.metadata.num_rows

    def has(self, name: str) -> bool:
        """Whether the header holds this name."""
        return bool(self._places(name))

    def read(self, kinds: Mapping[str, Kind], joined: Mapping[str, str] | None = None) -> Columns:
        """The rows that hold anything. The decimal mark is the one that makes all cells numbers.

        `joined` gives a column another one, whose text follows its own, as a time does a date.
        """
        readings, failures = [], []
        for decimal in ".,":
            try:
                readings.append(self._read(kinds, joined or {}, decimal))
            except _Unreadable as failure:
                failures.append(failure.args)
            if readings and not self._is_unsure:
                return readings[0]
        if not readings:  # the mark that got further is the likelier
            raise row_refusal(self.path, *max(failures, key=lambda failure: failure[:2])[1:])
        for name in kinds if len(readings) > 1 else ():
            one, other = (reading[name] for reading in readings)
            for i in np.flatnonzero(abs(one - other) > 0)[:1]:
                raise row_refusal(
                    self.path,
                    readings[0][ROW][i],
                    f"{name} could be {one[i]:g} or {other[i]:g}. Save the file with commas "
                    "between cells, decimal points and no thousands separators",
                )
        return readings[0]

    def _read(self, kinds: Mapping[str, Kind], joined: Mapping[str, str], decimal: str) -> Columns:
        types = {ROW: np.int32} | {n: np.float32 for n, kind in kinds.items() if kind == "reading"}
        columns = {name: np.empty(self.rows, types.get(name, float)) for name in (ROW, *kinds)}
        rows, calendar = 0, Calendar()
        self._is_unsure, dated = bool(self.text and self.text.delimiter != ","), set[bool]()

        def time(cell: str) -> float | None:
            value = None if ":" in cell or is_compact(cell) else number(cell, decimal)
            if value is None or value == value:
                dated.add(value is None)
            return None if len(dated) > 1 else calendar.moment(cell) if value is None else value

        def read(kind: Kind, cells: list[str]) -> list[float | None]:
            if kind in ("time", "label"):
                return list(map(time if kind == "time" else self._label, cells))
            self._is_unsure |= "," in "".join(cells)
            return numbers(cells, decimal)

        for frame in self._frames([*kinds, *joined.values()]):
            for name, other in joined.items():
                date, clock = (
                    frame[one].fillna("").astype(str).str.strip() for one in (name, other)
                )
                frame[name] = (date + " " + clock).where((date != "") & (clock != ""), "")
            part = slice(rows, rows := rows + len(frame))
            columns[ROW][part] = frame.index
            for name, kind in kinds.items():
                try:
                    values = self._values(frame[name], kind, read)
                except _Unreadable as failure:
                    raise _Unreadable((rows, [*kinds].index(name)), *failure.args) from None
                if values.itemsize > columns[name].itemsize:
                    columns[name] = np.resize(columns[name][: part.start], self.rows).astype(float)
                columns[name][part] = values
        columns = {name: x[:rows] for name, x in columns.items()}
        for name in (name for name, kind in kinds.items() if kind == "time" and True in dated):
            calendar.seconds(columns[name])
        return columns

    def _values(self, cells: Any, kind: Kind, read: Callable[..., list[Any]]) -> np.ndarray:
        if kind != "label" and cells.dtype.kind in "Mm":
            times = cells.to_numpy(f"{cells.dtype.kind}8[us]")
            values = (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
        elif kind != "label" and cells.dtype.kind in "biuf":
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            if self.text is None:
                cells = cells.astype(object).map(str, na_action="ignore").fillna("")
            values = np.array(found := read(kind, np.asarray(cells).tolist()), float)
            for i in (i for i in np.flatnonzero(np.isnan(values)) if found[i] is None):
                raise self._unreadable(cells, kind, i)
        if kind in ("count", "number"):
            wrong = ~np.isfinite(values) | ((values != values.round()) & (kind == "count"))
            for i in np.flatnonzero(wrong):
                raise self._unreadable(cells, kind, i)
        return _narrowed(values) if kind == "reading" else values

    def _label(self, cell: str) -> float:
        text = cell.strip().removesuffix(".0")  # as whole numbers get beside a missing one
        if text in self.labels:
            return self.labels[text]
        return np.nan if is_missing(cell) else self.labels.setdefault(text, len(self.labels))

    def _unreadable(self, cells: Any, kind: Kind, place: np.intp) -> "_Unreadable":
        row, wanted = cells.index[place], _WANTED.get(kind, "a number")
        cause = f"{cells.name} should be {wanted}, spelled alike in all rows, but is"
        return _Unreadable(row, f"{cause} {str(cells[row])[:40]!r}")

    def _frames(self, names: Sequence[str]) -> Iterator[Any]:
        """The named columns, some rows at a time, with the rows' numbers as their index."""
        places = {name: self._place(name) for name in names}
        with self._reading():
            yield from self.text.frames(places) if self.text else self._stored(places)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, csv.Error) as error:
            raise InputError(f"{self.path}: cannot be read: {first_line(error)}") from error

    def _stored(self, places: Mapping[str, int]) -> Iterator[Any]:
        titles, first = [self.titles[place] for place in places.values()], 1
        for batch in self._parquet.iter_batches(ROWS_AT_ONCE, columns=[*dict.fromkeys(titles)]):
            frame = batch.to_pandas(ignore_metadata=True)[titles].set_axis(list(places), axis=1)
            frame.index, first = range(first, first + len(frame)), first + len(frame)
            yield frame

    def _places(self, name: str) -> list[int]:
        exact = [i for i, title in enumerate(self.titles) if title.strip() == name.strip()]
        folded = (title.strip().casefold() for title in self.titles)
        return exact or [i for i, title in enumerate(folded) if title == name.strip().casefold()]

    def _place(self, name: str) -> int:
        if len(places := self._places(name)) == 1:
            return places[0]
        if places:
            raise InputError(f"{self.path}: its header names {name} {len(places)} times.")
        if re.search(r"[\0-\x08\x0e-\x1f]", "".join(self.titles)):
            raise InputError(f"{self.path}: is no text. Unpack it, or save it as CSV.")
        known = [title.strip() for title in self.titles if title.strip()]
        longer = [title for title in known if title.casefold().startswith(name.casefold())]
        advice = f" Did you mean {longer[0]}?" if longer else suggestion(name, known)
        raise InputError(
            f"{self.path}: has no column named {name}.{advice} Its header seems to be "
            f"{', '.join(known)[:160]!r}."
        )


class _Unreadable(Exception):
    """Holds a row's number, and what is wrong with it under one decimal mark."""


def _narrowed(values: np.ndarray) -> np.ndarray:
    """In float32, unless that loses most changes, which a dataset's check must see."""
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        change = np.diff(values)
        lost = abs(np.diff(narrow) - change) > abs(change) / 2
    return values if 2 * lost.sum() > (abs(change) > 0).sum() else narrow
