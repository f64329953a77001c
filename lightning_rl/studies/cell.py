"""A cell's files, and its program: `python -m lightning_rl.studies.cell FOLDER`."""

import json
import os
import sys
from pathlib import Path

import psutil

from lightning_rl.config import merging
from lightning_rl.config.config_file import dump_yaml
from lightning_rl.errors import InputError, RunError
from lightning_rl.storage.atomic import write_text
from lightning_rl.storage.run_folder import FORMAT, RunFolder, lock_folder, refuse_links_out
from lightning_rl.studies.cell_process import LOG, stop_after
from lightning_rl.studies.plan import Cell

SETTINGS = "cell.yaml"
NAMES = "cell.json"
_HANDOVER_SECONDS = 120


def write_cell(cell: Cell, folder: Path) -> None:
    """Put into a cell's folder all that a worker needs."""
    refuse_links_out(folder)
    write_text(folder / SETTINGS, dump_yaml(merging.merge(cell.assignments)))
    write_variant(folder, cell.variant)


def write_variant(folder: Path, variant: str | None) -> None:
    """Record the name that legends give this run."""
    write_text(folder / NAMES, json.dumps({"format": FORMAT, "variant": variant}) + "\n")


def read_variant(folder: Path) -> str | None:
    """The name that legends give this run, if it is a cell of a variant."""
    try:
        return json.loads((folder / NAMES).read_text(encoding="utf-8"))["variant"]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / NAMES} is damaged. Delete it to go on.") from error


def has_failed(folder: Path, status: int) -> bool:
    """Whether a cell's process ended in any way but at the run's end or its `max_time`."""
    return bool(status) or RunFolder(folder).record().get("status") not in ("finished", "stopped")


def failure_of(folder: Path, status: int) -> str:
    """Why a cell `has_failed`."""
    if not status:
        return f"Its process ended before the run did, as after os._exit(0). See {folder / LOG}"
    log = folder / LOG
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    cause = lines[-1] if lines and status > 0 else f"killed (status {status})"
    return f"{cause.removeprefix('error: ')[:300]} See {log}"


def run_cell(folder: Path) -> None:
    """Train the cell in this process."""
    # The process that had this cell before may still be saving it.
    if _is_first_rank():
        lock_folder(folder, "run_dir", _HANDOVER_SECONDS).release()

    from lightning_rl.training.command_line import Job

    Job([*merging.from_file(folder / SETTINGS), merging.Assignment("run_dir", str(folder))]).fit()


def _is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


if __name__ == "__main__":
    if not _is_first_rank():
        stop_after(psutil.Process(os.getppid()).wait)
    try:
        run_cell(Path(sys.argv[1]))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
