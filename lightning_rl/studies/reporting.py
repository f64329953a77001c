"""From run folders to a figure and a table."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_rl.errors import InputError, notice, require
from lightning_rl.paths import user_path
from lightning_rl.progress import progress_bar
from lightning_rl.storage import tables
from lightning_rl.storage.atomic import write_text
from lightning_rl.storage.run_folder import local_folder, readable_name
from lightning_rl.studies.baselines import Baseline, read_baselines
from lightning_rl.studies.grouping import Group, Run, find_runs, group_runs, read_run, rename_groups
from lightning_rl.studies.summaries import (
    Table,
    escaped,
    markdown_estimates,
    markdown_table,
    write_csv,
)
from lightning_rl.validation import Count, Mode, choice, suggestion, validated

PathLike = str | os.PathLike[str]
_TRAIN_WINDOW = 20
_RETURNS = {"eval": "eval/mean_reward", "train": "rollout/ep_rew_mean"}


@validated("--")
def report(
    paths: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    metric: str = "eval",
    x: Literal["steps", "seconds"] = "steps",
    group_by: str | None = None,
    smooth: Count | None = None,
    show: bool = False,
    mode: Mode = "max",
    baseline: Mapping[str, PathLike] | Sequence[str] = (),
    rename: Mapping[str, str] | Sequence[str] = (),
    aggregate: bool = False,
    normalize: PathLike | None = None,
) -> tuple[Any, Table]:
    """Draw learning curves with intervals over seeds, and tabulate final scores.

    Args:
        paths: Run folders, or folders that hold them.
        output: Where to write `curves.png`, `.pdf` and `.csv`, `summary.csv` and `.md`, and
            `runs.csv`.
        metric: `eval` or `train` for their returns, any `eval/` tag, or a `rollout/` tag.
        x: `steps` or `seconds`.
        group_by: One learning or scoring setting to group by, instead of all.
        smooth: Points in a trailing mean. By default 1 for `eval` and 20 for `train`.
        show: Open the figure in a window.
        mode: `max` or `min`: which values of the metric are the best.
        baseline: Names with files from `validate --output`, to draw as level lines.
        rename: Groups' labels with the names to show instead.
        aggregate: Also write `aggregate.csv`, `aggregate.pdf` and `profiles.pdf`, which compare
            the groups across environments.
        normalize: For `aggregate`, a CSV file with the columns `env`, `low` and `high`.

    Returns:
        The Matplotlib figure, and the table with one dict for each group.
    """
    require("scipy", "report", "report")
    matplotlib = require("matplotlib.figure", "report", "report")
    from lightning_rl.studies import figures
    from lightning_rl.studies.statistics import group_curve, run_rows, summary_row

    tag = _tag(metric)
    metric, name = "eval" if tag.startswith("eval/") else "train", quantity(tag)
    window = smooth or (1 if metric == "eval" else _TRAIN_WINDOW)
    if (aggregate and output is None) or (normalize is not None and not aggregate):
        raise InputError("--aggregate: needs --output, and --normalize needs --aggregate.")
    runs, empty = _read_runs([paths] if isinstance(paths, str | os.PathLike) else paths, tag)
    groups = group_runs(runs, group_by)
    rename_groups(groups, rename)
    baselines = read_baselines(baseline, tag, dict.fromkeys(group.env for group in groups))
    curves = [group_curve(group, x, window) for group in groups]
    table = [summary_row(group, window, mode) for group in groups]
    table += [_baseline_row(one, table[0]) for one in baselines]
    cautions, across = _cautions(groups, empty), ""
    if aggregate and output is not None:
        ends = None if normalize is None else user_path(normalize)
        finals = _finals(groups, baselines, window)
        across = _aggregate(finals, ends, mode, local_folder("--output", output), cautions)
    for caution in cautions:
        notice(caution)
    pyplot = require("matplotlib.pyplot", "report", "report") if show else None
    figure = pyplot.figure() if pyplot else matplotlib.Figure()
    x_label = "Environment steps" if x == "steps" else "Wall time (seconds)"
    y_label = f"{'Evaluation' if metric == 'eval' else 'Training'} {name}"
    figures.draw_curves(groups, curves, x_label, y_label, figure, baselines)
    if output is not None:
        folder = local_folder("--output", output)
        for kind in ("png", "pdf"):
            figures.save(figure, folder / f"curves.{kind}")
        points = (
            (group.env, group.label, *(value.item() for value in point))
            for group, curve in zip(groups, curves, strict=True)
            for point in zip(*vars(curve).values(), strict=True)
        )
        columns = ("environment", "group", x, "mean", "low", "high", "runs")
        write_csv(folder / "curves.csv", columns, points)
        each = [row for group in groups for row in run_rows(group, window, mode)]
        for file, rows in (("summary.csv", table), ("runs.csv", each)):
            write_csv(folder / file, list(rows[0]), (row.values() for row in rows))
        notes = (_method(metric, window, escaped(name), mode), *map(escaped, cautions))
        text = markdown_table(table, name) + "".join(f"\n{note}\n" for note in notes)
        write_text(folder / "summary.md", text + across)
        for further in _game_tags(runs) if tag == _RETURNS["eval"] else ():
            place = folder / re.sub(r"[^\w-]", "_", quantity(further))
            report(paths, place, further, x, group_by, smooth, rename=rename)
    if pyplot:
        pyplot.show()
    return figure, table


def _read_runs(paths: Sequence[PathLike], tag: str) -> tuple[list[Run], list[Path]]:
    """The runs that have logged `tag`, and the folders of those that have not."""
    folders, runs = find_runs(paths), []
    with progress_bar(len(folders), unit=" runs", leave=False) as bar:
        for folder in folders:
            runs.append(read_run(folder, tag))
            bar.update()
    empty = [run.path for run in runs if not len(run.y)]
    if len(empty) < len(runs):
        return [run for run in runs if len(run.y)], empty
    if tag not in _RETURNS.values():
        known = [key for key in tables.read_columns(empty[0] / tables.EVALUATIONS) if "/" in key]
        raise InputError(
            f"--metric: no run has logged {tag}.{suggestion(tag, known)} An `eval/` "
            "tag comes from info['is_success'], data.log_info or data.eval_scenarios."
        )
    if tag == _RETURNS["eval"]:
        raise InputError(f"{empty[0]} has no eval results yet. Try --metric train.")
    raise InputError(f"{empty[0]} has no train results yet. Let it train longer.")


def _game_tags(runs: list[Run]) -> list[str]:
    """A rating, the rates of wins and losses, and the returns of a game's agents."""
    tags = list(tables.read_columns(runs[0].path / tables.EVALUATIONS))
    rivals = [tag.removesuffix("win_rate") for tag in tags if tag.endswith("/win_rate")]
    agents = [
        tag
        for tag in tags
        if re.fullmatch("eval/[^/]+/mean_reward", tag)
        and tag.replace("mean_reward", "std_reward") not in tags
    ]
    rates = [f"{rival}{name}_rate" for rival in rivals for name in ("win", "loss")]
    return [tag for tag in ("eval/rating", *rates, *agents[:8]) if tag in tags]


