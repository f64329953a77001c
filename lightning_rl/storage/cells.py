"""What the text of a table's cell stands for."""

import datetime
import functools
import math
import re
from typing import Any

import numpy as np

_GROUP_MARKS = " '\u2019\u00a0\u202f"
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "on", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "f", "no", "off", "falsch", "faux", "falso"), 0.0),
}
_MISSING = re.compile(
    r"|-+|\?+|nan|nat|#?n/?a|#nv|null|none|bad( input| data| quality)?|no data|i/o timeout"
    r"|comm fail|shutdown|not connect(ed)?|calc failed|scan off|intf shut"
    r"|\\n|#(div/0|value|ref|num)!"
)
"""With the words that historians write in place of a reading."""

_HOUR = re.compile(r"(?:(.*?)(?:,? +|T))??(\d+)", re.IGNORECASE)
_PAST_HOUR = re.compile(
    r"([0-5]\d)(?:[:.]([0-5]\d(?:[.,]\d+)?))? *(?:([ap])\.? ?m\.?)?"
    r" *([A-Z]{1,4})?(?:([-+]\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
_DOTTED = re.compile(rf"(.+?[ T]\d+)\.({_PAST_HOUR.pattern})", re.IGNORECASE)
_COMPACT = re.compile(r"((?:19|20)\d\d)([01]\d)([0-3]\d)[T_ ]?([0-2]\d)([0-5]\d)([0-5]\d)?Z?")
_SUMMER = re.compile(r"[A-Z]+DT|[CEW]EST|BST|MESZ")
_ORDERS: tuple[dict[str, Any], ...] = ({}, {"dayfirst": True}, {"yearfirst": True})
_DEFAULTS = (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2))
_DAY, _STRETCH = 86_400, 100


def is_missing(cell: str) -> bool:
    """Whether a cell says that there is no value."""
    return bool(_MISSING.fullmatch(cell.strip().lower()))


def is_compact(cell: str) -> bool:
    """Whether it is a date and a time without marks, as in 20260301235000."""
    return bool(_COMPACT.fullmatch(cell))


def numbers(cells: list[str], decimal: str) -> list[float | None]:
    """The `number` of each. Most cells are plain, and a stretch of those is read in one go."""
    found: list[float | None] = []
    for first in range(0, len(cells), _STRETCH):
        some = plain = cells[first : first + _STRETCH]
        if decimal == ",":
            plain = [x.replace(".", "?").replace(",", ".") for x in some]
        try:
            found += list(map(float, plain))
        except ValueError:
            found += (number(cell, decimal) for cell in some)
    return found


def number(cell: str, decimal: str) -> float | None:
    """Its value under this decimal mark, NaN if it is missing, or None if it is no number."""
    thousands = "." if decimal == "," else ","
    if thousands not in cell:
        try:
            return float(cell.replace(decimal, "."))
        except ValueError:
            pass
    if _spelling(decimal, thousands).fullmatch(cell := cell.strip().replace("\u2212", "-")):
        return float(cell.translate(str.maketrans(decimal, ".", thousands + _GROUP_MARKS)))
    return math.nan if is_missing(cell) else _WORDS.get(cell.lower())


@functools.cache
def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d?\d?([{thousands}{_GROUP_MARKS}]\d\d\d)+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?")


class Calendar:
    """Reads a column of dates and times. Which part is the day shows only in the whole column."""

    def __init__(self) -> None:
        self._places: dict[str, int | None] = {"": 0}
        self._days = [[0] * len(_ORDERS)]
        # A long log has few different hours, and few different texts after them.
        self._hour = functools.lru_cache(2**13)(self._up_to_hour)
        self._rest = functools.lru_cache(2**13)(_past_hour)

    def moment(self, cell: str) -> float | None:
        """A number that `seconds` turns into a time, NaN if it is missing, or None."""
        head, _, tail = cell.partition(":")
        if (rest := self._rest(tail)) and (hour := self._hour(head, rest[1])) is not None:
            return float(hour + rest[0])
        if is_compact(cell := cell.strip()):
            return self.moment(_COMPACT.sub(r"\1-\2-\3 \4:\5:\6", cell).rstrip(":"))
        if found := _DOTTED.fullmatch(cell):
            return self.moment(f"{found[1]}:{found[2]}")
        return math.nan if is_missing(cell) else self._from(cell, 0.0)

    def seconds(self, moments: np.ndarray) -> None:
        """Turn moments into seconds, in place. The order of day and month is the shortest log's."""
        days = np.array(self._days)
        if len(days) == 1:  # a clock alone goes round at midnight
            known = ~np.isnan(moments)
            moments[known] = np.unwrap(moments[known], period=_DAY)
            return
        days = days[:, np.ptp(days[1:], axis=0).argmin()]
        for x in np.array_split(moments, 1 + len(moments) // 100_000):
            place = np.nan_to_num(np.floor(x / -(4 * _DAY) + 0.625)).astype(int).clip(0)
            x += (days[place] + 4 * place) * _DAY

    def _up_to_hour(self, text: str, half: str | None) -> float | None:
        if not (found := _HOUR.fullmatch(text.strip())):
            return None
        hours = int(found[2]) % 12 + 12 * (half in "pP") if half else int(found[2])
        return None if found[1] and hours > 24 else self._from(found[1] or "", 3600.0 * hours)

    def _from(self, date: str, seconds: float) -> float | None:
        """Until the order is known, each date has a stretch of four days below zero."""
        if date not in self._places:
            self._places[date] = self._added(date)
        return None if (place := self._places[date]) is None else seconds - 4 * _DAY * place

    def _added(self, date: str) -> int | None:
        from dateutil import parser

        try:
            # What a text leaves out comes from the default, so two of them show that.
            whole = {parser.parse(date, default=default) for default in _DEFAULTS}
            is_iso = re.match(r"\d{4}", date)  # no one writes year, day, month
            found = [parser.parse(date, **({} if is_iso else order)) for order in _ORDERS]
        except (ValueError, OverflowError):
            return None
        if len(whole) > 1 or found[0].time() != datetime.time():
            return None
        self._days.append(
            [one.toordinal() - datetime.date(1970, 1, 1).toordinal() for one in found]
        )
        return len(self._days) - 1


def _past_hour(text: str) -> tuple[float, str | None] | None:
    """The seconds that the text after an hour's colon adds, and the `a` or `p` of its half day."""
    if not (found := _PAST_HOUR.fullmatch(text.strip())):
        return None
    minute, second, half, name, zone, zone_minutes = found.groups()
    minutes = int(minute)
    if zone:
        minutes -= 60 * int(zone) + int(zone[0] + (zone_minutes or "0"))
    elif name and _SUMMER.fullmatch(name):
        minutes -= 60
    return 60 * minutes + float((second or "0").replace(",", ".")), half
