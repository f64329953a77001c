"""Scores from `validate --output`, to show beside learning curves."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError, first_line
from lightning_rl.paths import user_path
from lightning_rl.storage.tables import EPISODE_TAGS
from lightning_rl.text import open_text
from lightning_rl.validation import Number, checked

_EVALUATED = dict(zip(EPISODE_TAGS, ("mean_reward", "mean_length", "success_rate"), strict=True))


@dataclass(frozen=True)
class Baseline:
    """One level line in the panel of `env`, and one row of the table."""

    env: str
    label: str
    score: float


def read_baselines(given: Any, tag: str, envs: Collection[str]) -> list[Baseline]:
    """From a mapping of names to files, or from texts such as `rule=scores.json`."""
    entries = [given] if isinstance(given, str | os.PathLike) else given
    pairs = given.items() if isinstance(given, Mapping) else map(_named, entries)
    key = _EVALUATED.get(tag, tag.removeprefix("eval/"))
    return [_read(str(name), user_path(path), key, envs) for name, path in pairs]


def _named(entry: Any) -> tuple[str, str]:
    """A file alone goes by its own name."""
    name, separator, path = os.fspath(entry).partition("=")
    return (name, path) if separator and not Path(entry).exists() else (Path(entry).stem, entry)


def _read(name: str, path: Path, key: str, envs: Collection[str]) -> Baseline:
    try:
        scores = json.load(open_text(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(
            f"--baseline: cannot read {path} ({first_line(error)}). Give NAME=FILE, with a file "
            "from `validate --output`."
        ) from error
    if not isinstance(scores, dict) or key not in scores:
        raise InputError(f"--baseline: {path} holds no {key}. Score it with the runs' settings.")
    env = str(scores.get("environment", next(iter(envs)) if len(envs) == 1 else "no environment"))
    if env not in envs:
        raise InputError(f"--baseline: {path} names {env}, but the runs are on {', '.join(envs)}.")
    return Baseline(env, name, checked(f"--baseline: {key} in {path}", scores[key], Number))
