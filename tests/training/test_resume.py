"""A stopped and resumed run equals an unbroken one, bit for bit."""

import functools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.wrappers import TimeAwareObservation
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import InputError
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.parts import SignalAt, Tiny
from tests.runs import (
    ALL,
    assert_identical,
    assert_same_run,
    classic,
    final_state,
    fingerprint,
    scalars,
    small,
    table,
    train,
)
from tests.toys import Masked, SavingWalker, Tiring, Unrepeatable, Walker

FALLING = {"kind": "linear", "start": 1e-2, "end": 0}
RISING = {"kind": "cosine", "start": 0.5, "end": 0.99}
NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "num_envs": 2}
SHORT = {"max_episode_steps": 13}
CASES = {
    "SAC": ("SAC", "Hopper-v5", {"learning_rate": FALLING, "gamma": RISING}, {}),
    "SAC on Ant": ("SAC", "Ant-v5", {"prioritized": True, "return_steps": 3}, NORMALIZED | SHORT),
    "TD3": ("TD3", "Pendulum-v1", {"policy_delay": 3}, {"vectorization": "async", **SHORT}),
    "DDPG": (
        "DDPG",
        "Pendulum-v1",
        {"action_noise": {"kind": "ou", "sigma": FALLING}, "encoder": Tiny},
        NORMALIZED | SHORT,
    ),
    "DQN": ("DQN", "CartPole-v1", {"train_freq": 1, "double": True}, {"num_envs": 4}),
    "DQN with masks": ("DQN", Masked, {"optimizer": "RMSprop"}, {"resume_env": "replay"}),
    "TQC": ("TQC", "Pendulum-v1", {"prioritized": True}, SHORT),
    "CrossQ": ("CrossQ", "Pendulum-v1", {}, SHORT),
    "FlashSAC": ("FlashSAC", "Pendulum-v1", {"return_steps": 3}, {"num_envs": 2, **SHORT}),
    "QRDQN": ("QRDQN", "CartPole-v1", {"noisy": True, "dueling": True, "double": True}, {}),
    "PQN": ("PQN", "CartPole-v1", {"n_steps": 4}, NORMALIZED),
    "DQN on Atari": (
        "DQN",
        "ALE/Breakout-v5",
        {"train_freq": 8},
        {"atari": {"repeat_action_probability": 0.25, "screen_size": 36}, "max_episode_steps": 40},
    ),
    "pixels": (
        "DDPG",
        "Hopper-v5",
        {"random_shift": 2, "train_freq": 8},
        {"pixels": {"size": 36}, "action_repeat": 2, **SHORT},
    ),
    "A2C": ("A2C", "CartPole-v1", {"random_action_rates": [0, FALLING], "n_steps": 4}, NORMALIZED),
    "PPO": ("PPO", "Hopper-v5", {"n_steps": 8, "squash": True, "clip_range": FALLING}, NORMALIZED),
    "RecurrentPPO": ("RecurrentPPO", "CartPole-v1", {"n_steps": 8}, NORMALIZED),
    "SAC with memory": (
        "SAC",
        "Pendulum-v1",
        {"memory": "GRU", "prioritized": True},
        NORMALIZED | SHORT,
    ),
    "PPO with attention": (
        "PPO",
        "CartPole-v1",
        {"memory": "Transformer", "n_steps": 8},
        NORMALIZED,
    ),
    "PQN with a window": ("PQN", "CartPole-v1", {"memory": "Window", "n_steps": 8}, NORMALIZED),
    "wrapper with statistics": (
        "SAC",
        "Pendulum-v1",
        {},
        {"wrappers": [Tiring], "eval_episodes": 0, **SHORT},
    ),
    "own state": (
        "SAC",
        SavingWalker,
        {},
        {
            "wrappers": [TimeAwareObservation, Tiring],
            "eval_episodes": 0,  # evaluation's own copy of a wrapper's statistics is not saved
            "max_episode_steps": 9,
            "frame_stack": 2,
        },
    ),
}
LOOP = {"val_check_interval": 64, "log_every_n_steps": 24}
BRIEF = {"val_check_interval": 24, "log_every_n_steps": 9}


def stopped(*arguments, at, in_evaluation=False, **options):
    with pytest.raises(SystemExit) as stop:
        train(*arguments, callbacks=[SignalAt(at, in_evaluation)], **options)
    assert stop.value.code == 143


