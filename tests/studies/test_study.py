import signal
from pathlib import Path

import optuna
import pytest
import torch

from lightning_rl import InputError, study, tune
from lightning_rl.config import presets
from lightning_rl.config.config_file import read_config
from lightning_rl.config.merging import merge
from lightning_rl.studies import executors
from lightning_rl.studies.checking import Checker
from lightning_rl.studies.plan import plan_study
from tests.runs import (
    TOYS,
    as_background_job,
    assert_same_run,
    cli,
    fingerprint,
    finish,
    spawn,
    wait_until,
)
from tests.studies.plans import (
    BRIEF,
    STOPPED_ONCE,
    TINY,
    InProcess,
    cell_processes,
    record,
    written,
)


def test_variants_inherit_from_the_top_and_names_stay_inside_the_output():
    config = {
        "base": "sac_pendulum.yaml",
        "seeds": [0, 1],
        "grid": {"model.gamma": [0.5, 0.9]},
        "variants": {"plain": None, "../up/$x": {"seeds": [7], "set": {"model.gamma": 0.1}}},
    }
    cells = plan_study(config, Path("study.yaml"))
    folders = [cell.folder.as_posix() for cell in cells]
    assert folders[:4] == [f"plain/gamma={g}/seed_{s}" for g in (0.5, 0.9) for s in (0, 1)]
    assert cells[4].variant == "../up/$x" and len(cells) == 5
    assert len(cells[4].folder.parts) == 2 and ".." not in cells[4].folder.parts


def test_a_variant_can_give_each_of_its_bases_other_settings():
    short = {"base": "sac_hopper.yaml", "set": {"trainer.max_steps": 5}}
    cells = plan_study(
        {"variants": {"SAC": [{"base": "sac_pendulum.yaml"}, short]}}, Path("s.yaml")
    )
    steps = {c.folder.as_posix(): merge(c.assignments)["trainer"]["max_steps"] for c in cells}
    assert steps == {"SAC/sac_pendulum/seed_0": 20_000, "SAC/sac_hopper/seed_0": 5}
    assert [cell.variant for cell in cells] == ["SAC", "SAC"]


def test_a_variant_can_hold_one_set_for_each_environment():
    sets = [{"set": {"data.env": name}} for name in ("A-v0", "B-v0")]
    cells = plan_study({"base": "sac_hopper.yaml", "variants": {"SAC": sets}}, Path("s.yaml"))
    assert {c.folder.as_posix(): merge(c.assignments)["data"]["env"] for c in cells} == {
        "SAC/sac_hopper/seed_0": "A-v0",
        "SAC/sac_hopper/env=B-v0/seed_0": "B-v0",
    }


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("algorithms", 45),
        ("buffer_size", 9),
        ("network_width", 9),
        ("seed_variance", 10),
        ("dqn_variants", 21),
        pytest.param("single_runs", 10, marks=pytest.mark.slow),  # these two open Atari games
        pytest.param("short_runs", 5, marks=pytest.mark.slow),
        ("small_tasks", 24),
        ("flashsac", 15),
        ("arm", 9),
        ("hidden_velocities", 6),
        pytest.param("games", 18, marks=pytest.mark.slow),
    ],
)
def test_each_bundled_study_passes_its_checks(name, cells, capsys):
    assert cli("study", "--config", f"{name}.yaml", "--output", "out", "--dry_run") == 0
    assert len(capsys.readouterr().out.splitlines()) == cells and not Path("out").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"grid": {"model.gama": [0.5]}},
            "study.yaml: model.gama: unknown setting for A2C. Did you mean gamma?",
        ),
        ({"grid": {"gamma": [0.5]}}, "study.yaml: gamma: unknown setting"),
        ({"grid": {"model.gamma": [0.5, 2]}}, "(in the cell gamma=2/seed_0)"),
        ({"grid": {"model.gamma": 0.5}}, "study.yaml: grid.model.gamma: expected a list"),
        ({"grid": {"model.gamma": [0.5, 0.5]}}, "two cells would both be"),
        ({"grid": {"model": ["A2C", "TD3"]}}, "TD3 needs continuous"),
        ({"seed": [1]}, "Did you mean seeds?"),
        ({"base": "nothing.yaml"}, "no config file or preset named nothing.yaml"),
    ],
    ids=range(8),
)
def test_every_cell_is_checked_before_any_starts(config, message, capsys):
    assert cli("study", *written(**config), "out") == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_a_stopped_study_skips_finished_cells_and_resumes_the_rest(in_process, capsys):
    words = written(set=STOPPED_ONCE, seeds=[0, 1])
    assert cli("study", *words, "whole", "--index", 1) == 0
    Path("stop").write_text("seed_1")
    assert cli("study", *words, "parts") == 128 + signal.SIGTERM
    first = fingerprint("parts/seed_0")
    assert cli("study", *words, "parts") == 0
    assert fingerprint("parts/seed_0") == first
    assert [launch["from_step"] for launch in record("parts/seed_1")["launches"]] == [0, 10]
    assert_same_run("whole/seed_1", "parts/seed_1")
    assert cli("study", *written(seeds=[0], set={**BRIEF, "model.gamma": 0.1}), "parts") == 2
    assert "model.gamma: is 0.1, but the run in parts/seed_0" in capsys.readouterr().err


