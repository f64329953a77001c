"""From the `data.dataset` setting to a source."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.config.imports import anchored, anchored_path
from lightning_rl.config.plain_values import plain
from lightning_rl.config.sb3_inputs import refuse_sb3_file
from lightning_rl.datasets.minari_files import MinariSource, local_dataset
from lightning_rl.datasets.npz_files import NpzSource
from lightning_rl.datasets.source import DatasetSource
from lightning_rl.datasets.table_files import TableSource
from lightning_rl.datasets.table_options import SUFFIXES, TableOptions
from lightning_rl.errors import InputError
from lightning_rl.paths import user_path


def checked_dataset(setting: Any) -> tuple[Any, str | TableOptions | None]:
    """The setting as it is saved, with whole paths, and what `open_dataset` takes."""
    if isinstance(setting, Mapping):
        table = TableOptions.from_setting(setting)
        reward = setting.get("reward")
        reward = {"reward": anchored(reward, Path.cwd())} if isinstance(reward, str) else {}
        return plain(
            {**setting, **reward, "path": table.path if table.path[1:] else table.path[0]}
        ), table
    if not isinstance(setting, str | os.PathLike | None):
        raise InputError(
            f"data.dataset: expected a path, an id or a table's columns, got {setting!r}."
        )
    name = anchored_path(os.fspath(setting), Path.cwd()) if setting else None
    return name, name


def open_dataset(
    name: str | os.PathLike[str] | TableOptions, costs: Sequence[str] = ()
) -> DatasetSource:
    """Tables, an `.npz` file, or a Minari dataset by its folder or its local id."""
    if isinstance(name, TableOptions):
        return TableSource(name, costs)
    path = user_path(name)
    if path.suffix.lower() in SUFFIXES:
        raise InputError(
            f"data.dataset: a table needs its columns, as in {{path: {path.name}, observations: "
            "[temp, flow], actions: [valve], reward: profit}."
        )
    refuse_sb3_file(path)
    if path.suffix.lower() == ".npz" and path.is_file():
        source: DatasetSource = NpzSource(path)
    elif path.is_dir():
        source = MinariSource(path)
    elif not path.suffix and not path.is_absolute() and (kept := local_dataset(str(name))):
        source = MinariSource(kept)
    else:
        problem = "is no dataset" if path.exists() else "does not exist"
        raise InputError(
            f"data.dataset: {name} {problem}. Give an .npz file, the folder of a Minari dataset, "
            "or the id of one that `minari download` has fetched."
        )
    if not source.steps:
        raise source.refusal("holds no steps.")
    return source
