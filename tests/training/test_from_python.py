"""Python behaves as the command line does, and leaves the process as it found it."""

import gc
import os
import random
import weakref

import numpy as np
import pytest
import torch

from lightning_rl import PPO, SAC, EnvDataModule, InputError, Trainer, play, report, study
from lightning_rl.config.config_file import read_config
from tests.parts import Tiny
from tests.runs import assert_same_run, cli, small, train
from tests.toys import Counter


@pytest.mark.parametrize(
    "call",
    [
        lambda: train(small("SAC"), "Pendulum-v1", 30, {"eval_episodes": 1}),
        lambda: play("run", output="a.gif"),
        lambda: SAC.load_from_checkpoint("run"),
        lambda: study({"set": {"model": "A2C", "data.env": "CartPole-v1"}}, "out", dry_run=True),
    ],
)
def test_the_callers_generators_and_variables_are_as_before(call, monkeypatch):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.random(), torch.rand(()).item(), dict(os.environ)

    train(small("SAC"), "Pendulum-v1", 2, {"max_episode_steps": 2}, run_dir="run")
    for name in ("PYGAME_HIDE_SUPPORT_PROMPT", "SDL_AUDIODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert draws(lambda: None) == draws(call)


def test_a_run_from_a_models_own_weights_says_so_and_is_reported_apart(capsys):
    model = small("A2C")
    for seed in (0, 1):
        assert "already has" not in capsys.readouterr().err
        train(model, Counter, 10, {"eval_episodes": 1}, seed=seed, run_dir=f"runs/{seed}")
    assert "from the weights that the model already has" in capsys.readouterr().err
    assert [row["seeds"] for row in report("runs")[1]] == [1, 1]
    assert train(small("A2C"), Counter, 20, ckpt_path="runs/1").global_step == 20
    assert cli("fit", "--config", "runs/1/config.yaml") == 2
    assert "which no file holds" in capsys.readouterr().err


def test_a_model_that_was_refused_before_its_first_step_still_starts_from_the_seed():
    model = small("A2C")
    with pytest.raises(InputError, match="never logged"):
        train(model, Counter, 10, monitor="nothing")
    assert "init_from" not in read_config(train(model, Counter, 10).run_dir / "config.yaml")


@pytest.mark.parametrize("how", ["ckpt_path", "run_dir"])
def test_what_the_caller_did_not_set_comes_from_the_run(how):
    data = {"num_envs": 2, "normalize_obs": True, "max_episode_steps": 9, "eval_episodes": 1}
    options = {"seed": 4, "val_check_interval": 32, "monitor": "eval/min_reward"}
    options |= {"precision": "bf16-mixed", "log_every_n_steps": 32}
    for folder, steps in (("whole", 64), ("parts", 32)):
        train(small("PPO", gamma=0.5), "Pendulum-v1", steps, data, run_dir=folder, **options)
    trainer = Trainer(max_steps=64, **{"run_dir": "parts"} if how == "run_dir" else {})
    trainer.fit(
        PPO(), EnvDataModule("Pendulum-v1"), ckpt_path="parts" if how == "ckpt_path" else None
    )
    assert_same_run("whole", "parts")


def test_code_that_only_the_run_names_needs_trust():
    train(small("A2C", encoder=Tiny), Counter, 5, run_dir="run")
    with pytest.raises(InputError, match="names code"):
        train(small("A2C"), Counter, 10, ckpt_path="run")
    Trainer(max_steps=10).fit(small("A2C"), EnvDataModule(Counter), "run", trust_checkpoint=True)


def test_dropped_replays_do_not_pile_up():
    replays = []
    gc.disable()
    try:
        for _ in range(3):
            train(model := small("SAC", buffer_size=100_000), Counter, 2)
            replays.append(weakref.ref(model.replay))
    finally:
        gc.enable()
    assert [replay() is None for replay in replays] == [True, True, False]


def test_a_study_takes_a_class_by_its_name_or_says_why_not():
    class Local(Counter):
        pass

    assert study({"set": {"model": SAC, "data.env": Counter}}, "out", dry_run=True).cells
    for config in ({"set": {"data.env": Local}}, {"grid": {"data.env": [Local]}}):
        with pytest.raises(InputError, match="Put it into a file"):
            study({"base": "a2c_pendulum.yaml", **config}, "out")
