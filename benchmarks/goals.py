"""SAC with hindsight replay on FetchReach, against SB3's: `python -m benchmarks.goals`.

It needs Gymnasium-Robotics, whose Fetch tasks need an older MuJoCo. In a virtual environment of
its own: `pip install ".[bench]" gymnasium-robotics mujoco==3.2.7`.
"""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch import Callback
from stable_baselines3 import SAC as PeerSAC
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from lightning_rl import SAC, EnvDataModule, Trainer

TASK, STEPS, EPISODES = "gymnasium_robotics:FetchReach-v4", 6_000, 100
WIDTHS = [64, 64]
SETTINGS: dict[str, Any] = {"gamma": 0.95, "learning_rate": 1e-3, "learning_starts": 1000}
_TIMED_FROM = 1100  # past the warm-up and the compiler

Actor = Callable[[Any], Any]
Times = dict[int, float]


def train_ours(seed: int, times: Times) -> Actor:
    """Both libraries relabel four steps in five, with a goal from later in the episode."""

    class Timing(Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            times[trainer.global_step] = time.perf_counter()

    model = SAC(net_arch=WIDTHS, hindsight=True, **SETTINGS)
    data = EnvDataModule(TASK, normalize_reward=False, eval_episodes=0)
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False}
        options |= {"seed": seed, "compile": True, "callbacks": [Timing()]}
        Trainer(max_steps=STEPS, run_dir=folder, **options).fit(model, data)
    return lambda obs: model.policy.predict(obs)[0]


def train_sb3(seed: int, times: Times) -> Actor:
    """On one thread, like ours."""

    class Timing(BaseCallback):
        def _on_step(self) -> bool:
            times[self.num_timesteps] = time.perf_counter()
            return True

    torch.set_num_threads(1)
    env = VecNormalize(DummyVecEnv([lambda: gym.make(TASK)]), norm_reward=False)
    options: dict[str, Any] = {"policy_kwargs": {"net_arch": WIDTHS}, "seed": seed, **SETTINGS}
    model = PeerSAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **options)
    model.learn(STEPS, Timing())
    return lambda obs: model.predict(env.normalize_obs(obs), deterministic=True)[0]


def score(act: Actor) -> tuple[float, float]:
    """The success rate and the mean return, on the same episodes for every policy."""
    env, successes, total = gym.make(TASK), 0.0, 0.0
    for episode in range(EPISODES):
        (obs, info), done = env.reset(seed=10_000 + episode), False
        while not done:
            obs, reward, terminated, truncated, info = env.step(act(obs))
            total, done = total + float(reward), terminated or truncated
        successes += info["is_success"]
    return successes / EPISODES, total / EPISODES


def main() -> None:
    """Print a Markdown table. The libraries take turns, seed by seed."""
    print("| Seed | Library | Success | Return | Steps/s |\n|--:|---|--:|--:|--:|", flush=True)
    for seed in range(3):
        for name, train in (("lightning_rl", train_ours), ("Stable-Baselines3", train_sb3)):
            times: Times = {}
            success, mean = score(train(seed, times))
            speed = (STEPS - _TIMED_FROM) / (times[STEPS] - times[_TIMED_FROM])
            print(f"| {seed} | {name} | {success:.2f} | {mean:.1f} | {speed:.0f} |", flush=True)


if __name__ == "__main__":
    main()