@pytest.mark.slow
def test_a_study_killed_halfway_ends_like_an_unbroken_one():
    words = written(seeds=[0, 1])
    for index in (1, 0):
        assert cli("study", *words, "whole", "--index", index) == 0
    process = spawn("study", *words, "parts")
    wait_until(Path("parts/seed_1/last.ckpt").exists, process)
    first, (cell,) = fingerprint("parts/seed_0"), cell_processes()
    cell.suspend()
    process.kill()
    cell.kill()
    finish(process, -signal.SIGKILL)
    assert record("parts/seed_1")["status"] == "running"
    assert cli("study", *words, "parts") == 0
    assert fingerprint("parts/seed_0") == first
    for seed in ("seed_0", "seed_1"):
        assert_same_run(f"whole/{seed}", f"parts/{seed}")


@pytest.mark.parametrize("where", ["in_process", pytest.param("apart", marks=pytest.mark.slow)])
def test_a_failed_cell_is_reported_and_does_not_stop_the_rest(where, request, capsys):
    if where == "in_process":
        request.getfixturevalue(where)
    faulty = {
        **TINY,
        "data": {"env": f"{TOYS}:Faulty", "eval_episodes": 0},
        "trainer.max_steps": 60,
    }
    del faulty["trainer"]
    words = written(set=faulty, grid={"data.env_kwargs.fault": ["raise", "none"]})
    assert cli("study", *words, "out", "--jobs", 2) == 1
    printed = capsys.readouterr().out
    assert "1 of 2 cells are finished" in printed and "the arm fell off" in printed
    assert Path("out/fault=none/seed_0/best.ckpt").exists()


