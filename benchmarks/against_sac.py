"""FlashSAC's CPU size against a default SAC, on one thread: `python -m benchmarks.against_sac`.

Without an argument, it compares what a step costs, in alternating windows. Given run folders of
FlashSAC, it trains SAC in each one's environment for as long as that run took, and scores both.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.cases import Case
from benchmarks.offline import command
from benchmarks.results import validate
from benchmarks.speed import Contender
from lightning_rl.config import presets
from lightning_rl.config.config_file import read_config
from lightning_rl.storage.run_folder import BEST, CONFIG, RunFolder
from lightning_rl.storage.tables import EVALUATIONS, read_columns

TASKS = ("Walker2d", "Humanoid")
"""One with a small observation, and one with a large one."""

_SHARED = ("env", "env_kwargs", "eval_episodes")


def step_cost(task: str, rounds: int = 5, seconds: float = 2) -> str:
    """The milliseconds of a step with its update, and the ratio between neighbouring windows."""
    preset = read_config(presets.FOLDER / f"flashsac_{task.lower()}.yaml")
    settings, data = preset["model"]["init_args"], preset["data"]
    widths = settings.pop("net_arch")
    cases = (
        Case("FlashSAC", data["env"], settings, widths, data["num_envs"]),
        Case("SAC", data["env"], {"learning_starts": 1_000}, [256, 256]),
    )
    with tempfile.TemporaryDirectory() as folder:
        pair = [Contender("ours", json.dumps(asdict(case)), folder) for case in cases]
        windows = [[1e3 / run.window(seconds, 1) for run in pair] for _ in range(rounds + 1)][1:]
        for run in pair:
            run.close()
    flash, sac = (median(column) for column in zip(*windows, strict=True))
    ratios = [ours / theirs for ours, theirs in windows]
    return (
        f"{task}: FlashSAC {flash:.1f} ms, SAC {sac:.1f} ms, "
        f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def same_time(run: Path, output: Path) -> str:
    """Both best policies, after the wall time of `run`."""
    if RunFolder(run).record()["status"] != "finished":
        sys.exit(f"{run} has not finished, so its time is not known.")
    settings = read_config(run / CONFIG)
    env, seed = settings["data"]["env"], settings["seed_everything"]
    seconds = math.ceil(read_columns(run / EVALUATIONS)["seconds"][-1])
    rival = output / env / f"seed_{seed}"
    if not rival.exists():
        words = [f"--data.{key}={json.dumps(settings['data'][key])}" for key in _SHARED]
        words += [f"--seed_everything={seed}", f"--trainer.max_time={seconds}"]
        words += ["--data.normalize_obs=false", "--data.normalize_reward=false"]  # as published
        command("fit", "--model=SAC", *words, "--trainer.threads=1", f"--run_dir={rival}")
    flash, sac = (validate(folder / BEST, env)["mean_reward"] for folder in (run, rival))
    steps = RunFolder(rival).record()["step"]
    return f"{env}, {seconds} s: FlashSAC {flash:,.0f}, SAC {sac:,.0f} after {steps:,} steps"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="finished runs from this machine")
    parser.add_argument("--output", type=Path, default="out/same_time", help="for SAC's runs")
    arguments = parser.parse_args()
    lines = (same_time(run, arguments.output) for run in arguments.runs)
    for line in lines if arguments.runs else map(step_cost, TASKS):
        print(line, flush=True)
