import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_rl.config import presets
from lightning_rl.config.plain_values import ALGORITHMS
from tests.runs import PARTS, QUICK_SAC, TOYS, assert_same_run, cli, finish, spawn, table

PRESETS = sorted(path.name for path in presets.FOLDER.glob("*.yaml"))


def printed_config(capsys, *words):
    capsys.readouterr()
    assert cli("fit", *words, "--print_config") == 0, capsys.readouterr().err
    return yaml.safe_load(capsys.readouterr().out)


def test_the_main_job_writes_its_files_and_says_nothing_else(capsys):
    short = [
        "--trainer.max_steps",
        "2e2",
        "--model.learning_starts",
        180,
        "--data.eval_episodes",
        2,
    ]
    lines = finish(spawn("fit", "--config", "sac_hopper.yaml", *short)).splitlines()
    folder = Path("checkpoints/sac_hopper/version_0")
    start, end = (line for line in lines if "steps/s" not in line)
    assert start.startswith("SAC on Hopper-v5: cpu") and end.endswith(f"Results are in {folder}")
    names = {path.name.partition(".out.")[0] for path in folder.glob("[!.]*")}
    assert names == {
        *("config.yaml", "run.json", "last.ckpt", "last.replay", "best.ckpt"),
        *("episodes.csv", "evaluations.csv", "events", "config.tfevents"),
    }
    for path in folder.glob("*.ckpt"):
        assert torch.load(path, weights_only=True)["lightning_rl"]["format"] == 3
    record = json.loads((folder / "run.json").read_text())
    assert "--config sac_hopper.yaml" in record["launches"][0]["command"]
    assert (record["device"], record["versions"]["torch"]) == ("cpu", torch.__version__)

    assert (
        cli(
            "validate",
            "--ckpt_path",
            folder / "best.ckpt",
            "--data.eval_episodes",
            5,
            "--output",
            "s.json",
        )
        == 0
    )
    scores = json.loads(Path("s.json").read_text())
    assert scores["mean_reward"] == pytest.approx(sum(scores["rewards"]) / 5)
    assert f"{scores['mean_reward']:.2f}" in capsys.readouterr().out


def test_config_yaml_reruns_the_run_with_its_own_code_and_callbacks():
    own = [
        "--model",
        f"{PARTS}:CautiousSAC",
        "--model.penalty",
        2,
        "--model.encoder",
        f"{PARTS}:Tiny",
    ]
    own += ["--model.encoder.width", 5, "--data.env", f"{TOYS}:Walker"]
    own += ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.every_n_train_steps=4e1"]
    assert cli("fit", *QUICK_SAC, *own, "--seed_everything", 3, "--run_dir", "a") == 0
    assert cli("fit", "--config", "a/config.yaml", "--run_dir", "b") == 0
    assert_same_run("a", "b")
    assert Path("b/checkpoints/epoch=1-step=40.ckpt").exists()


def test_flags_beat_files_beat_the_checkpoint_in_any_order(capsys):
    assert cli("fit", *QUICK_SAC, "--model.gamma", 0.1, "--model.tau", 0.1, "--run_dir", "run") == 0
    Path("more.yaml").write_text("model: {gamma: 0.2, learning_rate: 0.2}")
    words = [("--model.learning_rate", 0.3), ("--config", "more.yaml"), ("--ckpt_path", "run")]
    for order in (words, words[::-1]):
        model = printed_config(capsys, *(word for pair in order for word in pair))["model"][
            "init_args"
        ]
        assert (model["tau"], model["gamma"], model["learning_rate"]) == (0.1, 0.2, 0.3)


def test_a_run_is_extended_with_nothing_but_its_folder():
    assert cli("fit", *QUICK_SAC, "--run_dir", "run") == 0
    assert cli("fit", *QUICK_SAC, "--run_dir", "run") == 0
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 90) == 0
    assert [row.split(",")[0] for row in table("run/evaluations.csv")[1:]] == ["30", "60", "90"]


