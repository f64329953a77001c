"""Every form of `data.env`, and what a broken one is told."""

import functools
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from lightning_rl import EnvDataModule, InputError, evaluate
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from tests.runs import TOYS, small, train
from tests.toys import Constant, Counter, Toy


@pytest.mark.parametrize("vectorization", ["sync", pytest.param("async", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "env",
    ["Steady-v0", "tests.toys:Constant", f"{TOYS}:Constant", Constant, lambda **kw: Constant(**kw)],
    ids=range(5),
)
def test_each_form_takes_arguments_wrappers_and_its_own_evaluation_settings(
    env, vectorization, monkeypatch
):
    spec = gym.envs.registration.EnvSpec("Steady-v0", Constant)
    monkeypatch.setitem(gym.registry, "Steady-v0", spec)
    halved = {"class_path": "ClipReward", "init_args": {"max_reward": 0.5}}
    data = {"env_kwargs": {"terminates": True}, "eval_env_kwargs": {"terminates": False}}
    data |= {"wrappers": [halved], "eval_episodes": 1, "vectorization": vectorization}
    model = small("A2C")
    trainer = train(model, env, 10, data)
    assert (trainer.run_logger.mean_reward, model.scores.rewards) == (0.5, [2.5])


def test_a_lone_instance_is_never_copied_or_closed(capsys):
    class Robot(Counter):
        def close(self):
            raise AssertionError("closed")

    robot, model = Robot(), small("A2C")
    train(model, robot, 10, {"eval_episodes": 2})
    assert robot.t == 1 and model.scores is None
    assert "Evaluation is off" in capsys.readouterr().err
    train(model, robot, 10, {"eval_episodes": 2, "eval_env": Constant()})
    assert model.scores.rewards == [5, 5]
    with pytest.raises(InputError, match="never copied"):
        EnvDataModule(robot, num_envs=2)


@pytest.mark.slow
def test_a_class_typed_into_a_notebook_runs_in_workers_that_import_no_torch():
    typed = """
import sys, gymnasium as gym, lightning_rl as rl
class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action): return 1, float("torch" in sys.modules), True, False, {}
model, data = rl.A2C(), rl.EnvDataModule(Mine, num_envs=2, vectorization="async", eval_episodes=2)
rl.Trainer(max_steps=20).fit(model, data)
print(model.scores.rewards)
"""
    assert subprocess.check_output([sys.executable, "-"], input=typed, text=True) == "[0.0, 0.0]\n"


def broken(**members):
    return type("Broken", (Toy,), members)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (type("Old", (), {"step": None}), "not a gymnasium.Env. That is the old Gym API"),
        (broken(reset=lambda self: 0), "takes no `seed` argument. That is the old Gym API"),
        (broken(reset=lambda self, **_: np.zeros(1)), r"did not return \(observation, info\)"),
        (broken(step=lambda self, a: (np.zeros(1), 0, False, {})), "4 values instead of 5"),
        (broken(observation_space=None), "Broken.observation_space must be a space"),
        (
            broken(observe=lambda self: np.zeros(2)),
            r"shape \(2,\), but observation_space says \(1,\)",
        ),
        (broken(observe=lambda self: {"x": 1}), "does not fit observation_space"),
        (broken(pay=lambda self, a: [1, 2]), "single reward value"),
        (broken(info=lambda self: None if self.t else {}), "a dict as info"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
    ids=range(10),
)
def test_a_broken_environment_is_explained_and_leaves_no_run(env, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(small("A2C"), env, 10, run_dir="run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["Pendulum-v1", "Hopper-v5"])
def test_each_environment_renders_its_own_frames(name):
    env_config = EnvConfig.from_settings(name, pixels=True, action_repeat=2)
    pair, alone = Environments(env_config, 2), Environments(env_config)
    pair.reset(0), alone.reset(1)
    for _ in range(3):
        pushes = np.ones((2, *pair.action_space.shape), np.float32) * [[-1], [1]]
        both, one = pair.step(np.float32(pushes), 0), alone.step(np.float32(pushes[1:]), 0)
    frames = both.obs["obs"]
    assert (frames.shape, frames.dtype) == ((2, 4, 84, 84), np.uint8)
    np.testing.assert_array_equal(frames[1], one.obs["obs"][0])
    assert (frames[0] != frames[1]).any() and (frames[1, 0] != frames[1, -1]).any()
    pair.close(), alone.close()


@pytest.mark.parametrize("name", ["SAC", "TD3", "A2C", "RecurrentPPO"])
def test_colour_pixels_train_and_evaluate_applies_the_same_preprocessing(name):
    model = small(name)
    data = {"pixels": {"size": 36, "grayscale": False}, "frame_stack": 2, "action_repeat": 50}
    train(model, "Pendulum-v1", 22, data)
    assert model.policy.observation_space.shape == (2, 36, 36, 3)
    assert evaluate(model.policy, "Pendulum-v1", 1).lengths == [4]


def test_without_opengl_the_error_names_the_package():
    script = (
        "import ctypes.util; ctypes.util.find_library = lambda name: None\n"
        "from lightning_rl.envs.config import EnvConfig\n"
        "EnvConfig.from_settings('Hopper-v5', pixels=True).build().reset()"
    )
    clean = {key: value for key, value in os.environ.items() if "GL" not in key}
    run = functools.partial(subprocess.run, capture_output=True, text=True, env=clean)
    assert "apt-get install libosmesa6" in run([sys.executable, "-c", script]).stderr


def test_a_stock_simulator_builds_without_advice_that_the_user_cannot_follow(capfd, tmp_path):
    EnvDataModule("HalfCheetah-v5").make_env()
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_another_environment_for_evaluation_gets_only_its_own_arguments():
    data = {"env_kwargs": {"terminates": True}, "eval_env": lambda: Constant(), "eval_episodes": 1}
    model = small("A2C")
    train(model, Constant, 10, data)
    assert model.scores.rewards == [5]
