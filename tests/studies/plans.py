"""Tiny studies, and where their cells run."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import yaml
from lightning.pytorch import Callback

from lightning_rl import InputError, RunError
from lightning_rl.studies import cell, cell_process, executors

TINY = {
    "model": "A2C",
    "model.net_arch": [8],
    "data": {"env": "CartPole-v1", "eval_episodes": 1},
    "trainer": {"max_steps": 3000, "val_check_interval": 250},
}
BRIEF = {
    "model": "A2C",
    "model.net_arch": [4],
    "data": {"env": "CartPole-v1", "eval_episodes": 1, "max_episode_steps": 5},
    "trainer": {"max_steps": 20, "val_check_interval": 5},
}
STOPPED_ONCE = {**BRIEF, "trainer.callbacks": [{"class_path": f"{__file__}:StopOnce"}]}


class StopOnce(Callback):
    """Raises SIGTERM halfway through a brief run whose folder is named in the file `stop`."""

    def on_train_batch_end(self, trainer, *_):
        order = Path("stop")
        if (
            trainer.global_step == 10
            and order.exists()
            and trainer.run_dir.match(order.read_text())
        ):
            order.unlink()
            signal.raise_signal(signal.SIGTERM)


class InProcess(executors.Executor):
    """Trains each cell at once, without the seconds that a new process needs for its imports."""

    def __init__(self, jobs):
        self.jobs, self.statuses = jobs, {}

    def start(self, folder, threads):
        self.statuses[folder] = 0
        try:
            cell.run_cell(folder)
        except (InputError, RunError) as error:
            (folder / cell_process.LOG).write_text(f"error: {error}")
            self.statuses[folder] = 1

    def status(self, folder):
        return self.statuses.pop(folder)

    def close(self):
        pass


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def written(**config):
    Path("study.yaml").write_text(yaml.safe_dump({"set": TINY, **config}, sort_keys=False))
    return ["--config", "study.yaml", "--output"]


def cell_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            log = Path(os.readlink(f"/proc/{process.pid}/fd/1"))
            if log.name == "cell.log" and log.is_relative_to(Path.cwd()):
                found.append(process)
    return found
