"""Scheduled attributes, and a callback's own changes to the environments."""

import gymnasium as gym
import numpy as np
import pytest
from lightning.pytorch import Callback

from lightning_rl import EnvDataModule, InputError
from lightning_rl.config.config_file import read_config
from tests.goal_toys import Points
from tests.parts import SignalAt
from tests.runs import assert_same_run, scalars, small, train
from tests.toys import Levels

RISING = {"start": 0, "end": 8}


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action(trainer.datamodule)


@pytest.mark.parametrize(
    ("env", "data"),
    [
        (Levels, {"num_envs": 2, "wrappers": ["RecordEpisodeStatistics"]}),
        (Levels, {"num_envs": 2, "num_workers": 2}),
        (lambda: gym.vector.SyncVectorEnv([Levels] * 2, autoreset_mode="SameStep"), {}),
    ],
    ids=["wrapped", "workers", "vector"],
)
def test_training_follows_the_schedule_and_evaluation_keeps_its_own_value(env, data):
    model = small("SAC")
    trainer = train(model, env, 8, {**data, "curriculum": {"level": RISING}, "eval_episodes": 1})
    assert model.replay[:].reward.tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    assert model.scores.mean_reward == -model.scores.lengths[0]
    assert read_config(trainer.run_dir / "config.yaml")["data"]["curriculum"]["level"]["steps"] == 8


def test_an_evaluation_that_borrows_a_tensor_environment_gets_its_own_value():
    data = {"num_envs": 2, "eval_episodes": 2, "log_info": ["speed"]}
    data["curriculum"] = {"speed": {"start": 0.25, "end": 0.5, "steps": 10}}
    found = scalars(train(small("A2C"), Points, 20, data, val_check_interval=10).run_dir)
    assert found["info/speed"] == [(10, 0.25), (20, 0.5)]
    assert found["eval/speed"] == [(10, 1), (20, 1)]


@pytest.mark.parametrize("workers", [None, 2])
def test_a_callback_reads_sets_and_calls_through_wrappers_and_workers(workers):
    def rule(data):
        data.set_attr("level", 3)
        data.set_attr("cfg.terrain.height", [1, 2])
        seen.extend([data.call("scaled", 2, offset=1), data.get_attr("cfg.terrain.height")])
        seen.append(data.call("scaled", 2, evaluation=True))
        with pytest.raises(InputError, match=r"no attribute 'levl'\. Did you mean level"):
            data.set_attr("levl", 1)

    seen, data = (
        [],
        {"num_envs": 2, "num_workers": workers, "wrappers": ["RecordEpisodeStatistics"]},
    )
    train(small("SAC"), Levels, 4, {**data, "eval_episodes": 1}, callbacks=[At(2, rule)])
    assert seen == [[7, 7], [[1, 2], [1, 2]], [-2]]
    with pytest.raises(InputError, match="reach them from a callback"):
        EnvDataModule(Levels).get_attr("level")


@pytest.mark.parametrize(
    ("env", "data", "own"),
    [
        ("Pendulum-v1", {"curriculum": {"g": {"start": 2, "end": 12, "every": 8}}}, "m"),
        ("lightning_rl:Arm", {"curriculum": {"randomization": {"start": 0, "end": 1}}}, "load"),
    ],
    ids=["replayed", "state_dict"],
)
def test_a_resume_in_mid_episode_is_exact_with_a_schedule_and_a_callbacks_value(env, data, own):
    def change(data):
        data.set_attr(own, 0.4)
        data.set_attr(own, 0.3, evaluation=True)

    def run(folder, *callbacks):
        settings = {**data, "eval_episodes": 1, "max_episode_steps": 25}
        options = {"callbacks": [At(30, change), *callbacks], "val_check_interval": 40}
        train(small("SAC"), env, 80, settings, run_dir=folder, **options)

    run("whole")
    for step in (37, 61):
        with pytest.raises(SystemExit):
            run("parts", SignalAt(step))
    run("parts")
    assert_same_run("whole", "parts")


def test_a_value_survives_a_resume_with_new_episodes_and_a_dropped_schedule_does_not():
    data, seen = {"curriculum": {"limit": 7}}, []
    change = At(2, lambda data: data.set_attr("level", np.float32(5)))
    train(small("SAC"), Levels, 4, data, run_dir="run", callbacks=[change])
    look = At(5, lambda data: seen.extend(data.get_attr("level") + data.get_attr("limit")))
    train(small("SAC"), Levels, 8, {"curriculum": None}, ckpt_path="run", callbacks=[look])
    assert seen == [5, Levels.limit]


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        ({"levl": RISING}, "data.curriculum.levl: .* no attribute 'levl'. Did you mean level"),
        ({"cfg.terrain.hight": 1}, "Did you mean height"),
        ({"cfg.__class__": 1}, "no attribute"),
        ({"scaled": 1}, "is a method"),
        ({"level": {"start": 0}}, "data.curriculum.level.end"),
        (["level"], "expected attributes with their schedules"),
    ],
)
def test_a_curriculum_that_cannot_apply_is_refused_at_once(curriculum, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(small("SAC"), Levels, 4, {"curriculum": curriculum})
    assert not list(tmp_path.iterdir())
