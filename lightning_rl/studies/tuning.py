"""Searching for settings with Optuna."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import numpy as np

from lightning_rl.config import merging
from lightning_rl.config.config_file import dump_yaml
from lightning_rl.config.plain_values import Settings
from lightning_rl.errors import InputError, RunError, notice, require
from lightning_rl.progress import progress_bar
from lightning_rl.storage import tables
from lightning_rl.storage.atomic import write_text
from lightning_rl.storage.run_folder import RunFolder, local_folder, lock_folder
from lightning_rl.studies.cell import failure_of, has_failed, write_cell
from lightning_rl.studies.checking import ConfigLike, checking, in_file, read_plan
from lightning_rl.studies.executors import Executor, open_executor
from lightning_rl.studies.plan import Cell
from lightning_rl.studies.reporting import quantity
from lightning_rl.studies.running import POLL_SECONDS
from lightning_rl.studies.search_space import SearchSpace
from lightning_rl.validation import Count, choice, validated

DATABASE = "optuna.db"
BEST_CONFIG = "best.yaml"
_NAME = "lightning_rl"
_TRIALS_BEFORE_PRUNING = 3


@dataclass
class _Trial:
    """A trial that is running. Its seeds run in turn, and it reports all their evaluations."""

    handle: Any
    cells: list[Cell]
    finals: list[float] = field(default_factory=list)
    earlier: int = 0
    reported: int = 0

    def folder(self, root: Path) -> Path:
        return root / self.cells[len(self.finals)].folder


@validated("--")
def tune(
    config: ConfigLike,
    output: str | os.PathLike[str],
    jobs: Count | None = None,
    ray: str | None = None,
) -> Any:
    """Search, and write the best settings to `best.yaml`. Run again, it goes on where it was.

    A trial scores the mean over its seeds of `metric` at the last evaluation that kept any
    constraints. It is pruned when its evaluations are worse than the median of earlier trials.

    Args:
        config: A tuning file, a bundled one, or its contents.
        output: The folder for the database and the trials' runs.
        jobs: How many trials run at once.
        ray: The address of a Ray cluster that shares `output`.

    Returns:
        The `optuna.Study`.
    """
    optuna = require("optuna", "tune", "tune")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    from lightning_rl.experience.evaluation import evaluation_tags

    contents, path = read_plan(config)
    try:
        space = SearchSpace(contents, path)
        with checking() as checker:
            checked = [checker.check(space.cells(0, point)[0]) for point in space.extremes()]
        if not all(settings["data"]["eval_episodes"] for settings in checked):
            raise InputError("data.eval_episodes: tuning needs evaluations, so it cannot be 0.")
        data = checked[0]["data"]
        if data["env"] is None and data["eval_env"] is None:
            raise InputError("data.env: tuning needs evaluations, and so an environment.")
        keys = [data["log_info"]] if isinstance(data["log_info"], str) else data["log_info"] or []
        keys = [*keys, *_limits(checked[0])]
        choice("metric", space.metric, evaluation_tags(keys, data["eval_scenarios"] or ()))
    except InputError as error:
        raise in_file(path, error) from error.__cause__
    root = local_folder("--output", output)
    lock = lock_folder(root, "--output")
    try:
        search = _Search(optuna, space, root, checked[0]["trainer"]["threads"])
        with open_executor(jobs, ray) as executor:
            search.run(executor)
    finally:
        lock.release()
    if not search.write_best():
        raise RunError(f"No trial in {root} finished, so there are no best settings.")
    return search.study


class _Search:
    def __init__(self, optuna: Any, space: SearchSpace, root: Path, threads: int | None) -> None:
        from sqlalchemy import URL
        from sqlalchemy.exc import DatabaseError

        self.optuna, self.space, self.root, self.threads = optuna, space, root, threads
        self.states = optuna.trial.TrialState
        # SQLAlchemy takes only UTF-8 text, but SQLite's own URIs can spell any path.
        uri = f"file:{quote(os.fsencode(root.resolve() / DATABASE), safe='')}"
        url = URL.create("sqlite", database=uri, query={"uri": "true"}).render_as_string()
        try:
            self.storage = optuna.storages.RDBStorage(url)
        except DatabaseError as error:
            raise InputError(f"{root / DATABASE} is damaged. Choose another --output.") from error
        self.study = optuna.create_study(
            storage=self.storage,
            study_name=_NAME,
            direction=f"{space.mode}imize",
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=2),
            load_if_exists=True,
        )
        if self.study.user_attrs.get("search", space.identity()) != space.identity():
            raise InputError(f"--output: {root} holds another search. Only `trials` may change.")
        self.study.set_user_attr("search", space.identity())

    def run(self, executor: Executor) -> None:
        known = self.study.get_trials(deepcopy=False)
        unfinished = [trial.number for trial in known if trial.state == self.states.RUNNING]
        asked = len(known)
        running: list[_Trial] = []
        with progress_bar(self.space.trials, asked - len(unfinished), " trials") as bar:
            while unfinished or running or asked < self.space.trials:
                while len(running) < executor.jobs and (unfinished or asked < self.space.trials):
                    number = unfinished.pop(0) if unfinished else asked
                    running.append(self._open(number, is_new=number == asked))
                    asked = max(asked, number + 1)
                    self._start(running[-1], executor)
                time.sleep(POLL_SECONDS)
                for trial in [trial for trial in running if self._has_ended(trial, executor)]:
                    running.remove(trial)
                    if self.write_best():
                        bar.set_postfix_str(f"best {self.study.best_value:.4g}", refresh=False)
                    bar.update()

    def write_best(self) -> bool:
        if not self.study.get_trials(deepcopy=False, states=[self.states.COMPLETE]):
            return False
        best = self.study.best_trial
        settings = merging.merge(self.space.settings(self.space.point_of(best.params)))
        name = " ".join(quantity(self.space.metric).split())
        heading = f"# Trial {best.number}, with a mean final {name} of {best.value:.6g}.\n"
        write_text(self.root / BEST_CONFIG, heading + dump_yaml(settings))
        return True

    def _open(self, number: int, is_new: bool) -> _Trial:
        # Seeded by the trial's number, a resumed search does not repeat its first draws.
        self.study.sampler = self.optuna.samplers.TPESampler(seed=number)
        if is_new:
            handle = self.study.ask()
        else:
            study_id = self.storage.get_study_id_from_name(_NAME)
            trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, number)
            handle = self.optuna.trial.Trial(self.study, trial_id)
        reported = len(self.study.get_trials(deepcopy=False)[number].intermediate_values)
        return _Trial(
            handle, self.space.cells(number, self.space.suggest(handle)), reported=reported
        )

    def _start(self, trial: _Trial, executor: Executor) -> None:
        write_cell(trial.cells[len(trial.finals)], trial.folder(self.root))
        executor.start(trial.folder(self.root), self.threads)

    def _has_ended(self, trial: _Trial, executor: Executor) -> bool:
        folder = trial.folder(self.root)
        status = executor.status(folder)
        scores = self._scores(folder)
        for score in scores[max(0, trial.reported - trial.earlier) :]:
            trial.handle.report(score, trial.reported)
            trial.reported += 1
            if status is None and trial.handle.should_prune():
                executor.stop(folder)
                self.study.tell(trial.handle, state=self.states.PRUNED)
                return True
        if status is None:
            return False
        if has_failed(folder, status):
            notice(f"Trial {trial.handle.number} failed: {failure_of(folder, status)}")
            self.study.tell(trial.handle, state=self.states.FAIL)
            return True
        if RunFolder(folder).record()["status"] == "finished":  # and not stopped by max_time
            if not scores:
                notice(f"Trial {trial.handle.number} had no score within its constraints.")
                self.study.tell(trial.handle, state=self.states.PRUNED)
                return True
            trial.finals.append(scores[-1])
            trial.earlier += len(scores)
        if len(trial.finals) < len(trial.cells):
            self._start(trial, executor)
            return False
        self.study.tell(trial.handle, fmean(trial.finals))
        return True

    def _scores(self, folder: Path) -> list[float]:
        """The metric in each evaluation so far that kept the run's constraints."""
        name, column = tables.place_of(self.space.metric)
        found = tables.read_columns(folder / name) if (folder / name).exists() else {}
        if column not in found:
            return []
        counts = ~np.isnan(found[column])
        for key, limit in _limits(RunFolder(folder).settings()).items():
            counts &= found.get(tables.place_of(f"eval/{key}_sum")[1], np.nan) <= limit
        return list(map(float, found[column][counts]))


def _limits(settings: Settings) -> dict[str, float]:
    from lightning_rl.experience.constraints import checked_limits

    return checked_limits(settings["model"]["init_args"].get("constraints"))
