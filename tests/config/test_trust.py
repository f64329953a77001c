"""Loading a checkpoint never imports code that only the checkpoint names."""

import functools
import json
import operator
import os
import random
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from lightning_rl import SAC, InputError, load_policy
from lightning_rl.config.imports import resolve
from lightning_rl.config.trust import STOCK, chose_folder, distrusting
from tests.parts import Tiny
from tests.runs import PARTS, QUICK_SAC, TOYS, cli

CALLBACK = {"class_path": "LambdaCallback", "init_args": {"setup": "marker.Part"}}
ESCAPED = {**CALLBACK, "init_args": {"on_train_start": '{"class\\u005fpath": "marker.Part"}'}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A run of two steps, with one of each kind of part."""
    folder = tmp_path_factory.mktemp("stored")
    saver = {"dirpath": str(folder / "kept"), "filename": "{step}", "every_n_train_steps": 1}
    parts = {
        "data.wrappers": [{"class_path": "TimeLimit", "init_args": {"max_episode_steps": 2}}],
        "data.env_kwargs": {"g": 9.0},
        "trainer.callbacks": [
            {"class_path": "ModelCheckpoint", "init_args": saver},
            {"class_path": "LambdaCallback", "init_args": {"setup": None}},
        ],
        "trainer.logger": {
            "class_path": "CSVLogger",
            "init_args": {"save_dir": str(folder / "logs"), "name": "a", "version": "b"},
        },
        "trainer.profiler": {
            "class_path": "SimpleProfiler",
            "init_args": {"dirpath": str(folder / "times"), "filename": "c"},
        },
    }
    (config := folder / "parts.json").write_text(json.dumps(parts))
    words = ("--config", config, "--trainer.max_steps", 2, "--run_dir", folder / "run")
    assert cli("fit", *QUICK_SAC, *words) == 0
    return folder / "run"


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [
        ("model", "class_path", "marker:Part"),
        ("init_args", "encoder", "marker.py:Part"),
        ("init_args", "activation", "marker.Part"),
        ("init_args", "optimizer", {"class_path": "marker.Part"}),
        ("data", "env", "marker:Part"),
        ("data", "env", "marker:Pendulum-v1"),
        ("data", "eval_env", "marker:Part"),
        ("data", "wrappers", ["marker.Part"]),
        ("trainer", "callbacks", [{"class_path": "marker.Part"}]),
        ("data", "wrappers", {"__packed__": "set", "items": ["marker.py:Part"]}),
        ("trainer", "callbacks", [CALLBACK]),
        ("trainer", "callbacks", [ESCAPED]),
        ("trainer", "callbacks+", "marker.Part"),
        ("trainer", "logger", "marker:Part"),
        ("trainer", "profiler", "marker.Part"),
    ],
    ids=str,
)
def test_no_command_imports_what_a_checkpoint_names(group, key, value, stored, capsys):
    Path("marker.py").write_text("open('imported', 'w').close()")
    shutil.copytree(stored, "run")
    checkpoint = torch.load("run/last.ckpt")
    settings = checkpoint["lightning_rl"]["settings"]
    (settings["model"] if group == "init_args" else settings)[group][key] = value
    if key in ("encoder", "activation"):
        checkpoint["lightning_rl"]["policy"]["design"][key] = value
    torch.save(checkpoint, "run/last.ckpt")
    for option in ("--ckpt_path", "--run_dir"):
        assert cli("fit", option, "run") == 2
        refusal = capsys.readouterr().err
        assert "marker" in refusal and "--trust_checkpoint" in refusal
    needed = group == "data" or key in ("encoder", "activation")
    assert cli("validate", "--ckpt_path", "run/last.ckpt", "--data.eval_episodes", 1) == 2 * needed
    assert not Path("imported").exists() and "marker" not in sys.modules


@pytest.mark.parametrize(
    ("setting", "name", "is_stock"),
    [
        ("model.optimizer", "torch.optim.Adam", True),
        ("model.optimizer", "adam", True),
        ("model", "lightning_rl.SAC", True),
        ("trainer.logger", "lightning.pytorch.loggers.CSVLogger", True),
        ("model.encoder", "torch.load", False),
        ("model.encoder", "torch.os.system", False),
        ("model.encoder", "torch.nn:functional.torch.load", False),
        ("model", "lightning_rl.os", False),
        ("model", "a.py:B", False),
        # These are stock, but would write, use a network, or import what their arguments name.
        ("model.activation", "lightning.pytorch.loggers.CSVLogger", False),
        ("data.wrappers", "recordvideo", False),
        ("data.wrappers", "gymnasium.wrappers.RecordVideo", False),
        ("data.wrappers", "lightning_rl.EnvDataModule", False),
        ("trainer.logger", "MLFlowLogger", False),
    ],
)
def test_a_checkpoint_may_name_only_the_stock_classes_of_each_setting(setting, name, is_stock):
    home = next(iter(STOCK[setting]))
    with distrusting(Path("a.ckpt"), {}, {}):
        if is_stock:
            assert resolve(setting, name, home).__name__.lower() in name.lower()
        else:
            with pytest.raises(InputError, match="--trust_checkpoint"):
                resolve(setting, name, home)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


def disguised(rng, outside):
    """A marker's name or an outside path, in up to two containers or spellings."""
    value = rng.choice(
        ["marker.py:Part", "marker:Part", "marker.Part", "marker:Part-v0", outside, "../../outside"]
    )
    for _ in range(rng.randrange(3)):
        forms = [
            [value],
            (value,),
            {"class_path": value},
            {"class_path": "LambdaCallback", "init_args": {"setup": value}},
            {"class_path": "CSVLogger", "dict_kwargs": {"save_dir": value}},
            {"__packed__": "deque", "items": [value], "maxlen": None},
            json.dumps(value, default=list).replace("_", "\\u005f").replace("m", "\\u006d"),
        ]
        if isinstance(value, str):
            forms += [{"__packed__": "set", "items": [value]}, {value: value}]
        value = rng.choice(forms)
    return value


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_marker_anywhere_in_the_settings_is_never_imported_or_written(seed, tmp_path, stored):
    rng = random.Random(seed)
    Path("marker.py").write_text("open('imported', 'w').close()")
    whole = torch.load(stored / "last.ckpt")["lightning_rl"]
    spots = [("settings", *path) for path in places(whole["settings"])]
    spots += [("policy", "design", *path) for path in places(whole["policy"]["design"])]
    for *parents, last in spots:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(stored, "run")
        checkpoint = torch.load("run/last.ckpt")
        holder = functools.reduce(operator.getitem, parents, checkpoint["lightning_rl"])
        holder[last] = value = disguised(rng, str(tmp_path / "outside"))
        torch.save(checkpoint, "run/last.ckpt")
        cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 3)
        if "trainer" not in parents:
            cli("validate", "--ckpt_path", "run/last.ckpt")
        assert {*os.listdir()} == {"marker.py", "run"}, (parents, last, value)
    assert "marker" not in sys.modules and not (tmp_path.parent / "outside").exists()


