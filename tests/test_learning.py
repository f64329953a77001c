"""The quick presets reach their scores, on episodes that did not choose the checkpoint."""

import json
from pathlib import Path

import pytest

from lightning_rl.config import presets
from lightning_rl.config.config_file import dump_yaml, read_config
from tests.runs import cli

pytestmark = pytest.mark.slow


def score(config):
    assert cli("fit", "--config", config, "--run_dir", "run") == 0
    assert (
        cli("validate", "--ckpt_path", "run", "--data.eval_episodes", 100, "--output", "s.json")
        == 0
    )
    return json.loads(Path("s.json").read_text())["mean_reward"]


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", "ppo", "tqc", "crossq"])
def test_pendulum(name):
    assert score(f"{name}_pendulum.yaml") >= -200


@pytest.mark.parametrize("name", ["a2c", "ppo", "dqn", "recurrent_ppo", "pqn", "qrdqn", "sac"])
def test_cartpole(name):
    assert score(f"{name}_cartpole.yaml") >= 475


def test_gsde_drives_up_the_hill():
    assert score("sac_mountaincar.yaml") >= 90


def test_the_arm_reaches_its_goals():
    score("sac_arm.yaml")
    assert json.loads(Path("s.json").read_text())["success_rate"] >= 0.9


def test_without_memory_ppo_cannot_balance_a_pole_whose_velocities_are_hidden():
    config = read_config(presets.FOLDER / "recurrent_ppo_cartpole.yaml")
    config["model"]["class_path"] = "PPO"
    del config["model"]["init_args"]["lstm_hidden_size"]
    Path("forgetful.yaml").write_text(dump_yaml(config))
    assert score("forgetful.yaml") < 200
