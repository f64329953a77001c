"""Environments in workers against the same in process: `python -m benchmarks.workers`.

Both stay alive, and take random steps in alternating windows.
"""

import argparse
import contextlib
import time
from statistics import median

import numpy as np

from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.machine import usable_cores

CASES = ["Humanoid-v5:16", "Hopper-v5:16", "Hopper-v5:4", "Ant-v5:4", "Walker2d-v5:8"]
CASES += ["HalfCheetah-v5:16", "ALE/Pong-v5:8", "CartPole-v1:8"]


def steps_per_second(envs: Environments, seconds: float) -> float:
    """Over one window."""
    actions = [np.array([envs.action_space.sample() for _ in range(envs.count)]) for _ in range(9)]
    began, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        envs.step(actions[steps % len(actions)], 0)
        steps += 1
    return steps * envs.count / elapsed


def measure(name: str, count: int, rounds: int) -> None:
    """Print one row."""
    config, cores = EnvConfig.from_settings(name), usable_cores()
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(contextlib.closing(Environments(config, count, workers)))
            for workers in (0, cores)
        ]
        for envs in both:
            envs.reset(0)
        rates = [[steps_per_second(envs, 0.3) for envs in both] for _ in range(rounds)]
    ratios = [pooled / alone for alone, pooled in rates]
    cost = 1e6 / median(alone for alone, _ in rates)
    ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {count} x {name} | {cost:,.0f} | {ratio} |", flush=True)


def main() -> None:
    """Measure the chosen cases, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="each as ID:COUNT")
    parser.add_argument("--rounds", type=int, default=15, help="windows for each side")
    arguments = parser.parse_args()
    print("| Environments | µs for a step in process | Speed in workers, over that |")
    print("|---|--:|--:|")
    for case in arguments.cases:
        name, _, count = case.rpartition(":")
        measure(name, int(count), arguments.rounds)


if __name__ == "__main__":
    main()
