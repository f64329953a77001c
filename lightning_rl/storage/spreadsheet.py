"""Named columns of a table, as a program, a spreadsheet or a historian has saved it."""

import csv
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_rl.errors import InputError, first_line, require
from lightning_rl.storage.cells import Calendar, is_missing, number
from lightning_rl.text import open_text
from lightning_rl.validation import suggestion

Kind = Literal["count", "number", "optional", "reading", "time", "label"]
"""A `count` and a `number` are finite. A `reading` is `optional`, and float32 if that holds it. A
`time` is a number, or a date in seconds. A `label` is the place of its text in `labels`."""

Columns = dict[str, np.ndarray]

ROW = "<row>"
"""The column of the rows' numbers, as a spreadsheet shows them."""

_TOP_ROWS, _UNIT_ROWS, _ROWS_AT_ONCE = 100, 4, 50_000
_WANTED = {"count": "a whole number", "time": "a number, or a date and time"}


class Spreadsheet:
    """A CSV, TSV or Parquet file whose header holds `names`, in any order and letter case.

    Attributes:
        titles: All that the header holds.
        has_notes: Whether the file holds more than was read: a title, units or other columns.
        labels: The texts that `read` has met in its `label` columns, in order.
    """

    def __init__(self, path: Path, names: Sequence[str], data: bytes | None = None) -> None:
        """`data` stands in for the file's contents."""
        self.path, self._data, self.has_notes = path, data, False
        self._encoding: str | None = None
        self.labels: dict[Any, int] = {}
        self._delimiter, self._header_row, self._parquet = ",", 0, None
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                parquet = require("pyarrow.parquet", "Reading Parquet", "offline")
                self._parquet = parquet.ParquetFile(path)
                self.titles: list[str] = self._parquet.schema_arrow.names
            else:
                self.titles = self._find_header({name.strip().casefold() for name in names})
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read: {first_line(error)}") from error
        for name in names:
            self._place(name)

    def has(self, name: str) -> bool:
        """Whether the header holds this name."""
        return bool(self._places(name))

    def read(self, kinds: Mapping[str, Kind], joined: Mapping[str, str] | None = None) -> Columns:
        """The rows that hold anything. The decimal mark is the one that makes all cells numbers.

        `joined` gives a column another one, whose text follows its own, as a time does a date.
        """
        readings, failures = [], []
        for decimal in ".," if self._parquet is None else ".":
            try:
                readings.append(self._read(kinds, joined or {}, decimal))
            except _Unreadable as failure:
                failures.append(failure.args)
        if not readings:
            raise self.refusal(*max(failures))
        for name in kinds if len(readings) > 1 and self._is_unsure else ():
            one, other = (reading[name] for reading in readings)
            for i in np.flatnonzero(abs(one - other) > 0)[:1]:
                raise self.refusal(
                    readings[0][ROW][i],
                    f"{name} could be {one[i]:g} or {other[i]:g}. Save the file with commas "
                    "between cells, decimal points and no thousands separators",
                )
        return readings[0]

    def refusal(self, row: int, cause: str) -> InputError:
        """An error that names the file and the row."""
        return InputError(f"{self.path}, row {row}: {cause}.")

    def _read(self, kinds: Mapping[str, Kind], joined: Mapping[str, str], decimal: str) -> Columns:
        found, calendar = defaultdict[str, list[np.ndarray]](list), Calendar()
        self._is_unsure, dated = self._delimiter != ",", set[bool]()

        def time(cell: str) -> float | None:
            value = None if ":" in cell else number(cell, decimal)
            if value is None or value == value:
                dated.add(value is None)
            return None if len(dated) > 1 else calendar.moment(cell) if value is None else value

        readers: dict[str, Callable[[Any], float | None]] = {"time": time, "label": self._label}
        for frame in self._frames([*kinds, *joined.values()]):
            for name, other in joined.items():
                frame[name] = frame[name].astype(str) + " " + frame[other].astype(str)
            found[ROW].append(frame.index.to_numpy(np.int32))
            for name, kind in kinds.items():
                read = readers.get(kind) or (lambda cell: number(cell, decimal))
                found[name].append(self._values(frame[name], kind, read))
        for name in (name for name, kind in kinds.items() if kind == "time" and True in dated):
            calendar.seconds(found[name])
        return {name: np.concatenate(found.pop(name, [np.empty(0)])) for name in (ROW, *kinds)}

    def _values(self, cells: Any, kind: Kind, read: Callable[[Any], float | None]) -> np.ndarray:
        if kind != "label" and cells.dtype.kind in "Mm":
            times = cells.to_numpy(f"{cells.dtype.kind}8[us]")
            values = (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
        elif kind != "label" and cells.dtype.kind in "biuf":
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            places, unique = cells.factorize()
            texts = unique.tolist() if self._parquet is None else list(map(str, unique))
            found = list(map(read, texts))
            if None in found:
                raise self._unreadable(cells, kind, places == found.index(None))
            self._is_unsure |= kind not in ("label", "time") and "," in "".join(texts)
            values = np.array([*found, np.nan])[places]
        if kind in ("count", "number"):
            wrong = ~np.isfinite(values) | ((values != values.round()) & (kind == "count"))
            if wrong.any():
                raise self._unreadable(cells, kind, wrong)
        return _narrowed(values) if kind == "reading" else values

    def _label(self, cell: str) -> float:
        return (
            np.nan if is_missing(cell) else self.labels.setdefault(cell.strip(), len(self.labels))
        )

    def _unreadable(self, cells: Any, kind: Kind, wrong: np.ndarray) -> "_Unreadable":
        row, wanted = cells.index[wrong.argmax()], _WANTED.get(kind, "a number")
        cause = f"{cells.name} should be {wanted}, as in the other rows, but is"
        return _Unreadable(row, f"{cause} {str(cells[row])[:40]!r}")

    def _frames(self, names: Sequence[str]) -> Iterator[Any]:
        """The named columns, some rows at a time, with the rows' numbers as their index."""
        places, first = {name: self._place(name) for name in names}, self._header_row + 1
        try:
            for frame in self._text_frames() if self._parquet is None else self._stored(places):
                frame.index, first = range(first, first + len(frame)), first + len(frame)
                own = frame[list(places.values())].set_axis(list(places), axis=1)
                yield own if self._parquet is not None else self._tidied(own, frame)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path}: cannot be read: {first_line(error)}") from error

    def _stored(self, places: Mapping[str, int]) -> Iterator[Any]:
        wanted = sorted({*places.values()})
        assert self._parquet is not None
        for batch in self._parquet.iter_batches(
            _ROWS_AT_ONCE, columns=[self.titles[i] for i in wanted]
        ):
            yield batch.to_pandas(ignore_metadata=True).set_axis(wanted, axis=1)

    def _text_frames(self) -> Iterator[Any]:
        import pandas as pd

        size = self.path.stat().st_size if self._data is None else len(self._data)
        options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        with self._text() as text, warnings.catch_warnings(action="ignore"):
            list(islice(self._records(text, self._delimiter), self._header_row))
            yield from pd.read_csv(
                text,
                sep=self._delimiter,
                names=range(len(self.titles) + 1),  # one more, which shows a row that is too long
                index_col=False,
                dtype=object,
                chunksize=min(_ROWS_AT_ONCE, 500 + size // 4000),  # text takes much memory
                **options,
            )

    def _tidied(self, own: Any, whole: Any) -> Any:
        """Without empty rows, further headers, and the units below the header."""
        filled, width = whole.to_numpy() != "", len(self.titles)
        for row in whole.index[filled[:, width]][:1]:
            raise self.refusal(
                row,
                f"it has more than the header's {width} cells. Where numbers have commas, save the "
                "file with semicolons between cells",
            )
        cells = own.to_numpy()
        self.has_notes |= bool(filled.sum() > (cells != "").sum())
        skipped = ~filled.any(1) | (cells == [self.titles[self._place(n)] for n in own]).all(1)
        is_top = len(own) and own.index[0] == self._header_row + 1
        for i in np.flatnonzero(~skipped)[:_UNIT_ROWS] if is_top else ():
            if any(re.fullmatch(r"\s*[-+\u2212]?[.,]?\d[\d.,]*\s*", cell) for cell in cells[i]):
                break
            if all(map(is_missing, cells[i])) or any(re.search(r"\d:\d", x) for x in cells[i]):
                break
            skipped[i] = self.has_notes = True
        return own[~skipped]

    def _find_header(self, names: set[str]) -> list[str]:
        """The first row that holds the most names, under any delimiter."""
        best: tuple[Any, ...] = (-1,)
        header: list[str] = []
        with self._text() as text:
            for delimiter in ",;\t| ":
                text.seek(0)
                is_below_notes = False
                for row, cells in enumerate(islice(self._records(text, delimiter), _TOP_ROWS), 1):
                    found = names & {cell.strip().casefold() for cell in cells}
                    if (rank := (len(found), len(cells) * (not found and delimiter != " "))) > best:
                        best, header, self.has_notes = rank, cells, is_below_notes
                        self._delimiter, self._header_row = delimiter, row
                    if found == names:
                        return header
                    is_below_notes |= bool(re.search(r"\w", "".join(cells)))
        return header

    def _records(self, text: io.TextIOWrapper, delimiter: str) -> Iterator[list[str]]:
        try:
            yield from csv.reader(
                iter(text.readline, ""), delimiter=delimiter, skipinitialspace=True
            )
        except csv.Error:  # as under the wrong delimiter
            return

    def _text(self) -> io.TextIOWrapper:
        text = open_text(self.path.open("rb") if self._data is None else self._data, self._encoding)
        self._encoding = text.encoding
        return text

    def _places(self, name: str) -> list[int]:
        exact = [i for i, title in enumerate(self.titles) if title.strip() == name.strip()]
        folded = (title.strip().casefold() for title in self.titles)
        return exact or [i for i, title in enumerate(folded) if title == name.strip().casefold()]

    def _place(self, name: str) -> int:
        if len(places := self._places(name)) == 1:
            return places[0]
        if places:
            raise InputError(f"{self.path}: its header names {name} {len(places)} times.")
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