def _baseline_row(baseline: Baseline, like: dict[str, Any]) -> dict[str, Any]:
    """It has no seeds, steps or interval."""
    row: dict[str, Any] = {key: 0 if isinstance(x, int) else math.nan for key, x in like.items()}
    row |= dict.fromkeys(("final_mean", "final_iqm", "best_mean"), baseline.score)
    return row | {"environment": baseline.env, "group": baseline.label}


def _finals(groups: list[Group], baselines: list[Baseline], window: int) -> Any:
    from lightning_rl.studies.statistics import compared_curves

    finals: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for group in groups:
        scores = [curve[-1] for curve in compared_curves(group, window)]
        finals[group.label][group.env] = np.array(scores)
    for one in baselines:
        if one.env in finals[one.label]:
            raise InputError(f"--baseline: the name {one.label} is taken on {one.env}.")
        finals[one.label][one.env] = np.array([one.score])
    return finals


def _aggregate(finals: Any, ends: Path | None, mode: str, folder: Path, cautions: list[str]) -> str:
    """Write the files of `--aggregate`, add to `cautions`, and return its part of `summary.md`."""
    from lightning_rl.studies import aggregates, figures

    groups = aggregates.normalized(finals, ends, mode)
    for label in finals:
        if label not in groups:
            cautions.append(f"{label} lacks an environment, so it is left out of the aggregate.")
        elif len(set(map(len, groups[label]))) > 1:
            cautions.append(
                f"{label} has more runs in some environments, which weigh more in its IQM."
            )
    found = list(aggregates.estimates(groups))
    write_csv(folder / "aggregate.csv", aggregates.Estimate._fields, found)
    figures.save(figures.draw_estimates(found), folder / "aggregate.pdf")
    figures.save(figures.draw_profiles(groups), folder / "profiles.pdf")
    scale = "its worst run and its best" if ends is None else f"the values in {ends.name}"
    return (
        f"\n{markdown_estimates(found)}\nEach environment's scores are scaled so that 0 and 1 "
        f"are {escaped(readable_name(scale))}. Intervals are 95% percentile bootstrap intervals, "
        "with runs redrawn within each environment (Agarwal et al., 2021).\n"
    )


def quantity(metric: str) -> str:
    """What a metric is called in a figure or a table."""
    tag = _tag(metric)
    return "return" if tag in _RETURNS.values() else tag.partition("/")[2]


def _tag(metric: str) -> str:
    if str(metric).startswith("eval/"):
        return metric
    metric = choice("--metric", metric, (*_RETURNS, *tables.EPISODE_TAGS, "eval/KEY"))
    return _RETURNS.get(metric, metric)


def _method(metric: str, window: int, name: str, mode: str) -> str:
    point = "evaluation" if metric == "eval" else "training episode"
    point = point if window == 1 else f"mean of {window} {point}s"
    return (
        f"A run's final {name} is its last {point}, and its best {name} is its "
        f"{'highest' if mode == 'max' else 'lowest'}, up to the last step that all runs of its "
        "group reached. The table "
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