QUICK = ("SAC with memory", "SAC", "FlashSAC", "DQN with masks", "A2C", "RecurrentPPO")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_resumed_equals_unbroken(case, capsys):
    name, env, settings, data = CASES[case]

    def run():
        return small(name, **settings), env, 200, {"eval_episodes": 2, **data}

    train(*run(), run_dir="whole", **LOOP)
    # In the warm-up, on an evaluation's step, inside an evaluation, and past the replay's wrap.
    for at, in_evaluation in ((10, False), (64, False), (128, True), (155, False)):
        stopped(
            *run(),
            at=at,
            in_evaluation=in_evaluation and "eval_episodes" not in data,
            run_dir="parts",
            **LOOP,
        )
    shutil.move("parts", "moved")
    train(*run(), ckpt_path="moved", **LOOP)
    assert "not exactly" not in capsys.readouterr().err
    assert_same_run("whole", "moved")
    record = json.loads(Path("moved/run.json").read_text())
    assert (record["status"], len(record["launches"])) == ("finished", 5)


def test_an_environment_with_a_state_of_its_own_resumes_in_mid_episode(capsys):
    _, env, _, data = CASES["own state"]
    train(small("A2C"), env, 30, data, run_dir="whole")
    stopped(small("A2C"), env, 30, data, at=15, run_dir="parts")
    train(small("A2C"), env, 30, data, run_dir="parts")
    assert "not exactly" not in capsys.readouterr().err
    assert_same_run("whole", "parts")


def sac(**settings):
    return small("SAC", **settings), "Pendulum-v1"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("SAC", "PPO") else pytest.mark.slow) for name in ALL],
)
def test_one_seed_gives_one_run_and_another_seed_another(name):
    for folder, seed in (("a", 3), ("b", 3), ("c", 4)):
        train(small(name), classic(name), 60, {"max_episode_steps": 19}, run_dir=folder, seed=seed)
    assert_same_run("a", "b")
    assert table("a/episodes.csv") != table("c/episodes.csv")


def test_evaluation_does_not_change_training():
    weights = []
    for data, interval in (({}, 1000), ({"eval_episodes": 3, "eval_deterministic": False}, 7)):
        model, env = sac()
        train(model, env, 60, SHORT | data, val_check_interval=interval)
        weights.append(dict(model.state_dict()))
    assert_identical(*weights)


def test_extending_a_run_equals_a_longer_one():
    train(*sac(), 48, SHORT, run_dir="whole", **BRIEF)
    train(*sac(), 24, SHORT, run_dir="parts", **BRIEF)
    train(*sac(), 48, SHORT, ckpt_path="parts", **BRIEF)
    assert_same_run("whole", "parts")


def test_extending_never_revives_a_decayed_value():
    falling = {"start": 0.5, "end": 0.25}
    train(*sac(learning_rate=falling), 50, run_dir="run")
    train(*sac(learning_rate=falling), 100, run_dir="run", log_every_n_steps=25)
    assert scalars("run")["train/learning_rate"] == [(50, 0.25), (75, 0.25), (100, 0.25)]
    assert "steps: 50" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize("at", [22, 30])  # before and after there is a best.ckpt
def test_a_fork_continues_exactly_and_leaves_its_source_alone(at):
    train(*sac(), 48, SHORT, run_dir="whole", **BRIEF)
    stopped(*sac(), 48, SHORT, at=at, run_dir="source", **BRIEF)
    before = fingerprint("source")
    train(*sac(), 48, SHORT, ckpt_path="source", run_dir="fork", **BRIEF)
    assert fingerprint("source") == before
    shutil.rmtree("source")
    assert_same_run("whole", "fork")


def test_a_checkpoint_from_just_before_an_evaluation_does_not_repeat_it():
    data = {**SHORT, "eval_episodes": 1}
    every = ModelCheckpoint(filename="{step}", every_n_train_steps=24, save_top_k=-1)
    train(*sac(), 48, data, run_dir="whole", callbacks=[every], **BRIEF)
    train(*sac(), 48, data, ckpt_path="whole/checkpoints/step=24.ckpt", run_dir="fork", **BRIEF)
    assert table("fork/evaluations.csv") == table("whole/evaluations.csv")
    whole, fork = scalars("whole"), scalars("fork")
    assert all(fork[tag] == whole[tag] for tag in whole.keys() - {"time/fps"})


def test_a_finished_run_says_so_and_is_not_touched(capsys):
    train(*sac(), 30, run_dir="run")
    before = fingerprint("run")
    model, env = sac()
    train(model, env, 30, run_dir="run")
    assert model.log_alpha < 0  # it holds the trained weights
    assert "already finished, at step 30" in capsys.readouterr().err
    assert fingerprint("run") == before


