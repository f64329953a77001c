"""The numbers in a CSV file that a spreadsheet or an editor has saved."""

import csv
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lightning_rl.errors import InputError
from lightning_rl.text import open_text

COUNTS = ("step", "length")
"""The columns that hold whole numbers."""

_NOT_FINITE = ("", "nan", "inf", "-inf")
_GROUP_MARKS = " '\u2019\u00a0\u202f"


def column_name(title: str) -> str:
    """A title on one line. What a reader would break at or strip is written as an escape."""
    return re.sub(r"[^\S ]|[\0-\x1f]| $", lambda found: f"\\x{ord(found[0]):02x}", title)


class Spreadsheet:
    """Finds the columns `names` in a file, in any order and under any title.

    Those that match `further` are read too, and may lack values.

    Attributes:
        names: All the columns that are read.
        has_notes: Whether the file also holds a title or other columns.
    """

    def __init__(
        self, path: Path, data: bytes, names: Sequence[str], further: re.Pattern[str]
    ) -> None:
        self._path, self._needed, self._text = path, len(names), open_text(data)
        self._header_line, self.has_notes, line = 0, False, ""
        for line in self._text:
            self._header_line += 1
            if set(names) <= set(re.findall(r"\w+", line.lower())):
                break
            self.has_notes |= bool(re.search(r"\w", line))
        try:
            usual = line.partition("eval/")[0].removesuffix('"')  # a tag may hold any character
            self._delimiter = csv.Sniffer().sniff(usual or line, ",;\t| ").delimiter
        except csv.Error:
            self._delimiter = ","
        self._header_line, titles = next(self._lines(self._header_line), (0, []))
        self._header = [column_name(x) if x.startswith("eval/") else x.lower() for x in titles]
        self.names = list(dict.fromkeys([*names, *filter(further.fullmatch, self._header)]))
        if any(self._header.count(name) != 1 for name in names):
            raise InputError(
                f"{path} is damaged: it needs a header that names each of {', '.join(names)} once."
            )

    def numbers(self) -> np.ndarray:
        """`[row, column]`. The decimal mark is the one under which every cell is a number."""
        readings, failures = [], []
        for decimal, thousands in (".,", ",."):
            try:
                readings.append(self._read(decimal, thousands))
            except _NotANumber as failure:
                failures.append(failure.args)
        if not readings:
            raise self._damaged(*max(failures))
        for row, column in np.argwhere(abs(readings[0] - readings[-1]) > 0):
            number, cells = next(one for index, one in enumerate(self._rows()) if index == row)
            if self._delimiter != "," or "," in cells[column]:
                raise InputError(
                    f"{self._path}, line {number}: {cells[column]!r} could be "
                    f"{readings[0][row, column]:g} or {readings[1][row, column]:g}. Save the file "
                    "with commas between cells, decimal points and no thousands separators."
                )
        return readings[0]

    def texts(self, name: str) -> list[str]:
        """The cells of one more column, for the rows that `numbers` gives."""
        if name not in self._header:
            raise InputError(f"{self._path} needs a column named {name}.")
        place, lines = self._header.index(name), dict(self._lines(self._header_line + 1))
        return ["".join(lines[number][place : place + 1]) for number, _ in self._rows()]

    def _read(self, decimal: str, thousands: str) -> np.ndarray:
        whole = rf"(\d+|[1-9]\d?\d?([{thousands}{_GROUP_MARKS}]\d\d\d)+)"
        pattern = re.compile(
            rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
        )
        plain = str.maketrans(f"{decimal}\u2212", ".-", thousands + _GROUP_MARKS)
        values = array("d")
        for number, cells in self._rows():
            for index, (name, cell) in enumerate(zip(self.names, cells, strict=True)):
                value = float(cell.translate(plain)) if pattern.fullmatch(cell) else math.nan
                if is_absent := index >= self._needed and cell.lower() in _NOT_FINITE:
                    value = float(cell or "nan")
                if not (
                    value.is_integer() if name in COUNTS else math.isfinite(value) or is_absent
                ):
                    kind = "a whole number" if name in COUNTS else "a number"
                    raise _NotANumber(number, f"{name} should be {kind}, but is {cell[:40]!r}")
                values.append(value)
        return np.frombuffer(values).reshape(-1, len(self.names))

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and its cells in the order of `names`."""
        places = [self._header.index(name) for name in self.names]
        for number, row in self._lines(self._header_line + 1):
            if any(row[len(self._header) :]):
                raise self._damaged(number, f"it has more than {len(self._header)} cells")
            cells = [row[place] if place < len(row) else "" for place in places]
            self.has_notes |= sum(map(bool, row)) > sum(map(bool, cells))
            is_short = len(row) < len(self._header) and len(self.names) > self._needed
            is_cut_short = self._is_unfinished and (is_short or not cells[self._needed - 1])
            is_cut_short |= self._is_unfinished and cells[-1] in (
                "n",
                "na",
                "-",
                "i",
                "in",
                "-i",
                "-in",
            )
            if any(cells) and not is_cut_short:
                yield number, cells

    def _lines(self, first: int) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each line from `first` on."""

        def lines() -> Iterator[str]:
            self._text.seek(0)
            for number, line in enumerate(self._text, 1):
                self._is_unfinished = not line.endswith("\n")
                if number >= first:
                    yield line.rstrip("\0")  # a power cut can leave zeros at the end of a file

        reader = csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True)
        try:
            for row in reader:
                yield first + reader.line_num - 1, [cell.strip() for cell in row]
        except csv.Error as error:
            raise self._damaged(first + reader.line_num - 1, str(error)) from error

    def _damaged(self, number: int, problem: str) -> InputError:
        return InputError(
            f"{self._path} is damaged at line {number}: {problem}. Mend or delete that line."
        )


class _NotANumber(Exception):
    """Holds a line's number, and what is wrong with it under one decimal mark."""
