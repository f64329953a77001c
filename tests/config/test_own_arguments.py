"""The arguments of a user's own classes, as they are typed, saved and read back."""

import dataclasses
import enum
import math
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from lightning.pytorch.cli import LRSchedulerCallable

from lightning_rl import A2C, InputError, Trainer, report
from lightning_rl.cli.flags import parse_flags
from lightning_rl.config.comparison import learning_changes
from lightning_rl.config.config_file import parse_yaml
from lightning_rl.config.instantiation import Builder
from lightning_rl.config.merging import Assignment, as_evaluated
from tests.runs import QUICK, QUICK_SAC, cli, small, train
from tests.toys import Toy


class Mode(enum.Enum):
    slow = 1
    fast = 2


@dataclasses.dataclass(frozen=True)
class Gains:
    p: int = 1
    d: int = 2


class Pair(NamedTuple):
    a: int
    b: int


class Own(A2C):
    def __init__(
        self,
        k: int = None,  # noqa: RUF013
        mode: Mode = Mode.slow,
        gains: Gains = Gains(7, 8),
        weights: dict[int, float] | None = None,
        pair: Pair | None = None,
        kind: torch.dtype | None = None,
        scheduler: LRSchedulerCallable | None = None,
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.taken = (k, mode, gains, weights, pair, kind, scheduler)


def test_each_takes_its_declared_type():
    given = {"k": None, "mode": "fast", "gains": {"p": 5}, "weights": {"0": 2}, "pair": [3, 4]}
    given |= {"kind": "torch.float32", "scheduler": "torch.optim.lr_scheduler.ConstantLR"}
    assert Builder().build("model", Own, given).taken == (
        *(None, Mode.fast, Gains(5, 8), {0: 2.0}, Pair(3, 4), torch.float32),
        torch.optim.lr_scheduler.ConstantLR,
    )


def test_a_run_with_them_resumes_loads_and_notices_a_change(capsys):
    words = ("fit", "--model", f"{__name__}:Own", "--data.env", "CartPole-v1", *QUICK)
    words += ("--model.gains.p", 3, "--model.mode", "fast", "--run_dir", "run")
    assert cli(*words) == cli(*words, "--trainer.max_steps", 70) == 0
    assert Own.load_from_checkpoint("run").taken[:3] == (None, Mode.fast, Gains(3, 8))
    assert cli(*words, "--model.mode", "slow") == 2
    assert "model.mode: is 'slow', but the run" in capsys.readouterr().err


def test_an_earlier_placeholder_does_not_count_as_a_change():
    old, new = ({"model": {"init_args": {"mode": v}}} for v in ("<python object Mode>", "fast"))
    assert learning_changes(old, new) == {} != learning_changes(new, old)


@pytest.mark.parametrize("flag", [("data.env", "Other-v0"), ("data.eval_env", None)])
def test_a_replaced_evaluation_environment_takes_its_arguments_with_it(flag):
    saved = {"env": "A-v0", "env_kwargs": {"g": 5}, "eval_env": "B-v0"}
    saved["eval_env_kwargs"] = {"g": 1, "wind": 2}
    assignments = [Assignment(f"data.{key}", value, "saved") for key, value in saved.items()]
    assert as_evaluated([*assignments, Assignment(*flag)])["data"]["env_kwargs"] == {"g": 5}


@pytest.mark.parametrize(
    ("text", "value"), [("'{step}'", "{step}"), ("010", "010"), ("false", False)]
)
def test_a_flag_for_a_file_name(text, value):
    flags = parse_flags(["--trainer.callbacks.filename", text], {}, ["trainer"])
    assert flags.overrides[0].value == value


def test_a_path_does_not_change_the_value_that_it_is_an_alias_of():
    found = parse_yaml("a: &x 010\nrun_dir: *x\nb: [-0x1F, 0b11]", "file")
    assert found == {"a": 10, "run_dir": "010", "b": [-31, 3]}


def test_nan_among_an_environments_arguments_resumes_and_is_reported():
    for steps in (10, 20):
        data = {"env_kwargs": {"missing": math.nan}, "eval_episodes": 1}
        train(small("A2C"), lambda missing: Toy(), steps, data, run_dir="run")
    assert len(report("run")[1]) == 1


@pytest.mark.parametrize(
    "words",
    [
        ("--trainer.max_time", "0:00"),
        ("--trainer.max_time", "{hours: -1}"),
        ("--trainer.threads", "1e9"),
        ("--model.gamma", "!!bool x"),
        ("--trainer.callbacks+", "ModelCheckpoint", "--trainer.callbacks.filename", "{step"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_run(words):
    assert cli("fit", *QUICK_SAC, *words, "--run_dir", "run") == 2
    assert not Path("run").exists()


@pytest.mark.parametrize("command", ["validate", "export", "play", "report"])
def test_an_output_cannot_be_a_url(command, capsys):
    train(small("A2C"), "CartPole-v1", 5, {"eval_episodes": 1}, run_dir="run")
    source = ("run",) if command == "report" else ("--ckpt_path", "run")
    assert cli(command, *source, "--output", "memory://b/x.json") == 2
    assert "is a URL" in capsys.readouterr().err and not Path("memory:").exists()


def test_the_trainer_refuses_a_time_of_zero():
    with pytest.raises(InputError, match="max_time"):
        Trainer(max_time={"seconds": 0})


def test_a_new_run_leaves_another_runs_logger_version_alone():
    logger = ("--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "logs")
    words = ("fit", *QUICK_SAC, *logger, "--trainer.logger.version", 0, "--run_dir")
    assert cli(*words, "a") == 0
    first = (path := Path("logs/lightning_logs/version_0/metrics.csv")).read_bytes()
    assert cli(*words, "b", "--seed_everything", 1) == 0 and path.read_bytes() == first
