"""A setting reaches its object as what the user wrote."""

import enum
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import gymnasium as gym
import pytest
import torch
import yaml

import lightning_rl
from lightning_rl import SAC, EnvDataModule, InputError, Trainer
from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging
from lightning_rl.config.arguments import default_arguments
from lightning_rl.config.config_file import parse_yaml
from lightning_rl.config.instantiation import Builder
from lightning_rl.config.plain_values import ALGORITHMS
from lightning_rl.config.unknown_names import bundled_settings
from lightning_rl.training.command_line import Job
from tests.runs import PARTS, QUICK_SAC, cli
from tests.toys import Counter

RECEIVED = []


class Paying(Counter):
    """Pays `pay` for each of its three steps, and notes its other arguments."""

    def __init__(self, pay=1, **others):
        self.pay = lambda action: pay
        RECEIVED.append(others)


class Generous(Paying):
    def __init__(self, pay=1):
        super().__init__(100 * pay)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for env in (Paying, Generous):
        name = f"{env.__name__}-v0"
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, env))


def job(*words):
    flags = parse_flags([*QUICK_SAC, *map(str, words)], {}, ("config", *merging.GROUPS))
    return Job(flags.assignments())


def test_quoted_text_reaches_the_environment_and_config_yaml_as_text():
    texts = {"level": "010", "start": "12:00", "country": "no", "version": "1.10", "on": "[1]"}
    Path("a.yaml").write_text(
        'data.env_kwargs: {level: "010", start: "12:00", country: "no", version: "1.10", '
        'on: "[1]", slippery: no, day: 2024-01-01}'
    )
    expected = {**texts, "slippery": False, "day": "2024-01-01"}
    RECEIVED.clear()
    words = ("--config", "a.yaml", "--data.env", "Paying-v0", "--run_dir", "run")
    assert cli("fit", *QUICK_SAC, *words) == 0
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 61) == 0
    assert cli("validate", "--ckpt_path", "run", "--config", "run/config.yaml") == 0
    assert len(RECEIVED) >= 5 and all(received == expected for received in RECEIVED)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["env_kwargs"] == expected


@pytest.mark.parametrize(
    ("word", "value"),
    [("'010'", "010"), ("010", 10), ("-1e3", -1000), ("run #2", "run #2"), ("-x", "-x")],
)
def test_a_flag_keeps_its_text(word, value):
    (one,) = parse_flags(["--data.env_kwargs.x", word], {}, ["data"]).overrides
    assert repr(one.value) == repr(value)


def test_a_path_is_text_however_it_looks():
    assert parse_yaml("run_dir: 1.10\ntrainer: {default_root_dir: no}", "a") == {
        "run_dir": "1.10",
        "trainer": {"default_root_dir": "no"},
    }
    words = ("--trainer.callbacks", "ModelCheckpoint", "--trainer.callbacks.filename", "{step}-{a}")
    assert job(*words).trainer.checkpoint_callback.filename == "{step}-{a}"


def test_a_switch_does_not_swallow_a_folder():
    flags = parse_flags(["a", "--show", "b", "--x", "steps"], {"show": False, "x": 0}, paths=True)
    assert (sorted(flags.paths), flags.options) == (["a", "b"], {"show": True, "x": "steps"})


@pytest.mark.parametrize(
    ("text", "hours"),
    [("1:00:00:00", 24), ("00:12:00:00", 12), ("1:30:00", 1.5), ("30:00", 0.5), ("'3600'", 1)],
)
def test_max_time_is_the_time_that_was_written(text, hours):
    assert job("--trainer.max_time", text).trainer.time_limit == hours * 3600


def test_quotes_around_a_number_mean_nothing_where_text_cannot_be_meant():
    model = {"gamma": 0.9, "ent_coef": 0.2, "learning_rate": {"start": 1e-3, "end": 0}}
    quoted = {"gamma": "0.9", "ent_coef": "0.2", "learning_rate": {"start": "1e-3", "end": "0"}}
    Path("a.json").write_text(json.dumps({"model": model, "data.normalize_obs": True}))
    Path("b.json").write_text(json.dumps({"model": quoted, "data.normalize_obs": "yes"}))
    assert job("--config", "b.json").settings() == job("--config", "a.json").settings()


def test_ppo_takes_another_optimizer_with_its_own_arguments():
    Path("a.yaml").write_text(
        "model: {class_path: PPO, init_args: {n_steps: 64, n_epochs: 1, "
        "optimizer: {class_path: AdamW, init_args: {amsgrad: true}}}}\n"
        "data: {env: Pendulum-v1, eval_episodes: 0}\ntrainer.max_steps: 64"
    )
    made = Job(merging.from_file(Path("a.yaml")))
    made.fit()
    (optimizer,) = made.trainer.optimizers
    assert type(optimizer) is torch.optim.AdamW
    assert (optimizer.defaults["amsgrad"], optimizer.defaults["eps"]) == (True, 1e-8)


class Color(enum.Enum):
    red = 1


@dataclass
class Gains:
    p: float
    d: float = 0.0