@pytest.mark.parametrize(("jobs", "gpus"), [(2, ["4,6", "5"]), (4, ["4", "5", "6", "4"])])
def test_jobs_split_cores_and_gpus(jobs, gpus, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(executors, "usable_cores", lambda: 8)
    shares = [executors.Local(jobs).share(slot) for slot in range(jobs)]
    cores = dict.fromkeys(("OMP_NUM_THREADS", "LIGHTNING_RL_CORES"), str(8 // jobs))
    assert shares == [{**cores, "CUDA_VISIBLE_DEVICES": own} for own in gpus]


SEARCH = {
    "model.learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "model.net_arch": [[4], [8, 8]],
}


def test_a_stopped_search_goes_on_with_its_trial_and_its_best_settings_train(in_process):
    Path("stop").write_text("trial_1/seed_0")
    assert cli("tune", *written(set=STOPPED_ONCE, trials=2, search=SEARCH), "out") == 143
    assert_search_resumes(evaluations=4)


@pytest.mark.slow
def test_ctrl_c_saves_a_searchs_trial_even_in_a_background_job():
    words = written(trials=2, search=SEARCH)
    process = spawn("tune", *words, "out", preexec_fn=as_background_job)
    wait_until(Path("out/trial_1/seed_0/last.ckpt").exists, process)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, 130)
    assert not cell_processes()
    assert_search_resumes(evaluations=12)


def assert_search_resumes(evaluations):
    first = fingerprint("out/trial_0")
    found = tune("study.yaml", "out")
    assert [trial.state.name for trial in found.trials] == ["COMPLETE"] * 2
    assert [len(trial.intermediate_values) for trial in found.trials] == [evaluations] * 2
    assert fingerprint("out/trial_0") == first
    assert len(record("out/trial_1/seed_0")["launches"]) == 2
    assert cli("fit", "--config", "out/best.yaml", "--run_dir", "best") == 0
    assert_same_run("best", f"out/trial_{found.best_trial.number}/seed_0")
    assert cli("tune", *written(trials=3, search={"model.gamma": [0.5]}), "out") == 2


@pytest.mark.slow
def test_a_trial_that_alone_gets_sigterm_resumes_and_completes():
    Path("stop").write_text("trial_0/seed_0")
    (trial,) = tune({"set": STOPPED_ONCE, "trials": 1, "search": SEARCH}, "out").trials
    assert (trial.state.name, len(trial.intermediate_values)) == ("COMPLETE", 4)
    assert [launch["from_step"] for launch in record("out/trial_0/seed_0")["launches"]] == [0, 10]


def three_unbeatable_trials():
    Path("out").mkdir()
    earlier = optuna.create_study(
        storage="sqlite:///out/optuna.db", study_name="lightning_rl", direction="maximize"
    )
    unbeatable = dict.fromkeys(range(200), 1000.0)
    for _ in range(3):
        earlier.add_trial(optuna.trial.create_trial(value=1000, intermediate_values=unbeatable))


def test_a_trial_is_pruned_from_its_third_evaluation_on(in_process, monkeypatch):
    stopped = []
    monkeypatch.setattr(InProcess, "status", lambda self, folder: None)
    monkeypatch.setattr(InProcess, "stop", lambda self, folder: stopped.append(folder))
    three_unbeatable_trials()
    trial = tune({"set": BRIEF, "trials": 4, "search": {"model.gamma": [0.5]}}, "out").trials[3]
    assert (trial.state.name, len(trial.intermediate_values)) == ("PRUNED", 3)
    assert stopped == [Path("out/trial_3/seed_0")]


@pytest.mark.slow
def test_a_pruned_trials_process_saves_and_stops():
    three_unbeatable_trials()
    endless = {**TINY, "trainer": {"max_steps": 10**7, "val_check_interval": 250, "compile": False}}
    found = tune({"set": endless, "trials": 4, "search": {"model.gamma": [0.5]}}, "out")
    assert found.trials[3].state.name == "PRUNED"
    assert record("out/trial_3/seed_0")["status"] == "stopped"


def test_a_bad_search_key_is_named_before_any_trial(capsys):
    config = read_config(presets.STUDIES / "tune_ppo.yaml")
    config["search"]["model.n_epoch"] = [1, 2]
    assert cli("tune", *written(**config), "out") == 2
    assert "Did you mean n_epochs?" in capsys.readouterr().err and not Path("out").exists()


def test_a_cell_with_a_tensor_environment_passes_its_checks():
    (cell,) = plan_study({"base": "sac_quadrotor.yaml", "seeds": [0]}, Path("s.yaml"))
    assert Checker().check(cell)["data"]["num_envs"] == 64


def test_a_search_can_minimize_another_metric(in_process, capsys):
    fixed = {**BRIEF, "data": {"env": f"{TOYS}:Levels", "log_info": ["level"], "eval_episodes": 1}}
    config = {"set": fixed, "trials": 4, "metric": "eval/level", "mode": "min"}
    config["search"] = {"data.env_kwargs.level": {"low": 1.0, "high": 2.0}}
    found = tune(config, "out")
    levels = [trial.params["data.env_kwargs.level"] for trial in found.trials]
    assert found.best_value == pytest.approx(min(levels))
    assert read_config(Path("out/best.yaml"))["trainer"]["monitor"]["mode"] == "min"
    assert cli("tune", *written(**{**config, "metric": "eval/levl"}), "other") == 2
    assert "Did you mean eval/level" in capsys.readouterr().err


def test_a_trial_that_breaks_a_constraint_cannot_win(in_process):
    fixed = {**BRIEF, "data": {"env": f"{TOYS}:Levels", "eval_episodes": 1}}
    config = {"set": fixed, "trials": 4, "metric": "eval/level_sum"}
    config["search"] = {"data.env_kwargs.level": {"low": 1.0, "high": 2.0}}
    fixed["model.constraints"] = {"level": 1e6}
    sums = sorted(trial.value for trial in tune(config, "free").trials)
    fixed["model.constraints"] = {"level": (sums[1] + sums[2]) / 2}
    found = tune(config, "held")
    assert found.best_value == sums[1]
    assert [trial.state.name for trial in found.trials].count("PRUNED") == 2


def test_a_study_does_not_write_through_a_link_that_leads_out(in_process):
    for folder in ("out", "elsewhere"):
        Path(folder).mkdir()
    Path("out/a").symlink_to(Path("elsewhere").resolve())
    with pytest.raises(InputError, match="leads out of"):
        study({"variants": {"a": {"set": BRIEF}}}, "out")
    assert not list(Path("elsewhere").iterdir())
