"""Loading a checkpoint never imports code that only the checkpoint names."""

import sys
from pathlib import Path

import pytest
import torch

from lightning_rl import SAC, InputError, load_policy
from lightning_rl.settings.trust import foreign_code
from tests.parts import Tiny
from tests.runs import PARTS, QUICK_SAC, TOYS, cli, small, train

CALLBACK = {"class_path": "LambdaCallback", "init_args": {"setup": "marker.Part"}}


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
        ("trainer", "callbacks", [CALLBACK]),
        ("trainer", "callbacks+", "marker.Part"),
        ("trainer", "logger", "marker:Part"),
        ("trainer", "profiler", "marker.Part"),
    ],
    ids=str,
)
def test_no_command_imports_what_a_checkpoint_names(group, key, value, capsys):
    Path("marker.py").write_text("open('imported', 'w').close()")
    train(small("SAC"), "Pendulum-v1", 2, run_dir="run")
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


def test_only_classes_that_stock_packages_export_count_as_stock():
    stock = ["torch.optim.Adam", "lightning_rl.SAC", "lightning.pytorch.loggers.CSVLogger", "Adam"]
    others = [
        "torch.load",
        "torch.os.system",
        "torch.nn:functional.torch.load",
        "lightning_rl.os",
        "a.py:B",
    ]
    assert list(foreign_code({"trainer": {"callbacks": stock + others}})) == others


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
