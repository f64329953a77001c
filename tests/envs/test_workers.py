"""What an environment can do in the trainer's process, it can do in a worker."""

import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest

from lightning_rl import EnvDataModule, InputError, RunError
from lightning_rl.data import data_module
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from tests.runs import assert_same_run, small, train
from tests.toys import Counter, Toy

PUSH = np.zeros((3, 1), np.float32)


def in_workers(env, count=1, workers=1, **options):
    return contextlib.closing(Environments(EnvConfig.from_settings(env), count, workers, **options))


def rewards(envs):
    return [envs.step(PUSH[: envs.count], 0).reward.tolist() for _ in range(2)]


def gambler():
    class Gambler(Toy):
        """Draws from the global generators, when it is built and at each step."""

        def __init__(self):
            self.stake = np.random.random()

        def pay(self, action):
            return self.stake + np.random.randn() + random.random()

        def state_dict(self):
            return {"t": self.t}

        def load_state_dict(self, state):
            self.t = state["t"]

    return Gambler


def test_global_generators_follow_the_seed_and_the_environment_but_not_the_worker():
    runs = []
    for seed, count, workers in ((0, 3, 2), (0, 3, 1), (1, 1, 1)):
        np.random.seed(seed)
        with in_workers(gambler(), count, workers) as envs:
            envs.reset(0)
            runs.append(rewards(envs))
            saved, later = envs.state_dict(), rewards(envs)
            assert envs.restore(saved) is None and rewards(envs) == later
    assert runs[0] == runs[1]
    assert len({*np.ravel(runs[0]), *np.ravel(runs[2])}) == 8


def test_each_evaluation_in_workers_draws_the_same_numbers():
    with in_workers(gambler(), single_episode=True) as envs:
        first, other, again = [(envs.reset(seed), rewards(envs))[1] for seed in (5, 6, 5)]
    assert first == again != other


def test_ids_that_a_script_registers_are_known_in_workers():
    script = """
import gymnasium as gym, numpy as np
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 1, {}
gym.register("ByClass-v0", Mine)
gym.register("ByName-v0", "__main__:Mine")
for env in (lambda: gym.make("ByClass-v0") and gym.make("ByName-v0"), "ByName-v0", "__main__:Mine"):
    envs = Environments(EnvConfig.from_settings(env), workers=1)
    print(envs.reset(0)["obs"], end="")
    envs.close()
"""
    assert subprocess.check_output([sys.executable, "-"], input=script, text=True) == "[1]" * 3


def test_an_environment_may_start_and_stop_a_process():
    class Launcher(Toy):
        def pay(self, action):
            simulator = multiprocessing.Process(target=time.sleep, args=(600,))
            simulator.start()
            while simulator.is_alive():
                simulator.terminate()
                simulator.join(0.05)
            return -simulator.exitcode

    with in_workers(Launcher, timeout=60) as envs:
        envs.reset(0)
        assert envs.step(PUSH[:1], 0).reward.tolist() == [15]  # the number of SIGTERM


def test_an_error_in_a_workers_start_up_reaches_the_message():
    trainer = os.getpid()

    def single_seat():
        if os.getpid() != trainer:
            raise OSError("the licence is in use")
        return Counter()

    with pytest.raises(InputError, match="OSError: the licence is in use"):
        in_workers(single_seat)
    assert not multiprocessing.active_children()


def test_a_value_that_does_not_fit_is_refused_in_a_worker():
    class Shrinking(Toy):
        observation_space = gym.spaces.Box(-1, 1, (3,))

        def observe(self):
            return [0] * (1 if self.t == 2 and self.np_random_seed == 1 else 3)

    with in_workers(Shrinking, 2) as envs:
        envs.reset(0), envs.step(PUSH[:2], 2)
        with pytest.raises(
            RunError, match=r"Environment 1 returned \[0\] .* step 4: .*\(1,\).*\(3,"
        ):
            envs.step(PUSH[:2], 4)


def test_a_run_is_the_same_with_any_number_of_workers_and_resumes_with_another():
    def run(folder, steps, **data):
        data |= {"num_envs": 3, "eval_episodes": 2, "max_episode_steps": 7}
        train(small("A2C"), "Pendulum-v1", steps, data, run_dir=folder, val_check_interval=30)

    run("process", 60, vectorization="sync")
    run("workers", 30, num_workers=2), run("workers", 60, num_workers=1)
    assert_same_run("process", "workers")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "Environment 1 raised in step"),
        (lambda: os._exit(3), r"environment 1 died in step \(exit 3\)"),
        (lambda: time.sleep(600), "environment 1 hangs in step"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_worker_with_several_environments_names_the_one_that_fails(fault, message):
    class Second(Toy):
        def pay(self, action):
            return fault() if self.np_random_seed == 1 else 0.0

    with in_workers(Second, 3, timeout=1 if "hangs" in message else 60) as envs:
        envs.reset(0)
        with pytest.raises(RunError, match=message):
            envs.step(PUSH, 3)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("env", "settings", "cores", "workers"),
    [
        ("Humanoid-v5", {"num_envs": 16}, 4, 4),
        ("Humanoid-v5", {"num_envs": 16}, 2, 0),
        ("Humanoid-v5", {}, 16, 0),
        ("Hopper-v5", {"num_envs": 4}, 16, 0),
        ("CartPole-v1", {"num_envs": 64}, 16, 0),
        ("ALE/Pong-v5", {"num_envs": 64}, 16, 16),
        ("CartPole-v1", {"num_envs": 8, "vectorization": "async"}, 2, 2),
        ("CartPole-v1", {"num_envs": 8, "step_timeout": 5, "wrappers": ["ClipReward"]}, 2, 2),
        ("CartPole-v1", {"num_envs": 8, "step_timeout": 5, "wrappers": [lambda env: env]}, 2, 8),
        (Counter, {"num_envs": 8, "vectorization": "async"}, 2, 8),
        (Counter, {"num_envs": 8, "num_workers": 3}, 2, 3),
    ],
)
def test_how_many_workers_are_chosen(env, settings, cores, workers, monkeypatch):
    monkeypatch.setattr(data_module, "usable_cores", lambda: cores)
    assert EnvDataModule(env, **settings).workers == workers


def test_a_workers_environment_sees_the_callers_variables():
    class Asked(Counter):
        def safe_path(self):
            return os.environ.get("PYTHONSAFEPATH")

    with contextlib.closing(EnvDataModule(Asked, num_workers=1, eval_episodes=0)) as data:
        data.open(0)
        assert data.call("safe_path") == [None]
