"""What `fit --data.env` alone reaches: `python -m benchmarks.first_try OUTPUT [TASK ...]`.

The rules were chosen on `TUNED`, with other seeds. Any other task gets one run of 200k steps, and
then each default of Stable-Baselines3 gets the same wall time. It needs `gymnasium[box2d]`.
"""

import sys
import time
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import stable_baselines3 as sb3
import torch

from benchmarks.offline import SEEDS, fit
from lightning_rl import evaluate, load_policy
from lightning_rl.storage.tables import EVALUATIONS, read_columns

TUNED = (
    *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3", "Pendulum-v1"),
    *("MountainCarContinuous-v0", "BipedalWalker-v3", "Hopper-v5"),
)
UNSEEN = ("InvertedDoublePendulum-v5", "Reacher-v5", "Taxi-v4")
_EPISODES = 100


def ours(output: Path, task: str, seed: int, *settings: str) -> tuple[float, float]:
    """The best policy's return, and the run's seconds."""
    run = fit(output / task, seed, f"--data.env={task}", *settings)
    score = evaluate(load_policy(run), task, _EPISODES, seed=seed).mean_reward
    return score, read_columns(run / EVALUATIONS)["seconds"][-1]


def theirs(name: str, task: str, seconds: float) -> float:
    """The return of its last policy."""
    model, deadline = getattr(sb3, name)("MlpPolicy", task, seed=0), time.monotonic() + seconds
    model.learn(200_000 if name == "DQN" else 10**9, lambda *_: time.monotonic() < deadline)
    return evaluate(model, task, _EPISODES).mean_reward


def main(output: Path, tasks: list[str]) -> None:
    """Print a row for each task."""
    torch.set_num_threads(1)
    for task in tasks or (*TUNED, *UNSEEN):
        if task in TUNED:
            scores, times = zip(*(ours(output, task, seed) for seed in SEEDS), strict=True)
            space = gym.make(task).action_space
            space.seed(0)
            chance = evaluate(lambda _, space=space: space.sample(), task, _EPISODES).mean_reward
            cells = [f"{max(times) / 60:.1f}", f"{chance:,.0f}", f"{fmean(scores):,.0f}"]
            cells.append("; ".join(f"{score:,.0f}" for score in scores))
        else:
            score, seconds = ours(output, task, 0, "--trainer.max_steps=200_000")
            other = "SAC" if isinstance(gym.make(task).action_space, gym.spaces.Box) else "DQN"
            peers = [theirs(name, task, seconds) for name in ("PPO", other)]
            cells = [f"{x:,.1f}" for x in (seconds / 60, score, *peers)]
        print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
