"""Checking cells before any of them starts."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.config import merging, presets
from lightning_rl.config.config_file import read_config
from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.config.plain_values import Settings, plain
from lightning_rl.errors import InputError
from lightning_rl.paths import user_path
from lightning_rl.process_state import left_as_found
from lightning_rl.studies.plan import Cell

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def read_plan(config: ConfigLike) -> tuple[dict[str, Any], Path]:
    """A study's or a search's settings, from a file, a preset or a mapping, and their path."""
    if isinstance(config, Mapping):
        return _named(config), Path("config")
    path = presets.find_config(Path(config), presets=presets.STUDIES)
    return read_config(path), path


def _named(config: Mapping[str, Any]) -> dict[str, Any]:
    """Cells run in processes of their own, which get every class by its name."""
    found: dict[str, Any] = plain(config)
    if unreachable := re.search(rf"{PLACEHOLDER.pattern}|__main__[:.][\w.]+", str(found)):
        raise InputError(
            f"config: a cell's process cannot import {unreachable[0]}, which exists only in this "
            "one. Put it into a file, and name it as file.py:Name."
        )
    return found


def in_file(path: Path, error: InputError) -> InputError:
    """Name the file in an error that does not yet."""
    return error if str(error).startswith(str(path)) else InputError(f"{path}: {error}")


@contextlib.contextmanager
def checking(processes: int = 1) -> Iterator["Checker"]:
    """A checker, with torch on one thread: for small networks, more would only wait."""
    from lightning_rl.training.hardware import using_threads

    with using_threads(1), left_as_found():
        yield Checker(processes)


class Checker:
    """Builds each cell's trainer, environments and networks, unless an earlier cell had the same.

    Args:
        processes: How many cells will share this machine's memory.
    """

    def __init__(self, processes: int = 1) -> None:
        self._processes = processes
        self._trainers: dict[str, Any] = {}
        self._opened: dict[str, Any] = {}
        self._feasible: set[str] = set()

    def check(self, cell: Cell) -> Settings:
        """Refuse a cell that cannot run, or return all its settings."""
        from lightning_rl.storage.checkpoint import SECTION, locate, read_checkpoint
        from lightning_rl.training.command_line import Job
        from lightning_rl.training.feasibility import check_feasible, open_data
        from lightning_rl.training.inherited_settings import take_fine_tuning, take_preprocessing

        with merging.blamed_on(cell.assignments):
            model, data, trainer = map(
                repr, map(merging.merge(cell.assignments).get, merging.GROUPS)
            )
        job = Job(cell.assignments, trainer=self._trainers.get(trainer))
        self._trainers[trainer] = job.trainer
        with merging.blamed_on(cell.assignments):
            if job.init_from and user_path(job.init_from).exists():  # or another cell will write it
                source = read_checkpoint(locate(job.init_from))[SECTION]["policy"]["spec"]
                take_preprocessing(job.data, source["preprocessing"])
                take_fine_tuning(job.model, job.data, job.init_from, job.trainer.max_steps)
            limits = job.model.constraints and job.model.constraints.limits
            key = f"{data} {job.init_from} {job.model.feed.collects} {limits}"
            if key not in self._opened:
                job.data.eval_episodes = min(job.data.eval_episodes, 1)  # one copy shows a fault
                with contextlib.closing(job.data):
                    self._opened[key] = open_data(job.model, job.data, cell.seed)
            opened, processes = self._opened[key], self._processes * job.trainer.num_devices
            facts = (opened.envs, opened.from_tensors, job.data.dataset, processes)
            learner = repr([model, opened.spec.describe(), facts])
            if learner not in self._feasible:
                job.model.ensure_built(opened.spec)
                job.model.ensure_team(opened.further)
                check_feasible(job.model, opened, processes)
                self._feasible.add(learner)
        return {**job.settings(), "seed_everything": cell.seed}
