"""A report's tables, as CSV and as Markdown."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.storage.atomic import write_text
from lightning_rl.text import shown_score

Table = list[dict[str, Any]]
_FIGURES = ("final_mean", "final_iqm", "final_low", "final_high", "best_mean")


def markdown_table(table: Table, quantity: str = "return") -> str:
    """The summary, for people."""
    name = escaped(quantity)
    shown = shown_score if name == "return" else "{:.3g}".format
    lines = [
        f"| Environment | Group | Seeds | Steps | Final {name} | IQM | 95% interval "
        f"| Best {name} | Wall time |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for row in table:
        steps = f"{row['min_steps']:,}"
        mean, iqm, low, high, best = (shown(row[key]) for key in _FIGURES)
        spread = "" if row["seeds"] < 2 else f"{low} to {high}"
        seeds = f"{row['seeds']}" + (
            f" ({row['unfinished']} unfinished)" if row["unfinished"] else ""
        )
        cells = [escaped(row["environment"]), escaped(row["group"]), seeds, steps]
        cells += [mean, iqm, spread, best]
        cells.append(f"{row['seconds']:,.0f} s")
        if not row["seeds"]:
            cells[2:] = ["baseline", "", mean, "", "", "", ""]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def markdown_estimates(rows: Iterable[Sequence[Any]]) -> str:
    """The rows of `aggregate.csv`, for people."""
    lines = ["| Statistic | Group | Value | 95% interval |", "|---|---|--:|--:|"]
    for statistic, group, versus, value, low, high in rows:
        name = escaped(f"{group} over {versus}" if versus else group)
        spread = "" if math.isnan(low) else f"{low:.3f} to {high:.3f}"
        lines.append(f"| {statistic} | {name} | {value:.3f} | {spread} |")
    return "\n".join(lines) + "\n"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """NaN becomes an empty cell."""
    text = io.StringIO()
    # Only a character that ends the file's lines is quoted, so they end in both kinds.
    csv.writer(text).writerows([header, *(map(_cell, row) for row in rows)])
    write_text(path, text.getvalue())


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else value


def escaped(text: str) -> str:
    """Text that Markdown shows as it is, in one line."""
    return re.sub(r"([\\`*\[\]<>|$&~!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))
