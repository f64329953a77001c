"""The `data.dataset` setting of a table."""

import glob
import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.config.imports import anchored, anchored_path, resolve
from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.envs.spaces import SINGLE, key_name
from lightning_rl.errors import InputError
from lightning_rl.paths import user_path
from lightning_rl.validation import record_from

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")


class TableOptions(NamedTuple):
    """Which columns of which files hold what. `observations` and `actions` are by leaf."""

    path: Any = None
    observations: Any = None
    actions: Any = None
    reward: Any = None
    time: Any = None
    episode: Any = None
    terminated: Any = None
    action_bounds: Any = None

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> "TableOptions":
        """It imports a reward function, and reads no table."""
        given = record_from("data.dataset", setting, cls)
        for name in ("path", "observations", "actions"):
            if not getattr(given, name):
                raise InputError(
                    f"data.dataset.{name}: is required, as in "
                    "{path: week.csv, observations: [temp, flow], actions: [valve]}."
                )
        time = given.time and _names("time", given.time, most=2)
        ends = (getattr(given, key) for key in ("episode", "terminated"))
        episode, terminated = (
            x if x is None else _names(k, x, 1)[0]
            for k, x in zip(("episode", "terminated"), ends, strict=True)
        )
        observations, actions = (_by_leaf(key, setting[key]) for key in ("observations", "actions"))
        bounds = _bounds(given.action_bounds, sum(map(len, actions.values())))
        paths = [anchored_path(x, Path.cwd()) for x in _names("path", given.path)]
        return cls(
            paths, observations, actions, _reward(given.reward), time, episode, terminated, bounds
        )

    def files(self) -> list[Path]:
        """A pattern's files come in the order of their names."""
        found: list[Path] = []
        for name in self.path:
            path = user_path(name)
            if not (matches := [path] if path.is_file() else sorted(glob.glob(str(path)))):
                raise InputError(f"data.dataset.path: there is no file {name}.")
            found += map(Path, matches)
        for path in (path for path in found if path.suffix.lower() in (".xlsx", ".xls", ".ods")):
            raise InputError(f"data.dataset.path: {path} is a workbook. Save its sheet as CSV.")
        return list(dict.fromkeys(found))


def _names(key: str, value: Any, most: float = np.inf) -> list[str]:
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not 0 < len(names) <= most or not all(isinstance(x, str | int | os.PathLike) for x in names):
        wanted: dict[float, str] = {
            1: "a column's name",
            2: "a column's name, or those of a date and a time",
        }
        raise InputError(
            f"data.dataset.{key}: expected {wanted.get(most, 'a list of names')}, got {value!r}."
        )
    return [os.fspath(x) if isinstance(x, os.PathLike) else key_name(x) for x in names]


def _by_leaf(key: str, value: Any) -> dict[str, list[str]]:
    groups = value if isinstance(value, Mapping) else {SINGLE: value}
    return {key_name(leaf): _names(key, names) for leaf, names in groups.items()}


def _reward(value: Any) -> Any:
    """A historian's tag may have a colon too, so `module:name` needs such a module."""
    if value is None or callable(value):
        return value
    name = anchored(_names("reward", value, 1)[0], Path.cwd())
    module = re.fullmatch(r"([^\W\d]\w*)[\w.]*:[\w.]+", name)
    is_code = ".py:" in name or PLACEHOLDER.fullmatch(name)
    if is_code or (module and (module[1] == "__main__" or importlib.util.find_spec(module[1]))):
        return resolve("data.dataset.reward", name)
    return name


def _bounds(value: Any, size: int) -> np.ndarray | None:
    """`[2, size]`."""
    if value is None:
        return None
    try:
        low, high = (np.broadcast_to(np.array(end, np.float32), size) for end in value)
        if (low < high).all() and np.isfinite([low, high]).all():
            return np.array([low, high])
    except (TypeError, ValueError):
        pass
    raise InputError(
        "data.dataset.action_bounds: expected [low, high], each a number or a list with one for "
        f"each of the {size} action(s), got {value!r}."
    )
