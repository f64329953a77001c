"""What a release stored opens in every later one. `python -m tests.test_formats` adds a format."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lightning_rl
from lightning_rl import load_policy, report
from lightning_rl.storage.checkpoint import read_checkpoint
from lightning_rl.storage.run_folder import FORMAT, RunFolder
from tests.runs import ROOT, cli, fingerprint, table

STORED = ROOT / "tests/formats"
SHARED = {"trainer.max_steps": 48, "trainer.val_check_interval": 24, "model.net_arch": [4]}
SHARED |= {"data.eval_episodes": 1, "data.max_episode_steps": 10, "data.normalize_obs": True}
REPLAY = {"model.buffer_size": 40, "model.batch_size": 4, "model.learning_starts": 8}
PENDULUM, CARTPOLE = {"data.env": "Pendulum-v1"}, {"data.env": "CartPole-v1", "data.num_envs": 2}
FAMILIES = {
    "SAC": {**PENDULUM, **REPLAY},
    "TD3": {**PENDULUM, **REPLAY, "model.action_noise": {"kind": "ou"}},
    "DQN": {**CARTPOLE, **REPLAY, "model.prioritized": True, "data.frame_stack": 2},
    "A2C": {**CARTPOLE, "model.n_steps": 4},
    "PPO": {**PENDULUM, "model.n_steps": 8, "model.batch_size": 4, "data.normalize_reward": True},
    "RecurrentPPO": {
        **CARTPOLE,
        "model.n_steps": 4,
        "model.batch_size": 4,
        "model.lstm_hidden_size": 4,
    },
}


def behavior(folder):
    policy = load_policy(folder)
    shape = (16, *policy.observation_space.shape)
    return policy.predict(np.sin(np.arange(np.prod(shape))).reshape(shape))[0].ravel().tolist()


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", FAMILIES)
def test_a_stored_run_acts_validates_and_resumes_whole(version, name, capsys):
    run = Path(shutil.copytree(STORED / str(version) / name / "seed_0", "run"))
    expected = json.loads((STORED / str(version) / "actions.json").read_text())[name]
    assert behavior(run) == pytest.approx(expected, abs=1e-5)
    getattr(lightning_rl, name).load_from_checkpoint(run)
    assert cli("validate", "--ckpt_path", run) == 0
    episodes = table(run / "episodes.csv")
    assert (
        cli("fit", "--config", run / "config.yaml", "--run_dir", run, "--trainer.max_steps", 72)
        == 0
    )
    printed = capsys.readouterr().err
    assert "Resuming at step 48" in printed and "warm-up" not in printed
    assert table(run / "episodes.csv")[: len(episodes)] == episodes
    assert read_checkpoint(run / "last.ckpt")["global_step"] == 72


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("inside", ("--config", "inside/config.yaml", "--run_dir", "inside")),
        ("inside", ("--ckpt_path", "inside")),
        ("outside", ("--config", "outside/config.yaml", "--run_dir", "outside")),
        ("outside", ("--ckpt_path", "outside")),
    ],
)
def test_a_stored_run_with_callbacks_and_a_logger_resumes(run, words, capsys):
    """Version 0.1.0 wrote these. The parts of `outside` have folders beside the run's."""
    shutil.copytree(STORED / "1_with_parts", ".", dirs_exist_ok=True)
    elsewhere, logged = fingerprint("kept"), Path("logs/csv/version_0/metrics.csv")
    load_policy(run)
    assert cli("fit", *words, "--trainer.max_steps", 100) == 0
    printed = capsys.readouterr().err
    assert "Resuming at step 20" in printed and "not exactly" not in printed
    # No evaluation is ever longer than the first, and the patience of 3 has been used once.
    assert [row.split(",")[0] for row in table(f"{run}/evaluations.csv")[1:]] == [
        "10",
        "20",
        "30",
        "40",
    ]
    assert elsewhere.items() <= fingerprint("kept").items()
    if run == "inside":
        assert [path.name for path in Path("inside/checkpoints").iterdir()] == ["step=40.ckpt"]
    with logged.open() as file:
        steps = [row["step"] for row in csv.DictReader(file) if row["eval/mean_reward"]]
    continued = run == "outside" and "--config" in words
    assert steps == ["10", "20", "30", "40"][: 4 if continued else 2]


@pytest.mark.parametrize("way", ["--ckpt_path run", "--config run/config.yaml --run_dir run"])
@pytest.mark.parametrize("name", ["game", "sde", "scaled"])
def test_a_stored_run_keeps_the_defaults_that_it_began_with(name, way, capsys):
    """Version 0.1.0 wrote these: ALE/Pong-v5, SAC with gSDE, and a run under NormalizeReward."""
    shutil.copytree(STORED / "2_former_defaults" / name, "run")
    assert cli("fit", *way.split(), "--trainer.max_steps", 24) == 0
    assert "not exactly" not in capsys.readouterr().err
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 32) == 0
    settings = read_checkpoint(Path("run/last.ckpt"))["lightning_rl"]["settings"]
    assert {
        "game": lambda: settings["data"]["atari"]["repeat_action_probability"] == 0,
        "sde": lambda: settings["model"]["init_args"]["sde_sample_freq"] == -1,
        "scaled": lambda: settings["data"]["wrappers"] == ["NormalizeReward"],
    }[name]()


def test_a_stored_study_whose_default_has_changed_is_still_finished():
    shutil.copytree(STORED / "2_former_defaults/sde", "study/sde/seed_0")
    stated = RunFolder(Path("study/sde/seed_0")).settings()
    del stated["seed_everything"], stated["model"]["init_args"]["sde_sample_freq"]
    plan = {"variants": {"sde": {"set": stated}}}
    assert len(lightning_rl.study(plan, "study", dry_run=True).finished) == 1
    stated["model"]["init_args"]["sde_sample_freq"] = 16
    with pytest.raises(lightning_rl.InputError, match="sde_sample_freq: is 16"):
        lightning_rl.study(plan, "study", dry_run=True)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_study_is_reported(version):
    assert {row["group"] for row in report(STORED / str(version))[1]} == set(FAMILIES)


if __name__ == "__main__":
    folder = STORED / str(FORMAT)
    folder.mkdir(parents=True)
    variants = {name: {"set": {"model": name, **own}} for name, own in FAMILIES.items()}
    for index, name in enumerate(variants):
        lightning_rl.study({"set": SHARED, "variants": variants}, folder, index=index)
        run = RunFolder(folder / name / "seed_0")
        # Neither the machine's name nor its paths belong in the repository.
        run.update_record(folder=f"{name}/seed_0")
        next(run.path.glob("events.*")).rename(run.path / "events.out.tfevents.0")
        (run.path / ".lock").unlink(missing_ok=True)
    actions = {name: behavior(folder / name / "seed_0") for name in FAMILIES}
    (folder / "actions.json").write_text(json.dumps(actions) + "\n")