def test_a_new_learning_rate_applies_only_when_the_resume_is_asked_for(capsys):
    train(*sac(), 30, run_dir="run")
    before = fingerprint("run")
    with pytest.raises(InputError, match=r"model\.learning_rate: is 1e-05, but the run"):
        train(*sac(learning_rate=1e-5), 60, run_dir="run")
    with pytest.raises(InputError, match=r"model\.net_arch: cannot change"):
        train(*sac(net_arch=[9]), 60, ckpt_path="run")
    with pytest.raises(InputError, match=r"holds weights only.*--init_from"):
        train(*sac(), 60, ckpt_path="run/best.ckpt")
    assert fingerprint("run") == before
    trainer = train(*sac(learning_rate=1e-5), 60, ckpt_path="run")
    assert [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers] == [1e-5] * 3
    changes = json.loads(Path("run/run.json").read_text())["launches"][1]["changes"]
    assert changes == {"model.learning_rate": {"from": 3e-4, "to": 1e-5}}
    assert "model.learning_rate changes from 0.0003 to 1e-05" in capsys.readouterr().err


def test_the_temperature_goes_on_from_where_it_was():
    train(*sac(), 120, run_dir="run")
    saved = read_checkpoint(Path("run/last.ckpt"))["state_dict"]["log_alpha"]
    model, env = sac()
    train(model, env, 121, run_dir="run")
    assert saved < -0.02
    assert (model.log_alpha - saved).item() == pytest.approx(-3e-4, rel=0.2)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_without_its_replay_a_run_warns_and_warms_up_again(damage, capsys):
    train(*sac(), 50, run_dir="run")
    damage(next(Path("run/last.replay").iterdir()))
    model, env = sac()
    train(model, env, 80, run_dir="run")
    assert "new warm-up of 20 steps" in capsys.readouterr().err
    assert (model.feed.updates, len(model.replay)) == (30 + 10, 30)


def test_actions_are_replayed_into_an_unknown_environment_only_when_asked(capsys):
    for resume_env, replayed in ((None, 0), ("replay", 30 % 11)):
        train(small("SAC"), Walker, 30, {"resume_env": resume_env}, run_dir=str(resume_env))
        before = Walker.steps_taken
        train(small("SAC"), Walker, 40, {"resume_env": resume_env}, run_dir=str(resume_env))
        assert Walker.steps_taken - before == 10 + replayed
        assert ("new episodes" in capsys.readouterr().err) == (resume_env is None)


@pytest.mark.parametrize(
    ("env", "data", "reason"),
    [
        (Unrepeatable, {"resume_env": "replay"}, "led to another observation"),
        ("Pendulum-v1", {"resume_env": "reset", "max_episode_steps": 11}, "resume_env is reset"),
        (functools.partial(gym.vector.SyncVectorEnv, [Walker]), {}, "VectorEnv"),
    ],
)
def test_an_episode_that_cannot_go_on_is_dropped_with_a_notice(env, data, reason, capsys):
    for steps in (30, 60):
        train(small("SAC"), env, steps, data, run_dir="run")
    assert reason in capsys.readouterr().err
    assert [row.split(",")[0] for row in table("run/episodes.csv")[1:]] == ["11", "22", "41", "52"]


def test_what_a_wrapper_remembers_outlives_an_episode_that_cannot_go_on():
    for steps in (30, 40):
        train(small("SAC"), Walker, steps, {"wrappers": [Tiring]}, run_dir="run")
    (episode,) = final_state("run")["ranks"][0]["collector"]["envs"]["episodes"]
    assert episode["wrappers"][0]["steps"] == 40


def test_max_time_applies_to_each_launch_and_leaves_the_run_resumable():
    train(*sac(), 4, run_dir="whole")
    for step in (1, 2, 3):
        assert train(*sac(), 4, run_dir="parts", max_time=1e-6).global_step == step
        assert json.loads(Path("parts/run.json").read_text())["status"] == "stopped"
    train(*sac(), 4, run_dir="parts")
    assert_same_run("whole", "parts")


def test_init_from_takes_weights_and_normalizers_into_a_new_run():
    source, env = sac()
    train(source, env, 40, {"normalize_obs": True}, run_dir="source")
    model, _ = sac()
    trainer = train(model, env, 10, {"normalize_obs": True}, init_from="source", seed=5)
    assert (trainer.global_step, len(model.replay), model.feed.updates) == (10, 10, 0)
    assert_identical(dict(model.policy.actor.state_dict()), dict(source.policy.actor.state_dict()))
    torch.testing.assert_close(model.critics.state_dict(), source.critics.state_dict())
    assert model.policy.preprocessor.parts[0].normalizer.count == pytest.approx(50, rel=1e-4)
    with pytest.raises(InputError, match="does not fit these networks"):
        train(*sac(net_arch=[9]), 10, init_from="source")