def taking(hint):
    class Taker:
        def __init__(self, x):
            self.x = x

    Taker.__init__.__annotations__["x"] = hint
    return lambda value: Builder().build("model", Taker, {"x": value}).x


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (float, 2, 2.0),
        ("float | None", "1e-3", 0.001),
        (int, 1e6, 10**6),
        (int | str, "010", "010"),
        (str | None, "null", "null"),
        (dict[str, object], {"a": "1.10"}, {"a": "1.10"}),
        (dict[str, float], {"a": 1}, {"a": 1.0}),
        (tuple[int, float], [1, 2], (1, 2.0)),
        (tuple[int, ...], "[1, 2]", (1, 2)),
        (set[str], ["a"], {"a"}),
        (Literal["a", 1], "a", "a"),
        (Color, "red", Color.red),
        (Path, "a/b", Path("a/b")),
        (timedelta, "0:10:00", timedelta(minutes=10)),
        (Gains, {"p": 1}, Gains(1.0)),
        (type[torch.nn.Module], "torch.nn.ELU", torch.nn.ELU),
        (Callable[[], torch.nn.Module], "torch.nn.ELU", torch.nn.ELU),
        (Callable, "torch.tanh", torch.tanh),
        (torch.nn.Module, {"class_path": "ELU", "init_args": {"alpha": 2}}, torch.nn.ELU(2.0)),
    ],
)
def test_a_users_argument_takes_the_type_that_it_declares(hint, value, expected):
    assert repr(taking(hint)(value)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value", "wanted"),
    [
        (int, True, "a whole number"),
        (str, 1.1, "text in quotes"),
        (float | None, "0,5", "a number or null, got '0,5'. A comma"),
        (list[int], [1.5], r"a list \(each a whole number\)"),
        (tuple[int, int], [1], "a tuple"),
        (Color, "blue", "red"),
        (torch.nn.Module, "torch.optim.Adam", "a Module"),
    ],
    ids=str,
)
def test_a_value_of_another_type_is_refused(hint, value, wanted):
    with pytest.raises(InputError, match=f"model.x: expected {wanted}"):
        taking(hint)(value)


@pytest.mark.parametrize(
    ("run", "again", "pay"),
    [
        ("eval_env_kwargs.pay 2", "", 2),
        ("eval_env_kwargs.pay 2", "env_kwargs.pay 4", 4),
        ("eval_env_kwargs.pay 2", "eval_env_kwargs.pay 4", 4),
        ("eval_env Generous-v0", "", 100),
        ("eval_env Generous-v0 eval_env_kwargs.pay 2", "", 200),
        ("eval_env Generous-v0 eval_env_kwargs.pay 2", "eval_env Generous-v0", 200),
        ("eval_env Generous-v0 eval_env_kwargs.pay 2", "env_kwargs.pay 4", 400),
        ("eval_env Generous-v0", "env Paying-v0", 7),
        ("eval_env Generous-v0", "eval_env null", 7),
    ],
)
def test_validate_scores_the_environment_that_evaluation_used_or_a_flag_names(run, again, pay):
    run, again = (
        [f"--data.{word}" if index % 2 == 0 else word for index, word in enumerate(text.split())]
        for text in (f"env Paying-v0 env_kwargs.pay 7 {run}", again)
    )
    assert cli("fit", *QUICK_SAC, *run, "--trainer.max_steps", 1, "--run_dir", "run") == 0
    for config in ((), ("--config", "run/config.yaml")):
        assert cli("validate", "--ckpt_path", "run", *config, *again, "--output", "s.json") == 0
        assert json.loads(Path("s.json").read_text())["mean_reward"] == 3 * pay


def test_a_setting_that_cannot_apply_to_a_trained_policy_is_named(capsys):
    own = ("--model.encoder", f"{PARTS}:Tiny", "--model.learning_rate", "{start: 1e-3, end: 0}")
    assert cli("fit", *QUICK_SAC, *own, "--trainer.max_steps", 1, "--run_dir", "run") == 0
    for words in (own, ("--config", "run/config.yaml")):
        assert cli("validate", "--ckpt_path", "run", *words) == 0
        assert "Not used" not in capsys.readouterr().err
    idle = ("--model.typo=1", "--model.tau=1", "--data.normalize_obs=true", "--trainer.max_steps=5")
    assert cli("validate", "--ckpt_path", "run", *own, *idle) == 0
    named = "model.tau, model.typo, data.normalize_obs, trainer.max_steps."
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("name", [*ALGORITHMS, "EnvDataModule", "Trainer"])
def test_the_names_read_from_the_source_are_the_classes_own(name):
    assert set(bundled_settings(name)) == set(default_arguments(getattr(lightning_rl, name)))


def test_a_typo_is_refused_before_torch_is_imported():
    script = (
        "import sys; from lightning_rl.cli.main import main\n"
        "for typo in ('--model.gama', '--data.num_env', '--trainer.gradient_clip_val'):\n"
        "    assert main(['fit', '--config', 'sac_hopper.yaml', typo, '1']) == 2\n"
        "assert main(['validate', '--ckpt_path', 'a', '--data.eval_episode', '1']) == 2\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Did you mean") == 3 and "model.max_grad_norm" in done.stderr


def test_a_typo_in_python_gets_the_nearest_name():
    class Own(SAC):
        def __init__(self, penalty=0.1, **kwargs):
            super().__init__(**kwargs)

    for make, nearest in (
        (lambda: SAC(learning_rat=1e-3), "learning_rate"),
        (lambda: Own(penalti=1), "penalty"),
        (lambda: EnvDataModule("Pendulum-v1", num_env=2), "num_envs"),
        (lambda: Trainer(max_step=2), "max_steps"),
    ):
        with pytest.raises(InputError, match=f"Did you mean {nearest}"):
            make()
