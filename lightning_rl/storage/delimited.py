"""The header and the rows of a CSV or TSV file, apart from what people put around them."""

import csv
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import InputError
from lightning_rl.storage.cells import is_missing
from lightning_rl.text import open_text

ROWS_AT_ONCE = 10_000
_TOP_ROWS, _UNIT_ROWS, _FOOTER_ROWS = 100, 4, 8
_FOOTER = re.compile(r"(grand )?total|sum(me)?|average|mean|mittelwert|min(imum)?|max(imum)?|count")
_NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*|.*\d:\d.*")


def row_refusal(path: Path, row: int, cause: str) -> InputError:
    """An error that names the file and the row, as a spreadsheet numbers it."""
    return InputError(f"{path}, row {row}: {cause}.")


class Delimited:
    """Its header is the first row that holds `names`. `data` stands in for the file's contents.

    Attributes:
        has_notes: Whether it holds more than has been read: a title, units or other columns.
    """

    def __init__(self, path: Path, names: Sequence[str], data: bytes | None) -> None:
        self.path, self._data, self.has_notes = path, data, False
        self._encoding: str | None = None
        self.delimiter, self._header_row = ",", 0
        self.titles = self._find_header({name.strip().casefold() for name in names})

    @property
    def rows(self) -> int:
        """How many lie below the header, with those that `frames` leaves out."""
        return len(self._widths)

    def frames(self, places: Mapping[str, int]) -> Iterator[Any]:
        """The columns at `places`, some rows at a time, with the rows' numbers as their index."""
        first = self._header_row + 1
        for whole in self._pieces():
            whole.index, first = range(first, first + len(whole)), first + len(whole)
            yield self._tidied(whole, places)

    def _pieces(self) -> Iterator[Any]:
        import pandas as pd

        size = self.path.stat().st_size if self._data is None else len(self._data)
        with self._text() as text:
            list(islice(self._records(text, self.delimiter), self._header_row))
            yield from pd.read_csv(
                text,
                sep=self.delimiter,
                names=range(max(len(self.titles), self._widths.max(initial=0))),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                chunksize=min(ROWS_AT_ONCE, 500 + size // 4000),  # text takes much memory
            )

    @functools.cached_property
    def _widths(self) -> np.ndarray:
        """How many cells each row below the header has, which pandas does not tell."""
        with self._text() as text:
            list(islice(self._records(text, self.delimiter), self._header_row))
            start, rows = (
                text.tell(),
                csv.reader(text, delimiter=self.delimiter, skipinitialspace=True),
            )
            widths = np.fromiter(map(len, rows), np.int16)
            if rows.line_num > len(widths):
                text.seek(start)
                for row, cells in enumerate(rows, self._header_row + 1):
                    if any(
                        "\n" in x and x.count(self.delimiter) >= len(self.titles) - 1 for x in cells
                    ):
                        raise row_refusal(
                            self.path, row, 'a lone " makes one cell of the rows after it'
                        )
        return widths

    def _tidied(self, whole: Any, places: Mapping[str, int]) -> Any:
        """Without empty rows, further headers, the units below the header, and a footer."""
        own = whole[list(places.values())].set_axis(list(places), axis=1)
        every, cells, at = (
            whole.to_numpy(),
            own.to_numpy(),
            whole.index.to_numpy() - self._header_row - 1,
        )
        filled, widths, titles = every != "", self._widths[at], len(self.titles)
        self.has_notes |= bool(filled.sum() > (cells != "").sum())
        again = [self.titles[place] for place in places.values()]
        skipped = ~filled.any(1) | ((cells == again).sum(1) >= max(1, len(again) - 1))
        for i in np.flatnonzero(~skipped & (at < _UNIT_ROWS)):
            texts = [x.strip() for x in cells[i] if x.strip() != "1" and not is_missing(x)]
            if not texts or any(map(_NUMERIC.fullmatch, texts)):
                break
            skipped[i] = self.has_notes = True
        usual = np.bincount(self._widths[:1000], minlength=3)[2:].argmax() + 2
        for i in np.flatnonzero(~skipped & (at >= len(self._widths) - _FOOTER_ROWS)):
            first = every[i, 0].strip().lower().rstrip(":")
            if _FOOTER.fullmatch(first) or (
                widths[i] == 1 < titles and not _NUMERIC.fullmatch(first)
            ):
                skipped[i] = self.has_notes = True
        # A cell too few or too many would shift those after it into other columns.
        is_odd = (
            (widths < min(usual, titles))
            | (widths > max(usual, titles))
            | filled[:, titles:].any(1)
        )
        for i in np.flatnonzero(is_odd & ~skipped)[:1]:
            advice = " Where numbers have commas, save the file with semicolons between cells"
            cause = f"it has {widths[i]} cells, and the header has {titles}"
            raise row_refusal(
                self.path, whole.index[i], cause + f".{advice}" * bool(widths[i] > titles)
            )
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
                        self.delimiter, self._header_row = delimiter, row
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
