"""Learning curves, one panel for each environment."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lightning_rl.studies.grouping import Group
from lightning_rl.studies.statistics import Curve

# Okabe and Ito's colours, without the yellow that fades on white. Markers tell the rest apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>PX*h"
_COLUMNS = 3
_LEGEND_LIMIT = 40


def draw_curves(
    groups: Sequence[Group], curves: Sequence[Curve], x_label: str, y_label: str, figure: Figure
) -> None:
    """A label has one look in every panel. A line is dotted where some of its runs are missing."""
    envs = list(dict.fromkeys(group.env for group in groups))
    styles = {label: i for i, label in enumerate(dict.fromkeys(group.label for group in groups))}
    columns = min(len(envs), _COLUMNS)
    rows = math.ceil(len(envs) / columns)
    width = 5.6 if len(envs) == 1 else 4.0 * columns
    names = [textwrap.fill(label, int(width * 11)) for label in styles][:_LEGEND_LIMIT]
    longest = max(len(line) for name in names for line in name.splitlines() or [""])
    per_row = max(1, min(len(names), int(width * 12 / (longest + 8))))
    legend_lines = sum(name.count("\n") + 1 for name in names) / per_row
    figure.set_size_inches(
        width, (3.6 if len(envs) == 1 else 3.1) * rows + 0.22 * math.ceil(legend_lines)
    )
    figure.set_layout_engine("constrained")
    panels = {env: figure.add_subplot(rows, columns, index + 1) for index, env in enumerate(envs)}
    handles: dict[str, Any] = {}
    for group, curve in zip(groups, curves, strict=True):
        panel, index = panels[group.env], styles[group.label]
        colour, whole = _COLOURS[index % len(_COLOURS)], int((curve.runs == len(group.runs)).sum())
        marks: dict[str, Any] = {
            "marker": _MARKERS[index % len(_MARKERS)],
            "markevery": max(1, whole // 8),
        }
        (line,) = panel.plot(
            curve.x[:whole], curve.mean[:whole], color=colour, markersize=4, **marks
        )
        rest = slice(max(whole - 1, 0), None)
        panel.plot(curve.x[rest], curve.mean[rest], ":", color=colour)
        panel.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.16, linewidth=0)
        handles.setdefault(group.label, line)
    for env, panel in panels.items():
        panel.set_title(env, parse_math=False)
        panel.set_ylabel(y_label, parse_math=False)
        panel.set(xlabel=x_label, xlim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    shown = [handles[label] for label in styles][: len(names)]
    more = f"The first {len(names)} of {len(styles)} groups" if len(styles) > len(names) else None
    legend = figure.legend(
        shown,
        ["-"] * len(names),
        loc="outside lower center",
        ncols=per_row,
        frameon=False,
        title=more,
    )
    # Set afterwards, because a legend drops names that start with _ and reads $ as maths.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
