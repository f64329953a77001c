"""Finding a study's runs again after a change to the study has renamed its cells.

A cell is known by its settings. All paths here are relative to the study's output, `root`.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_rl.config.comparison import learning_settings, scoring_settings, with_horizon
from lightning_rl.config.merging import merge
from lightning_rl.config.plain_values import Settings
from lightning_rl.errors import InputError
from lightning_rl.storage.atomic import atomic_write
from lightning_rl.storage.migrations import with_former_defaults
from lightning_rl.storage.run_folder import CONFIG, RunFolder
from lightning_rl.studies.cell import NAMES, read_variant, write_variant
from lightning_rl.studies.plan import Cell

_POINTER_SUFFIX = ".txt"


class _SpareRun(NamedTuple):
    """A run that belongs to no cell of the study as it is now."""

    folder: Path
    variant: str | None
    horizon: int
    saved: Settings
    settings: dict[str, Any]


def find_earlier_runs(
    root: Path, planned: Sequence[Path], cells: Sequence[Cell], settings: Mapping[Path, Settings]
) -> dict[Path, Path]:
    """Where the cells that have no run in their own folder have one, by their own folder.

    `planned` has the folder of every cell, and `cells` are those whose `settings` are known.
    """
    started = {path.parent.relative_to(root) for path in root.rglob(CONFIG)}
    spare = {folder for folder in started - set(planned) if (root / folder / NAMES).exists()}
    found: dict[Path, Path] = {}
    for name in planned:
        if name not in started and (folder := _read_pointer(root, name)) in spare:
            spare.remove(folder)
            found[name] = folder
    new = [cell for cell in cells if cell.folder not in started and cell.folder not in found]
    runs = []
    for folder in sorted(spare) if new else ():
        with contextlib.suppress(InputError, KeyError):  # a damaged run is no cell's run
            horizon = RunFolder(root / folder).record()["horizon"]
            saved = RunFolder(root / folder).settings()
            runs.append(
                _SpareRun(
                    folder, read_variant(root / folder), horizon, saved, _comparable(saved, horizon)
                )
            )
    for cell in new:
        stated = merge(cell.assignments)
        given = {".".join(one.key.split(".")[:2]) for one in cell.assignments}
        for run in sorted(runs, key=lambda run: run.variant != cell.variant):
            wanted = with_former_defaults(settings[cell.folder], stated, run.saved)
            if _agree(run.settings, _comparable(wanted, run.horizon), given):
                found[cell.folder] = run.folder
                runs.remove(run)
                break
    return found


def keep_earlier_runs(root: Path, cells: Sequence[Cell], earlier: Mapping[Path, Path]) -> None:
    """Tie each cell to its run, whose settings may then change, and give the run its variant."""
    for cell in cells:
        folder = earlier.get(cell.folder, cell.folder)
        if folder != cell.folder and _read_pointer(root, cell.folder) != folder:
            with atomic_write(root / cell.folder.with_suffix(_POINTER_SUFFIX)) as file:
                file.write(os.fsencode(folder.as_posix()) + b"\n")
        if (root / folder / NAMES).exists() and read_variant(root / folder) != cell.variant:
            write_variant(root / folder, cell.variant)


def _read_pointer(root: Path, name: Path) -> Path | None:
    try:
        return Path(os.fsdecode((root / name.with_suffix(_POINTER_SUFFIX)).read_bytes().strip()))
    except OSError:
        return None


def _comparable(settings: Settings, horizon: int) -> dict[str, Any]:
    """Every setting, by dotted key. Any of them may be what sets two cells apart."""
    settings = with_horizon(settings, horizon)
    return {
        **{f"{part}.{k}": v for part in ("trainer", "data") for k, v in settings[part].items()},
        **learning_settings(settings),
        **scoring_settings(settings),
    }


def _agree(saved: dict[str, Any], wanted: dict[str, Any], given: set[str]) -> bool:
    """A setting that is newer than the run counts only if the study gives it a value."""
    is_equal = all(wanted.get(key, value) == value for key, value in saved.items())
    return is_equal and given & wanted.keys() <= saved.keys()