@pytest.mark.parametrize(
    "name", ["/tmp/x", "../x", "a/../../x", "{/etc/x}", "{step:/>9}x", "$HOME", "~", "C:x", "a\\b"]
)
def test_a_file_name_from_a_checkpoint_cannot_leave_its_folder(name):
    with distrusting(Path("a.ckpt"), {}, {}):
        assert not chose_folder("trainer.callbacks", {"filename": "é/{step}-{eval/x:.2f} (1)"})
        with pytest.raises(InputError, match="outside the run's folder"):
            chose_folder("trainer.callbacks", {"filename": name})


def test_a_fork_goes_where_the_user_says_and_not_where_the_checkpoint_does(capsys):
    assert cli("fit", *QUICK_SAC, "--trainer.default_root_dir", "away", "--run_dir", "run") == 0
    fork = ("fit", "--ckpt_path", shutil.copy("run/last.ckpt", "a.ckpt"), "--trainer.max_steps", 61)
    assert cli(*fork) == 0
    assert "only the checkpoint names away" in capsys.readouterr().err and not Path("away").exists()
    assert cli(*fork, "--trust_checkpoint") == 0
    assert len(list(Path("away").glob("*/*/last.ckpt"))) == 1


def test_a_quoted_false_gives_no_trust(capsys):
    assert cli("fit", *QUICK_SAC, "--data.env", f"{TOYS}:Counter", "--run_dir", "run") == 0
    Path("no.yaml").write_text('trust_checkpoint: "false"')
    assert cli("validate", "--ckpt_path", "run", "--config", "no.yaml") == 2


def test_the_users_class_may_name_its_own_encoder():
    Path("own.py").write_text(
        "from lightning_rl import SAC\n"
        "class Own(SAC):\n"
        "    def __init__(self, **kwargs):\n"
        f"        super().__init__(encoder={f'{PARTS}:Tiny'!r}, **kwargs)\n"
    )
    words = ("fit", *QUICK_SAC, "--model", "own.py:Own", "--run_dir", "run")
    assert cli(*words) == cli(*words, "--trainer.max_steps", 61) == 0


def test_naming_the_code_again_or_trusting_the_file_loads_it(capsys):
    own = ["--data.env", f"{TOYS}:Counter", "--model.encoder", f"{PARTS}:Tiny"]
    assert cli("fit", *QUICK_SAC, *own, "--run_dir", "run") == 0
    assert cli("fit", "--ckpt_path", "run") == 2
    refusal = capsys.readouterr().err
    assert "toys.py:Counter" in refusal and "parts.py:Tiny" in refusal
    for word in (own, ["--trust_checkpoint"], ["--config", "run/config.yaml"]):
        assert cli("validate", "--ckpt_path", "run", *word) == 0
        assert cli("fit", "--ckpt_path", "run", *word) == 0
    for load in (load_policy, SAC.load_from_checkpoint):
        with pytest.raises(InputError, match="trust_checkpoint=True"):
            load("run")
        load("run", trust_checkpoint=True)
        load("run", encoder=Tiny)


def test_a_policy_loads_without_its_learners_class():
    assert cli("fit", *QUICK_SAC, "--model", f"{PARTS}:CautiousSAC", "--run_dir", "run") == 0
    assert load_policy("run").predict([0, 0, 0])[0].shape == (1,)


@pytest.mark.parametrize("own_code", [False, True])
def test_the_advice_after_a_stop_works_as_typed(own_code, capsys):
    encoder = ("--model.encoder", f"{PARTS}:Tiny") if own_code else ()
    assert cli("fit", *QUICK_SAC, *encoder, "--run_dir", "my run", "--trainer.max_time", 1e-9) == 0
    advice = shlex.split(capsys.readouterr().err.rpartition("Resume with: ")[2])
    assert ("--trust_checkpoint" in advice) == own_code
    assert cli(*advice) == 0 and "Resuming at step" in capsys.readouterr().err
