"""A limit against fixed penalties: `python -m benchmarks.constraints OUTPUT [PPO] [SAC]`.

HalfCheetah's cost is its squared speed, and the limit a root mean square of 2 m/s.
"""

import sys
from pathlib import Path
from typing import Any

import gymnasium as gym

from benchmarks.offline import fit
from lightning_rl import evaluate, load_policy

LIMIT, PENALTIES = 4_000, (0.1, 0.3, 1.0)
LEARNERS = {
    "PPO": ("--config=ppo_halfcheetah.yaml", "--trainer.max_steps=400_000"),
    "SAC": (
        *("--config=sac_halfcheetah.yaml", "--trainer.max_steps=80_000"),
        *("--model.learning_rate={start: 1e-3, end: 0}", "--model.batch_size=128"),
        *("--model.train_freq=4", "--model.gradient_steps=8", "--trainer.val_check_interval=8000"),
    ),
}


class Cheetah(gym.Wrapper[Any, Any, Any, Any]):
    """Reports the cost, and takes `penalty` times it off the reward."""

    def __init__(self, penalty: float = 0.0) -> None:
        super().__init__(gym.make("HalfCheetah-v5"))
        self.penalty = penalty

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        cost = info["x_velocity"] ** 2
        return obs, float(reward) - self.penalty * cost, terminated, truncated, {"cost": cost}


def main(output: Path, learners: list[str]) -> None:
    """Print a row for each run's last policy."""
    ways = {"limit": f"--model.constraints.cost={LIMIT}"}
    ways |= {f"penalty {x:g}": f"--data.env_kwargs.penalty={x}" for x in PENALTIES}
    for learner in learners or LEARNERS:
        for way, flag in ways.items():
            settings = (*LEARNERS[learner], "--data.env=benchmarks.constraints:Cheetah", flag)
            run = fit(output / learner / way, 0, *settings, "--data.eval_episodes=2")
            scores = evaluate(load_policy(run / "last.ckpt"), Cheetah, 20, log_info=["cost"])
            cost = scores.summary()["cost_sum"]
            print(f"| {learner} | {way} | {scores.mean_reward:,.0f} | {cost:,.0f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
