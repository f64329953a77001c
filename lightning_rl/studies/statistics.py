"""Curves and final scores over seeds."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from lightning_rl.studies.grouping import Group

RESAMPLES = 2000
MAX_POINTS = 200


@dataclass
class Curve:
    """A group's mean return along `x`, with its band, and how many runs reach each point."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile bootstrap interval of the mean over the first axis. NaN for one run."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan), np.full(values.shape[1:], np.nan)

    # Resampling row numbers, and weighing rows by their counts, serves all points at once.
    def means(rows: np.ndarray, axis: int) -> np.ndarray:
        counts = np.stack([np.bincount(row, minlength=len(values)) for row in rows.astype(int)])
        return (counts @ values).T / len(values)

    found = stats.bootstrap(
        (np.arange(len(values)),), means, n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return found.low, found.high


def smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """Each point's mean with the `window - 1` before it, or with as many as there are."""
    if window == 1:
        return values
    sums = np.concatenate([[0.0], np.cumsum(values)])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def group_curve(group: Group, axis: str, window: int) -> Curve:
    """Runs are interpolated onto common points, and count from their own first to their last."""
    xs = [getattr(run, axis) for run in group.runs]
    firsts, ends = np.array([(own[0], own[-1]) for own in xs]).T
    start = min(firsts.max(), ends.min())
    x = np.unique(np.concatenate(xs))
    x = x[x >= start]
    if len(x) > MAX_POINTS:
        x = np.linspace(start, x[-1], MAX_POINTS)
    present = (firsts[:, None] <= x) & (x <= ends[:, None])
    x, present = x[present.any(0)], present[:, present.any(0)]
    ys = np.stack(
        [np.interp(x, own, smoothed(r.y, window)) for own, r in zip(xs, group.runs, strict=True)]
    )
    mean, low, high = np.empty((3, len(x)))
    changes = np.flatnonzero(np.diff(present).any(0)) + 1
    for points in np.split(np.arange(len(x)), changes):
        block = ys[present[:, points[0]]][:, points]
        mean[points], (low[points], high[points]) = block.mean(0), interval(block)
    if len(group.runs) == 1 and (spread := group.runs[0].spread) is not None:
        width = np.interp(x, xs[0], smoothed(spread, window))
        low, high = mean - width, mean + width
    return Curve(x, mean, low, high, present.sum(0))


def compared_curves(group: Group, window: int) -> list[np.ndarray]:
    """Each counted run's curve, up to the last step that all of them reached."""
    runs = group.counted
    common = min(run.steps[-1] for run in runs)
    ends = (max(1, run.steps.searchsorted(common, "right")) for run in runs)
    return [smoothed(run.y, window)[:end] for run, end in zip(runs, ends, strict=True)]


def summary_row(group: Group, window: int, mode: str = "max") -> dict[str, Any]:
    """One row of the table. `mode` says which end is the best."""
    counted = group.counted
    curves = compared_curves(group, window)
    finals = np.array([curve[-1] for curve in curves])
    low, high = interval(finals)
    best = np.max if mode == "max" else np.min
    return {
        "environment": group.env,
        "group": group.label,
        "seeds": len(counted),
        "unfinished": sum(not run.finished for run in group.runs),
        "min_steps": int(min(run.steps[-1] for run in counted)),
        "max_steps": int(max(run.steps[-1] for run in counted)),
        "final_mean": float(finals.mean()),
        "final_iqm": float(stats.trim_mean(finals, 0.25)),
        "final_low": float(low),
        "final_high": float(high),
        "best_mean": float(
            np.mean([best(curve[min(window, len(curve)) - 1 :]) for curve in curves])
        ),
        "seconds": float(np.mean([run.seconds[-1] for run in counted])),
    }


def run_rows(group: Group, window: int, mode: str) -> list[dict[str, Any]]:
    """The figures of `summary_row`, for each run alone."""
    rows = []
    for run in group.runs:
        alone = summary_row(Group(group.env, group.label, [run]), window, mode)
        rows.append(
            {
                "environment": group.env,
                "group": group.label,
                "seed": run.settings["seed_everything"] or 0,
                "finished": run.finished,
                "steps": alone["max_steps"],
                "final": alone["final_mean"],
                "best": alone["best_mean"],
                "seconds": alone["seconds"],
                "path": os.fsencode(run.path).decode(errors="replace"),
            }
        )
    return rows