def test_validate_takes_another_environment_only_if_it_fits(capsys):
    assert cli("fit", *QUICK_SAC, "--run_dir", "run") == 0
    assert cli("validate", "--ckpt_path", "run", "--data.env_kwargs.g", 1.6) == 0
    assert cli("validate", "--ckpt_path", "run", "--data.env", "Hopper-v5") == 2
    assert "the policy observes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--model.learning_rat 1",
            "model.learning_rat: unknown setting for SAC. Did you mean learning_rate?",
        ),
        ("--model.clip_range 0.1", "It belongs to PPO, RecurrentPPO"),
        ("--modle SAC", "Did you mean --model?"),
        ("--model SACC", "Did you mean SAC?"),
        ("--model.gamma 1.5", "model.gamma: must be from 0 to 1, got 1.5"),
        ("--model.gamma 0,99", "A comma is ambiguous"),
        ("--model.gamma .nan", "--model.gamma: NaN is not"),
        ("--model.batch_size 1.5", "model.batch_size: expected a whole number, got 1.5"),
        ("--model.net_arch 64", "model.net_arch: expected widths"),
        ("--model.net_arch {vf:[3]}", "model.net_arch"),
        ("--model.activation Gelo", "Did you mean GELU?"),
        ("--model.optimizer.lr 1", "model.optimizer"),
        ("--model.encoder nets.py:Tiny", "there is no file nets.py"),
        (
            "--model.learning_rate.strat 1",
            "model.learning_rate.strat: unknown setting. Did you mean start?",
        ),
        ("--trainer.max_steps 1.5", "trainer.max_steps: expected a whole number"),
        ("--trainer.max_steps -1", "trainer.max_steps: must be at least 1"),
        ("--trainer.val_check_interval 1.0", "counts steps"),
        ("--trainer.gradient_clip_val 1", "Use model.max_grad_norm"),
        ("--trainer.precision 16-mixed --trainer.accelerator cpu", "needs a GPU"),
        ("--trainer.accelerator abacus", "trainer: "),
        ("--trainer.strategy fsdp", "Use auto or ddp"),
        ("--trainer.max_time soon", "trainer.max_time: expected DD:HH:MM:SS"),
        ("--trainer.callbacks EarlyStoping", "Did you mean EarlyStopping?"),
        ("--trainer.callbacks EarlyStopping", "monitor"),
        ("--trainer.enable_progress_bar 3", "trainer.enable_progress_bar"),
        ("--data.env Pendulm-v1", "Did you mean Pendulum-v1?"),
        ("--data.env Hopper-v2", "data.env: Hopper-v2 needs the retired mujoco-py. Use Hopper-v5."),
        ("--data.env Pendulum-v0", "Use Pendulum-v1"),
        ("--data.env CartPole-v1 --model TQC", "TQC needs continuous (Box) actions"),
        ("--data.env_kwargs.gg 1", "data.env_kwargs.gg: unknown setting. Did you mean g?"),
        ("--data.num_envs 0", "data.num_envs: must be at least 1"),
        ("--seed_everything -1", "seed_everything: must be from 0 to 4294967295"),
        ("--config sac_hoper.yaml", "Did you mean sac_hopper.yaml?"),
        ("--ckpt_path nowhere", "There is no checkpoint at nowhere"),
        ("--init_from nowhere", "There is no checkpoint at nowhere"),
        ("--run_dir", "--run_dir: needs a value"),
    ],
)
def test_bad_input_exits_2_with_a_short_message_and_writes_nothing(
    words, message, capsys, tmp_path
):
    assert cli("fit", *QUICK_SAC, *words.split()) == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1 and len(printed) < 400
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1000000.0", "1.0E+6", "01000000"])
def test_ways_to_write_a_million(text, capsys):
    config = printed_config(capsys, *QUICK_SAC, "--trainer.max_steps", text, "--model.tau=3e-4")
    assert repr(config["trainer"]["max_steps"]) == "1000000"
    assert config["model"]["init_args"]["tau"] == 0.0003


def test_presets_and_help_need_no_torch():
    script = (
        "import sys; from lightning_rl.cli.main import COMMANDS, main\n"
        "assert not any(map(main, [['presets'], ['--help'], *([c, '--help'] for c in COMMANDS)]))\n"
        "assert not {'torch', 'gymnasium'} & sys.modules.keys()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(name in printed for name in PRESETS)


def test_a_command_that_a_closed_pipe_cuts_short_exits_1():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-u", "-m", "lightning_rl", "presets"]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 1
    os.close(writing)


def test_help_with_a_model_describes_its_settings(capsys):
    assert cli("fit", "--model", "td3", "--help") == 0
    printed = capsys.readouterr().out
    assert all(key in printed for key in ("--model.policy_delay", "--model.gamma", "--data.pixels"))
    assert "Lightning Trainer" not in printed and "--trainer CONFIG" not in printed
    assert cli("fit", "--help") == 0
    assert {*ALGORITHMS} <= {*capsys.readouterr().out.replace(",", " ").split()}
