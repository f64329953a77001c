"""How memory and time grow: `python -m benchmarks.scaling NAME`.

NAME is `replay`, `long_run`, `side_by_side`, `report`, `dataset` or `table`. Memory figures need
Linux.
"""

import importlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from lightning.pytorch import Callback

from lightning_rl import BC, DQN, SAC, EnvDataModule, EnvSpec, ReBRAC, Trainer, report
from lightning_rl.datasets import open_dataset
from lightning_rl.datasets.minari_files import RecordedEpisode, minari_writer
from lightning_rl.envs.spaces import SINGLE


def memory(field: str) -> int:
    """This process's resident bytes: `VmRSS` now, or `VmHWM` at their peak."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


class Marks(Callback):
    """Notes the time and the memory every `interval` steps, and restarts the peak there."""

    def __init__(self, interval: int) -> None:
        self.interval = interval
        self.marks: list[tuple[float, int]] = []

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step % self.interval == 0:
            self.marks.append((time.perf_counter(), memory("VmRSS")))
            Path("/proc/self/clear_refs").write_text("5")


def replay(folder: Path) -> None:
    """Fill a replay with random Pong, and save all of it at once."""
    steps, marks = 60_000, Marks(1000)
    trainer = Trainer(max_steps=steps, val_check_interval=steps, run_dir=folder, callbacks=[marks])
    model = DQN(buffer_size=steps, learning_starts=steps)
    trainer.fit(model, EnvDataModule("ALE/Pong-v5", eval_episodes=0))
    first, full = marks.marks[0][1], marks.marks[-1][1]
    per_step = (full - first) / (steps - marks.interval)
    on_disk = sum(path.stat().st_size for path in folder.glob("last.replay/*")) / steps
    print(f"Atari replay: {per_step:,.0f} bytes for each step in memory, {on_disk:,.0f} on disk")
    print(f"Peak during the save: {(memory('VmHWM') - full) / (per_step * steps):.1%} above that")


def long_run(folder: Path) -> None:
    """Compare the first tenth of a run after its replay is full with the last, saves included."""
    tenth, marks = 5000, Marks(5000)
    model = SAC(net_arch=[32, 32], batch_size=64, buffer_size=tenth)
    trainer = Trainer(
        max_steps=11 * tenth, val_check_interval=2500, run_dir=folder, callbacks=[marks]
    )
    trainer.fit(model, EnvDataModule("Pendulum-v1", eval_episodes=2))
    times, sizes = np.transpose(marks.marks)
    print("Microseconds for each step, by tenth:", *np.round(np.diff(times) / tenth * 1e6))
    print("Resident megabytes, by tenth:", *np.round(sizes[1:] / 1e6, 1))


def side_by_side(folder: Path) -> None:
    """Time SAC alone, and two runs at once, all with the default threads."""

    def speeds(*names: str) -> list[int]:
        command = [sys.executable, "-m", "lightning_rl", "fit", "--config", "sac_pendulum.yaml"]
        command += ["--trainer.max_steps=4000", "--trainer.compile=true", "--data.eval_episodes=0"]
        runs = [subprocess.Popen([*command, f"--run_dir={folder / name}"]) for name in names]
        assert not any(run.wait() for run in runs)
        rows = [np.loadtxt(folder / n / "episodes.csv", delimiter=",", skiprows=1) for n in names]
        return [round((row[-3, 0] - row[8, 0]) / (row[-3, 3] - row[8, 3])) for row in rows]

    alone, together = speeds("alone"), speeds("one", "other")
    print(f"Steps per second: {alone[0]} alone, {together[0]} and {together[1]} side by side")


def many_runs(folder: Path) -> None:
    """Time a report over 100 runs and over 1,000."""
    source = folder / "source"
    trainer = Trainer(
        max_steps=500, val_check_interval=5, run_dir=source, enable_checkpointing=False
    )
    trainer.fit(SAC(buffer_size=500), EnvDataModule("Pendulum-v1", max_episode_steps=5))
    seconds = {}
    for count in (1, 100, 1000):  # the first only warms up the imports
        for seed in range(count):
            copy = shutil.copytree(source, folder / str(count) / str(seed))
            config = (
                (copy / "config.yaml").read_text().replace("gamma: 0.99", f"gamma: 0.{seed % 5}")
            )
            (copy / "config.yaml").write_text(
                config.replace("everything: 0", f"everything: {seed}")
            )
        began = time.perf_counter()
        report(folder / str(count), folder / "figures")
        seconds[count] = time.perf_counter() - began
    print(f"Report: {seconds[100]:.1f} s for 100 runs, {seconds[1000]:.1f} s for 1,000")


def dataset(folder: Path) -> None:
    """Reading and checking episodes of 500 steps in Hopper's shapes, in both formats."""
    model, rng = BC(), np.random.default_rng(0)
    spaces = (Box(-np.inf, np.inf, (11,)), Box(-1, 1, (3,)))
    model.ensure_built(EnvSpec(*spaces))
    for episodes in (2, 200, 2000):  # the first only warms up the imports
        obs = rng.standard_normal((episodes, 501, 11), np.float32)
        action, reward = np.zeros((episodes, 500, 3), np.float32), np.zeros((episodes, 500))
        paths = (folder / f"minari_{episodes}", folder / f"{episodes}.npz")
        with minari_writer(paths[0], spaces, None, EnvSpec(*spaces)) as append:
            rows = zip(obs, action, reward, strict=True)
            append([RecordedEpisode(0, {SINGLE: o}, {SINGLE: a}, r, False) for o, a, r in rows])
        columns: Any = {
            "observations": obs[:, :-1],
            "next_observations": obs[:, 1:],
            "actions": action,
        }
        columns |= {
            "rewards": reward,
            "terminations": reward,
            "truncations": reward + np.eye(500)[-1],
        }
        flat: Any = {name: np.concatenate(x) for name, x in columns.items()}
        np.savez(paths[1], **flat)
        for path in paths:
            began = time.perf_counter()
            model.feed.open(None, open_dataset(path), model.device, speaks=False)
            print(f"{path.name}: {episodes * 500:,} steps in {time.perf_counter() - began:.2f} s")


