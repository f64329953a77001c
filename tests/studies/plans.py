"""A tiny study, and finding its processes."""

import contextlib
from pathlib import Path

import psutil
import yaml

TINY = {
    "model": "A2C",
    "model.net_arch": [8],
    "data": {"env": "CartPole-v1", "eval_episodes": 1},
    "trainer": {"max_steps": 3000, "val_check_interval": 250},
}


def written(**config):
    Path("study.yaml").write_text(yaml.safe_dump({"set": TINY, **config}))
    return ["--config", "study.yaml", "--output"]


def cell_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if (
                "lightning_rl.studies.cell" in process.cmdline()
                and str(Path.cwd()) in f"{process.cwd()} {process.cmdline()}"
            ):
                found.append(process)
    return found
