"""Checking cells before any of them starts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError
from lightning_rl.settings import presets
from lightning_rl.settings.config_file import read_config
from lightning_rl.settings.values import Settings
from lightning_rl.studies.plan import Cell

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def read_plan(config: ConfigLike) -> tuple[dict[str, Any], Path]:
    """A study's or a search's settings, from a file, a preset or a mapping, and their path."""
    if isinstance(config, Mapping):
        return dict(config), Path("config")
    path = presets.find_config(Path(config), presets=presets.STUDIES)
    return read_config(path), path


def in_file(path: Path, error: InputError) -> InputError:
    """Name the file in an error that does not yet."""
    return error if str(error).startswith(str(path)) else InputError(f"{path}: {error}")


def check_cell(cell: Cell, processes: int) -> Settings:
    """Build the cell's environments and networks once, and return all its settings."""
    from lightning_rl.training.command_line import Job

    job = Job(cell.assignments)
    job.rehearse(processes)
    return job.settings()