def table(folder: Path, rows: int = 10_000_000, piece: int = 100_000) -> None:
    """A CSV file of a date and five readings of six digits, with one row in 10,000 incomplete."""
    rng, path = np.random.default_rng(0), folder / "log.csv"
    cells = rng.uniform(0, 100, (piece, 5)).round(4).astype(str)
    cells[::10_000, 0] = "Bad"
    tails = [",".join(row) for row in cells.tolist()]
    with path.open("w") as file:
        file.write("time,a,b,c,valve,profit\n")
        for first in range(0, rows, piece):
            times = (np.datetime64("2026-01-01T00:00:00") + np.arange(first, first + piece)).astype(
                str
            )
            file.writelines(f"{t},{tail}\n" for t, tail in zip(times.tolist(), tails, strict=True))
    columns = {"observations": ["a", "b", "c"], "actions": ["valve"], "reward": "profit"}
    data = EnvDataModule(
        dataset={"path": path, "time": "time", "action_bounds": [0, 100], **columns}
    )
    importlib.import_module("pandas")
    Path("/proc/self/clear_refs").write_text("5")
    model, before, began = ReBRAC(), memory("VmRSS"), time.perf_counter()
    model.ensure_built(data.open(0, collects=False))
    model.feed.open(None, data.source, model.device, speaks=True)
    seconds, peak = time.perf_counter() - began, memory("VmHWM") - before
    ratio = peak / (rows * 6 * 4)
    print(f"{rows:,} rows in {seconds:.0f} s, and {ratio:.1f} times their size as float32")


if __name__ == "__main__":
    known = {
        "replay": replay,
        "long_run": long_run,
        "side_by_side": side_by_side,
        "report": many_runs,
        "dataset": dataset,
        "table": table,
    }
    if len(sys.argv) != 2 or sys.argv[1] not in known:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        known[sys.argv[1]](Path(scratch))
