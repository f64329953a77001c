"""Statistics across environments, from Agarwal et al. (2021), arXiv:2108.13264.

`Scores` hold one array for each environment, `[..., run]`. Every statistic reduces those to
`[...]`, so the same function serves the estimate and its bootstrap.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from lightning_rl.errors import InputError
from lightning_rl.storage.spreadsheet import Spreadsheet
from lightning_rl.studies.statistics import RESAMPLES
from lightning_rl.validation import suggestion

Scores = Sequence[np.ndarray]
Finals = dict[str, dict[str, np.ndarray]]
"""Each run's final score, by group and then by environment."""

_AT_ONCE = 100
IMPROVEMENT = "probability of improvement"


class Estimate(NamedTuple):
    """One row of `aggregate.csv`, with its 95% interval. `versus` is a second group, or empty."""

    statistic: str
    group: str
    versus: str
    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs."""
    return stats.trim_mean(np.concatenate(scores, -1), 0.25, axis=-1)


def median(scores: Scores) -> np.ndarray:
    """Of the environments' means."""
    return np.median([x.mean(-1) for x in scores], 0)


def mean(scores: Scores) -> np.ndarray:
    """Of the environments' means."""
    return np.mean([x.mean(-1) for x in scores], 0)


def optimality_gap(scores: Scores) -> np.ndarray:
    """How far the runs fall short of a score of 1, on average."""
    return 1 - mean([np.minimum(x, 1) for x in scores])


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, `[..., threshold]`."""
    return mean([x[..., None, :] > thresholds[:, None] for x in scores])


def improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """The chance that a run beats one of the other group, in a random environment. Ties halve."""
    chances = []
    for x, y in zip(ours, theirs, strict=True):  # Mann and Whitney's U, from the ranks
        n, m = x.shape[-1], y.shape[-1]
        ranks = stats.rankdata(np.concatenate([x, y], -1), axis=-1)[..., :n].sum(-1)
        chances.append((ranks - n * (n + 1) / 2) / (n * m))
    return np.mean(chances, 0)


STATISTICS = {
    "IQM": interquartile_mean,
    "median": median,
    "mean": mean,
    "optimality gap": optimality_gap,
}


def with_interval(statistic: Callable[..., np.ndarray], *groups: Scores) -> tuple[Any, Any, Any]:
    """A statistic and its 95% percentile interval, from runs redrawn within each environment."""
    rng, value = np.random.default_rng(0), statistic(*groups)
    if all(len(x) < 2 for scores in groups for x in scores):
        return value, value * np.nan, value * np.nan
    redrawn = [[rng.choice(x, (RESAMPLES, len(x))) for x in scores] for scores in groups]
    values = [
        statistic(*([x[first : first + _AT_ONCE] for x in scores] for scores in redrawn))
        for first in range(0, RESAMPLES, _AT_ONCE)
    ]
    low, high = np.percentile(np.concatenate(values), (2.5, 97.5), axis=0)
    return value, low, high


def estimates(groups: Mapping[str, Scores]) -> Iterator[Estimate]:
    """Each statistic of each group, and then the probability of improvement of each pair."""
    for (name, statistic), (label, scores) in itertools.product(STATISTICS.items(), groups.items()):
        yield Estimate(name, label, "", *map(float, with_interval(statistic, scores)))
    for one, other in itertools.combinations(groups, 2):
        found = with_interval(improvement, groups[one], groups[other])
        yield Estimate(IMPROVEMENT, one, other, *map(float, found))


def normalized(finals: Finals, path: Path | None, mode: str) -> dict[str, Scores]:
    """The groups that ran in every environment, with `low` at 0 and `high` at 1.

    Without a file, those are the worst and the best run of each environment.
    """
    envs = list(dict.fromkeys(env for scores in finals.values() for env in scores))
    whole = {label: scores for label, scores in finals.items() if len(scores) == len(envs)}
    if not whole:
        raise InputError(
            f"--aggregate: no group has runs in each of {', '.join(envs)}. Give its runs one "
            "variant name in the study, or one name with --rename."
        )
    if path is None:
        pooled = {env: np.concatenate([scores[env] for scores in whole.values()]) for env in envs}
        order = 1 if mode == "max" else -1
        ends = {env: (x.min(), x.max())[::order] for env, x in pooled.items()}
    else:
        ends = _read_ends(path, envs)
    return {
        label: [(scores[e] - ends[e][0]) / ((ends[e][1] - ends[e][0]) or 1) for e in envs]
        for label, scores in whole.items()
    }


def _read_ends(path: Path, envs: list[str]) -> dict[str, Any]:
    try:
        sheet = Spreadsheet(path, ("env", "low", "high"))
        found = sheet.read({"env": "label", "low": "number", "high": "number"})
    except InputError as error:
        raise InputError(f"--normalize: {error}") from error
    labels = dict(enumerate(sheet.labels))
    names, rows = [labels.get(x, "") for x in found["env"]], np.c_[found["low"], found["high"]]
    for env in envs:
        if names.count(env) != 1:
            advice = "" if env in names else suggestion(env, names)
            raise InputError(f"--normalize: {path} needs exactly one row for {env}.{advice}")
        if not np.ptp(rows[names.index(env)]):
            raise InputError(f"--normalize: low and high are equal for {env} in {path}.")
    return dict(zip(names, rows, strict=True))
