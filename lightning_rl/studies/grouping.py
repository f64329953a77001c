"""Finding runs, and grouping those that differ only in their seed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.config.comparison import learning_settings, scoring_settings
from lightning_rl.errors import InputError
from lightning_rl.paths import user_path
from lightning_rl.storage import tables
from lightning_rl.storage.run_folder import CONFIG, RunFolder
from lightning_rl.studies.cell import read_variant
from lightning_rl.studies.missing_settings import fill_missing
from lightning_rl.studies.plan import shown
from lightning_rl.validation import suggestion

_SEED = "seed_everything"
_TRIAL = re.compile(r"trial_\d+")


@dataclass
class Run:
    """One run's curve: `x` in steps or seconds, and the metric `y` with its `spread`, if known."""

    path: Path
    settings: dict[str, Any]
    variant: str | None
    finished: bool
    steps: np.ndarray
    seconds: np.ndarray
    y: np.ndarray
    spread: np.ndarray | None

    @property
    def env(self) -> str:
        """The panel that it belongs in."""
        return str(self.settings.get("data.env"))


@dataclass
class Group:
    """The runs behind one curve and one row of the table."""

    env: str
    label: str
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The runs behind its final score: the finished ones, unless it has none."""
        return [run for run in self.runs if run.finished] or self.runs


def find_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Every run folder at or below the given paths, once each."""
    found: dict[Path, Path] = {}
    for path in map(user_path, paths):
        below = list(_run_folders(path)) if path.is_dir() else []
        if not below:
            problem = "holds no run" if path.is_dir() else "is not a folder"
            raise InputError(f"{path} {problem}. Give the output of `fit` or `study`.")
        found.update({folder.resolve(): folder for folder in below})
    return list(found.values())


def read_run(path: Path, metric: str) -> Run:
    """One run's settings and its values of the tag `metric`."""
    name, column = tables.place_of(metric)
    columns = tables.read_columns(path / name)
    values = columns.get(column, np.full(len(columns["step"]), np.nan))
    given = ~np.isnan(values)
    try:
        config = RunFolder(path).settings()
        settings = learning_settings(config) | scoring_settings(config)
    except AttributeError as error:
        raise InputError(f"{path / CONFIG} is damaged: it is not a run's settings.") from error
    finished = RunFolder(path).record().get("status") == "finished"
    # Copies, so that the memory of the other columns is freed.
    steps, seconds = columns["step"][given], columns["seconds"][given]
    y = _mean_at_each_step(steps, values[given])
    spread = columns.get(column.replace("mean_reward", "std_reward"))
    spread = spread[given] if spread is not None and column.endswith("mean_reward") else None
    return Run(path, settings, read_variant(path), finished, steps, seconds, y, spread)


def group_runs(runs: list[Run], group_by: str | None) -> list[Group]:
    """Group by variant and all settings, or by one. A label shows what sets a group apart."""
    fill_missing([run.settings for run in runs])
    if group_by is not None:
        for run in runs:
            run.settings |= _inner_settings(run.settings)
        known = {key for run in runs for key in run.settings}
        if group_by not in known:
            raise InputError(
                f"--group_by: {group_by} is not a learning or scoring setting of these runs."
                + suggestion(group_by, known)
            )
    members: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        keys = [group_by, "data.env"] if group_by else sorted(run.settings.keys() - {_SEED})
        members[repr([(key, _canonical(run.settings.get(key))) for key in keys])].append(run)
    families: dict[tuple[str, str], list[list[Run]]] = defaultdict(list)
    for alike in members.values():
        for name, group in ({"": alike} if group_by else _by_name(alike)).items():
            # A search's trials are one family, so that their labels show the settings they tried.
            families[group[0].env, "trial" if _TRIAL.fullmatch(name) else name].append(group)
    groups = []
    for (env, name), family in families.items():
        firsts = [group[0].settings for group in family]
        keys = [group_by] if group_by else _differing(firsts)
        for group in sorted(family, key=lambda g: [_order(g[0].settings.get(key)) for key in keys]):
            parts = [
                f"{key.rpartition('.')[2]}={shown(group[0].settings.get(key))}" for key in keys
            ]
            title = group[0].variant if name == "trial" else name
            groups.append(Group(env, ", ".join(filter(None, [title, *parts])), group))
    return groups


def rename_groups(groups: list[Group], given: Mapping[str, str] | Sequence[str]) -> None:
    """Give groups other labels, from a mapping or from texts such as `old=new`."""
    labels = sorted({group.label for group in groups}, key=len, reverse=True)
    names = dict(given) if isinstance(given, Mapping) else {}
    for text in [] if isinstance(given, Mapping) else [given] if isinstance(given, str) else given:
        # A label may hold an equals sign itself.
        old = next((x for x in labels if text.startswith(f"{x}=")), text.rpartition("=")[0] or text)
        names[old] = text[len(old) + 1 :]
    for old, new in names.items():
        if old not in labels or not new:
            raise InputError(
                f"--rename: expected OLD=NEW for one of {'; '.join(sorted(labels))}, got {old!r}."
            )
    for group in groups:
        group.label = str(names.get(group.label, group.label))
    for (env, label), count in Counter((group.env, group.label) for group in groups).items():
        if count > 1 and label in names.values():
            raise InputError(f"--rename: two groups on {env} would both be named {label}.")


def _mean_at_each_step(steps: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Episodes that end at the same step have no order, so each counts as their mean."""
    firsts = np.flatnonzero(np.diff(steps, prepend=-1))
    counts = np.diff(firsts, append=len(steps))
    return np.repeat(np.add.reduceat(returns, firsts) / counts, counts)


def _by_name(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs with equal settings, by variant. Those that have none join the only one, if any."""
    variants = {run.variant for run in runs if run.variant}
    default = variants.pop() if len(variants) == 1 else str(runs[0].settings["model"])
    named = defaultdict(list)
    for run in runs:
        named[run.variant or default].append(run)
    return named


def _inner_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The entries of the settings that are mappings, by keys such as `data.env_kwargs.g`."""
    inner = {
        f"{key}.{name}": item
        for key, value in settings.items()
        if isinstance(value, dict)
        for name, item in value.items()
    }
    return inner | _inner_settings(inner) if inner else {}


def _run_folders(path: Path) -> Iterator[Path]:
    if (path / CONFIG).is_file() and any((path / name).is_file() for name in tables.COLUMNS):
        yield path
    else:
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.is_symlink():
                yield from _run_folders(child)


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one if key != _SEED)
    return [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]


def _canonical(value: Any) -> Any:
    """1 and 1.0 are one value, and a mapping has no order."""
    if isinstance(value, dict):
        return sorted((str(key), repr(_canonical(item))) for key, item in value.items())
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return float(value) if isinstance(value, int | float) else value


def _order(value: Any) -> tuple[list[float], str]:
    numbers = value if isinstance(value, list) else [value]
    return [float(x) for x in numbers if isinstance(x, int | float)], shown(value)
