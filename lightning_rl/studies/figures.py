"""Learning curves, one panel for each environment, and the figures across environments."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lightning_rl.storage.atomic import atomic_write
from lightning_rl.studies import aggregates
from lightning_rl.studies.baselines import Baseline
from lightning_rl.studies.grouping import Group
from lightning_rl.studies.statistics import Curve

# Okabe and Ito's colours, without the yellow that fades on white. Markers tell the rest apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>PX*h"
_COLUMNS = 3
_LEGEND_LIMIT = 40
_STRATIFIED = "95% bootstrap intervals, stratified by environment"


def draw_curves(
    groups: Sequence[Group],
    curves: Sequence[Curve],
    x_label: str,
    y_label: str,
    figure: Figure,
    baselines: Sequence[Baseline] = (),
) -> None:
    """A label has one look in every panel. A line is dotted where some of its runs are missing."""
    envs = list(dict.fromkeys(group.env for group in groups))
    labels = [*(group.label for group in groups), *(one.label for one in baselines)]
    styles = {label: i for i, label in enumerate(dict.fromkeys(labels))}
    columns = min(len(envs), _COLUMNS)
    rows = math.ceil(len(envs) / columns)
    width = 5.6 if len(envs) == 1 else 4.0 * columns
    names = [textwrap.fill(label, int(width * 11)) for label in styles][:_LEGEND_LIMIT]
    longest = max(len(line) for name in names for line in name.splitlines() or [""])
    per_row = max(1, min(len(names), int(width * 12 / (longest + 8))))
    legend_lines = sum(name.count("\n") + 1 for name in names) / per_row
    note = textwrap.fill(_bands(groups), int(width * 15))
    legend_lines += len(note.splitlines())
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
    for one in baselines:
        colour = _COLOURS[styles[one.label] % len(_COLOURS)]
        handles.setdefault(one.label, panels[one.env].axhline(one.score, ls="--", color=colour))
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
        title="\n".join(filter(None, [note, more])),
        title_fontsize="small",
    )
    # Set afterwards, because a legend drops names that start with _ and reads $ as maths.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def draw_estimates(found: Sequence[aggregates.Estimate]) -> Figure:
    """A panel of intervals for each statistic, over one for the pairs of groups."""
    labels = list(dict.fromkeys(one.group for one in found))
    pairs = [one for one in found if one.versus][:_LEGEND_LIMIT]
    heights = [0.9 + 0.3 * len(rows) for rows in (labels, pairs) if rows]
    figure = Figure((9, sum(heights) + 0.3), layout="constrained")
    parts: Any = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    panels = parts[0].subplots(1, len(aggregates.STATISTICS), sharey=True)
    for panel, name in zip(panels, aggregates.STATISTICS, strict=True):
        _intervals(panel, [one for one in found if one.statistic == name], labels)
        panel.set_xlabel("Normalized score")
    if pairs:
        _intervals(panel := parts[1].subplots(), pairs, labels)
        panel.axvline(0.5, color="grey", linewidth=0.8)
        panel.set_xlim(-0.02, 1.02)
    figure.supxlabel(f"Bars are {_STRATIFIED}.", fontsize="small")
    return figure


def draw_profiles(groups: Mapping[str, aggregates.Scores]) -> Figure:
    """For each score, the share of a group's runs that exceed it."""
    pooled = np.concatenate([x for scores in groups.values() for x in scores])
    thresholds = np.linspace(min(0, pooled.min()) - 0.02, max(1, pooled.max()) + 0.02, 200)
    figure = Figure((5.6, 4), layout="constrained")
    panel = figure.add_subplot()
    profile = partial(aggregates.profile, thresholds=thresholds)
    for index, scores in enumerate(groups.values()):
        share, low, high = aggregates.with_interval(profile, scores)
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        panel.plot(thresholds, share, color=colour, marker=marker, markevery=25, markersize=4)
        panel.fill_between(thresholds, low, high, color=colour, alpha=0.16, linewidth=0)
    panel.set(xlabel="Normalized score", ylabel="Share of runs above it")
    panel.spines[["top", "right"]].set_visible(False)
    legend = panel.legend(list(panel.lines), ["-"] * len(groups), frameon=False)
    for text, name in zip(legend.get_texts(), groups, strict=True):
        text.set(text=textwrap.fill(name, 40), parse_math=False)
    figure.supxlabel(f"Bands are {_STRATIFIED}.", fontsize="small")
    return figure


def save(figure: Figure, path: Path) -> None:
    """A PDF embeds TrueType fonts, since publishers refuse Matplotlib's default of Type 3."""
    with rc_context({"pdf.fonttype": 42}), atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=200)


def _intervals(panel: Any, rows: Sequence[aggregates.Estimate], labels: list[str]) -> None:
    for place, one in enumerate(rows):
        colour = _COLOURS[labels.index(one.group) % len(_COLOURS)]
        panel.plot(
            [one.low, one.high], [place] * 2, color=colour, lw=8, alpha=0.4, solid_capstyle="butt"
        )
        panel.plot(one.value, place, "|", color=colour, markersize=12, markeredgewidth=2)
    names = [f"{one.group} over {one.versus}" if one.versus else one.group for one in rows]
    panel.set_yticks(range(len(rows)), [textwrap.fill(x, 45) for x in names], parse_math=False)
    title = rows[0].statistic
    panel.set(title=title[0].upper() + title[1:], ylim=(len(rows) - 0.5, -0.5))
    panel.grid(axis="x", alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def _bands(groups: Sequence[Group]) -> str:
    """What the bands in a figure of these groups mean."""
    over_seeds = any(len(group.runs) > 1 for group in groups)
    lone = any(len(group.runs) == 1 and group.runs[0].spread is not None for group in groups)
    kinds = ["the 95% bootstrap interval of the mean over seeds"] * over_seeds
    kinds += ["one standard deviation of a single run's episodes"] * lone
    return f"A band is {', or '.join(kinds)}." if kinds else ""
