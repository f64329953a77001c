"""From run folders to a figure and a table."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_rl import checks
from lightning_rl.errors import InputError, notice, require
from lightning_rl.progress import progress_bar
from lightning_rl.runs import tables
from lightning_rl.runs.atomic import atomic_write, write_text
from lightning_rl.runs.run_folder import local_folder
from lightning_rl.studies.grouping import Group, find_runs, group_runs, read_run

PathLike = str | os.PathLike[str]
Table = list[dict[str, Any]]
_TRAIN_WINDOW = 20
_RETURNS = {"eval": "eval/mean_reward", "train": "rollout/ep_rew_mean"}
_FIGURES = ("final_mean", "final_iqm", "final_low", "final_high", "best_mean")


def report(
    paths: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    metric: str = "eval",
    x: str = "steps",
    group_by: str | None = None,
    smooth: int | None = None,
    show: bool = False,
    mode: str = "max",
) -> tuple[Any, Table]:
    """Draw learning curves with intervals over seeds, and tabulate final returns.

    Args:
        paths: Run folders, or folders that hold them.
        output: Where to write `curves.png`, `.pdf` and `.csv`, and `summary.csv` and `.md`.
        metric: `eval` or `train` for their returns, any `eval/` tag, or a `rollout/` tag.
        x: `steps` or `seconds`.
        group_by: One learning or scoring setting to group by, instead of all.
        smooth: Points in a trailing mean. By default 1 for `eval` and 20 for `train`.
        show: Open the figure in a window.
        mode: `max` or `min`: which values of the metric are the best.

    Returns:
        The Matplotlib figure, and the table with one dict for each group.
    """
    require("scipy", "report", "report")
    figures = require("matplotlib.figure", "report", "report")
    from lightning_rl.studies.figures import draw_curves
    from lightning_rl.studies.statistics import group_curve, summary_row

    tag, mode = _tag(metric), checks.choice("--mode", mode, ("max", "min"))
    metric, name = "eval" if tag.startswith("eval/") else "train", quantity(tag)
    x = checks.choice("--x", x, ("steps", "seconds"))
    window = checks.optional_count("--smooth", smooth) or (1 if metric == "eval" else _TRAIN_WINDOW)
    folders = find_runs([paths] if isinstance(paths, str | os.PathLike) else paths)
    runs = []
    with progress_bar(len(folders), unit=" runs", leave=False) as bar:
        for folder in folders:
            runs.append(read_run(folder, tag))
            bar.update()
    empty = [run.path for run in runs if not len(run.y)]
    if len(empty) == len(runs):
        if tag not in _RETURNS.values():
            known = [
                key for key in tables.read_columns(empty[0] / tables.EVALUATIONS) if "/" in key
            ]
            raise InputError(
                f"--metric: no run has logged {tag}.{checks.suggestion(tag, known)} An `eval/` "
                "tag comes from info['is_success'], data.log_info or data.eval_scenarios."
            )
        advice = "Try --metric train." if metric == "eval" else "Let it train longer."
        raise InputError(f"{empty[0]} has no {metric} results yet. {advice}")
    groups = group_runs([run for run in runs if len(run.y)], group_by)
    curves = [group_curve(group, x, window) for group in groups]
    table = [summary_row(group, window, mode) for group in groups]
    cautions = _cautions(groups, empty)
    for caution in cautions:
        notice(caution)
    pyplot = require("matplotlib.pyplot", "report", "report") if show else None
    figure = pyplot.figure() if pyplot else figures.Figure()
    x_label = "Environment steps" if x == "steps" else "Wall time (seconds)"
    draw_curves(
        groups,
        curves,
        x_label,
        f"{'Evaluation' if metric == 'eval' else 'Training'} {name}",
        figure,
    )
    if output is not None:
        folder = local_folder("--output", output)
        for kind in ("png", "pdf"):
            with atomic_write(folder / f"curves.{kind}") as file:
                figure.savefig(file, format=kind, dpi=200)
        points = (
            (group.env, group.label, *(value.item() for value in point))
            for group, curve in zip(groups, curves, strict=True)
            for point in zip(*vars(curve).values(), strict=True)
        )
        _write_csv(
            folder / "curves.csv",
            ("environment", "group", x, "mean", "low", "high", "runs"),
            points,
        )
        _write_csv(folder / "summary.csv", list(table[0]), (row.values() for row in table))
        notes = "".join(
            f"\n{note}\n"
            for note in (_method(metric, window, _escaped(name), mode), *map(_escaped, cautions))
        )
        write_text(folder / "summary.md", markdown_table(table, tag) + notes)
    if pyplot:
        pyplot.show()
    return figure, table


def quantity(metric: str) -> str:
    """What a metric is called in a figure or a table."""
    tag = _tag(metric)
    return "return" if tag in _RETURNS.values() else tag.partition("/")[2]


def markdown_table(table: Table, metric: str = "eval") -> str:
    """The summary, for people."""
    name = _escaped(quantity(metric))
    digits = ".1f" if name == "return" else ".3g"
    lines = [
        f"| Environment | Group | Seeds | Steps | Final {name} | IQM | 95% interval "
        f"| Best {name} | Wall time |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for row in table:
        steps = " to ".join(f"{n:,}" for n in sorted({row["min_steps"], row["max_steps"]}))
        mean, iqm, low, high, best = (format(row[key], digits) for key in _FIGURES)
        spread = "" if row["seeds"] < 2 else f"{low} to {high}"
        seeds = f"{row['seeds']}" + (
            f" ({row['unfinished']} unfinished)" if row["unfinished"] else ""
        )
        cells = [_escaped(row["environment"]), _escaped(row["group"]), seeds, steps]
        cells += [mean, iqm, spread, best]
        lines.append(f"| {' | '.join(cells)} | {row['seconds']:,.0f} s |")
    return "\n".join(lines) + "\n"


def _tag(metric: str) -> str:
    if str(metric).startswith("eval/"):
        return metric
    metric = checks.choice("--metric", metric, (*_RETURNS, *tables.EPISODE_TAGS, "eval/KEY"))
    return _RETURNS.get(metric, metric)


def _method(metric: str, window: int, name: str, mode: str) -> str:
    point = "evaluation" if metric == "eval" else "training episode"
    point = point if window == 1 else f"mean of {window} {point}s"
    return (
        f"A run's final {name} is its last {point}, and its best {name} is its "
        f"{'highest' if mode == 'max' else 'lowest'}. The table "
        "gives their means over seeds, and the interquartile mean (IQM). Intervals and bands are "
        "95% percentile bootstrap intervals of the mean over seeds; with few seeds they are too "
        "narrow. The band of a single run's return is one standard deviation of its evaluation "
        "episodes. "
        "Unfinished runs are left out of the table, unless a group has no other. A curve is the "
        "mean of the runs that reach each point, and is dotted where some have ended."
    )


def _cautions(groups: list[Group], empty: list[Path]) -> list[str]:
    cautions = []
    if empty:
        name = os.fsencode(empty[0]).decode(errors="replace")  # a path may hold any bytes
        cautions.append(f"Left out {len(empty)} run(s) with no results yet, such as {name}.")
    for group in groups:
        if len({run.settings["seed_everything"] for run in group.runs}) < len(group.runs):
            cautions.append(
                f"{group.label} on {group.env} repeats a seed, so its runs are not independent."
            )
    return cautions


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *(map(_cell, row) for row in rows)])
    write_text(path, text.getvalue())


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else value


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$&~!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))
