"""Running a study."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from lightning_rl.config.merging import merge
from lightning_rl.config.plain_values import Settings
from lightning_rl.errors import InputError, notice
from lightning_rl.progress import progress_bar
from lightning_rl.storage.migrations import with_former_defaults
from lightning_rl.storage.run_folder import CONFIG, RunFolder, local_folder, lock_folder
from lightning_rl.studies import executors
from lightning_rl.studies.cell import failure_of, has_failed, run_cell, write_cell
from lightning_rl.studies.checking import ConfigLike, checking, in_file, read_plan
from lightning_rl.studies.executors import Executor, open_executor
from lightning_rl.studies.plan import Cell, plan_study
from lightning_rl.studies.renamed_cells import find_earlier_runs, keep_earlier_runs
from lightning_rl.validation import Count, Whole, validated

POLL_SECONDS = 0.2


@dataclass
class StudyResult:
    """What became of each cell, by its folder.

    Attributes:
        cells: Every cell's folder, in the order of `index`.
        finished: Those that are done, now or earlier.
        failed: Those that failed, with the cause.
    """

    cells: list[Path]
    finished: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)


@validated("--")
def study(
    config: ConfigLike,
    output: str | os.PathLike[str],
    jobs: Count | None = None,
    ray: str | None = None,
    index: Whole | None = None,
    dry_run: bool = False,
) -> StudyResult:
    """Run seeds, grids and variants as ordinary run folders. Run again, it goes on where it was.

    Args:
        config: A study's file, a bundled one, or its contents.
        output: The folder for all cells.
        jobs: How many cells run at once. By default one, or all that a Ray cluster can take.
        ray: The address of a Ray cluster that shares `output`.
        index: Run only this cell, counted from 0, in this process.
        dry_run: Check the cells, and write nothing.
    """
    root = local_folder("--output", output)
    contents, path = read_plan(config)
    try:
        cells = plan_study(contents, path)
    except InputError as error:
        raise in_file(path, error) from error.__cause__
    planned = [cell.folder for cell in cells]
    if index is not None:
        if ray or jobs or index >= len(cells):
            raise InputError(
                f"--index: runs one cell here, from 0 to {len(cells) - 1}, without --jobs or --ray."
            )
        cells = [cells[index]]
    if index is None and not (ray or dry_run):
        executors.Local.prepare()
    settings = _check_all(cells, 1 if ray else jobs or 1)
    earlier = find_earlier_runs(root, planned, cells, settings)
    folders = {name: root / earlier.get(name, name) for name in planned}
    result = StudyResult(list(folders.values()))
    todo: dict[Path, Cell] = {}
    for cell in cells:
        run, wanted = RunFolder(folders[cell.folder]), settings[cell.folder]
        if not run.path.resolve().is_relative_to(root.resolve()):
            raise InputError(f"--output: {run.path} leads out of {root}. Remove that link.")
        if (run.path / CONFIG).is_file():
            wanted = with_former_defaults(wanted, merge(cell.assignments), run.settings())
        if run.holds_finished(wanted):
            result.finished.append(folders[cell.folder])
        else:
            todo[folders[cell.folder]] = cell
    if not dry_run:
        keep_earlier_runs(root, cells, earlier)
    if dry_run or not todo:
        return result
    if index is not None:
        ((folder, cell),) = todo.items()
        write_cell(cell, folder)
        run_cell(folder)
        _note_end(result, folder, 0)
        return result
    lock = lock_folder(root, "--output")
    try:
        with open_executor(jobs, ray) as executor:
            trainers = {folders[name]: own["trainer"] for name, own in settings.items()}
            _run_all(todo, trainers, executor, result)
    finally:
        lock.release()
    return result


def _check_all(cells: list[Cell], processes: int) -> dict[Path, Settings]:
    """Cells that differ in their seed alone are built once."""
    checked: dict[Path, Settings] = {}
    with (
        progress_bar(len(cells), unit=" cells checked", leave=False) as bar,
        checking(processes) as checker,
    ):
        for cell in cells:
            if cell.folder.parent not in checked:
                try:
                    checked[cell.folder.parent] = checker.check(cell)
                except InputError as error:
                    raise InputError(f"{error} (in the cell {cell.folder})") from error.__cause__
            bar.update()
    return {c.folder: {**checked[c.folder.parent], "seed_everything": c.seed} for c in cells}


def _run_all(
    todo: dict[Path, Cell], trainers: dict[Path, Settings], executor: Executor, result: StudyResult
) -> None:
    lengths = {folder: trainer["max_steps"] for folder, trainer in trainers.items()}
    done = {folder: _saved_steps(folder) if folder in todo else n for folder, n in lengths.items()}
    waiting, running = list(todo), list[Path]()
    with progress_bar(sum(lengths.values()), sum(done.values()), " steps") as bar:
        while waiting or running:
            while waiting and len(running) < executor.jobs:
                running.append(folder := waiting.pop(0))
                write_cell(todo[folder], folder)
                executor.start(folder, trainers[folder]["threads"])
            time.sleep(POLL_SECONDS)
            for folder in list(running):
                done[folder] = min(_saved_steps(folder), lengths[folder])
                if (status := executor.status(folder)) is not None:
                    running.remove(folder)
                    done[folder] = lengths[folder]
                    _note_end(result, folder, status)
            failed = f", {len(result.failed)} failed" if result.failed else ""
            bar.set_postfix_str(
                f"{len(result.finished)}/{len(lengths)} cells{failed}", refresh=False
            )
            bar.update(sum(done.values()) - bar.n)


def _note_end(result: StudyResult, folder: Path, status: int) -> None:
    if has_failed(folder, status):
        result.failed[folder] = failure_of(folder, status)
        notice(f"{folder} failed: {result.failed[folder]}")
    elif RunFolder(folder).record().get("status") == "finished":  # and not stopped by max_time
        result.finished.append(folder)


def _saved_steps(folder: Path) -> int:
    return int(RunFolder(folder).record().get("saved_step", 0))
