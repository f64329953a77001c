"""mjlab's real Go1 task, on the CPU. `make test-mjlab` installs it."""

import json
from pathlib import Path

import pytest

from lightning_rl import load_policy
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import cli

pytest.importorskip("mjlab")
GO1 = "mjlab:Mjlab-Velocity-Flat-Unitree-Go1"


def test_go1_trains_resumes_validates_and_exports_from_flags_alone():
    task = ["--data.env", GO1, "--data.num_envs", 16, "--data.eval_episodes", 16]
    task += ["--data.eval_max_steps", 20, "--data.env_kwargs.device", "cpu"]
    fit = ["fit", "--model", "PPO", "--model.n_steps", 24, "--data.normalize_obs", "true", *task]
    assert cli(*fit, "--run_dir", "run", "--trainer.max_steps", 768) == 0
    before = read_checkpoint(Path("run/last.ckpt"))["state_dict"]
    assert cli(*fit, "--ckpt_path", "run", "--trainer.max_steps", 1152) == 0
    after = read_checkpoint(Path("run/last.ckpt"))["state_dict"]
    assert all(not after[key].equal(x) for key, x in before.items() if key.endswith("0.weight"))
    assert cli("validate", "--ckpt_path", "run", *task, "--output", "scores.json") == 0
    assert len(json.loads(Path("scores.json").read_text())["rewards"]) == 16
    policy = load_policy("run")
    seen_by_the_actor = {"actor": policy.observation_space["actor"].sample()}
    assert policy.predict(seen_by_the_actor)[0].shape == (12,)
    assert cli("export", "--ckpt_path", "run", "--output", "go1.pt2") == 0
