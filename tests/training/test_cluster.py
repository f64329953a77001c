"""Which processes train together under Slurm, and what a requeued job finds."""

import errno
import fcntl
import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from lightning_rl import InputError, Trainer
from tests.runs import scalars
from tests.training.short import fit, record

BATCH = {"JOB_ID": 77, "JOB_NAME": "j", "NTASKS": 4, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
STEP = {"STEP_ID": 0, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 1, "PROCID": 3, "LOCALID": 3}


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" > requeued\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(rank_zero_only, "rank", 0)

    def set_variables(**variables):
        for name, value in {**BATCH, **variables}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


class Raise(Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            signal.raise_signal(self.number)


@pytest.mark.parametrize(
    "variables",
    [{}, {"NTASKS_PER_NODE": 4}, {"STEP_ID": 4294967290}, {"STEP_ID": 2, "STEP_NUM_TASKS": 1}],
    ids=["--ntasks", "--ntasks-per-node", "salloc", "srun -n 1"],
)
def test_a_batch_script_runs_one_process(variables, slurm):
    slurm(**variables)
    assert fit(10).world_size == 1
    assert Trainer(devices=2, accelerator="cpu").strategy.launcher.num_processes == 2
    assert not Trainer(devices=2).strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize(("nodes", "devices"), [(1, 4), (2, 2)])
def test_the_tasks_of_an_srun_step_are_the_ranks(nodes, devices, slurm):
    slurm(**{**STEP, "STEP_NUM_NODES": nodes, "NTASKS": 8})
    trainer = Trainer(accelerator="cpu", num_nodes=nodes)
    assert (trainer.world_size, trainer.global_rank, trainer.num_devices) == (4, 3, devices)


def test_a_step_on_more_nodes_than_the_trainer_has_is_refused(slurm):
    slurm(**{**STEP, "STEP_NUM_NODES": 2})
    with pytest.raises(InputError, match=r"4 tasks on 2\. Set trainer\.num_nodes: 2"):
        fit(10)
    assert not Path("run").exists()


def test_a_task_that_trains_alone_writes_its_own_logs(slurm, capsys):
    slurm(**{**STEP, "STEP_NUM_NODES": 4})
    rank_zero_only.rank = 3  # as Lightning reads it at import
    assert fit(10).world_size == 1 and "eval/mean_reward" in scalars("run")
    assert "Each of 4 processes trains alone" in capsys.readouterr().err


def test_sigusr1_saves_requeues_and_the_job_finds_its_folder(slurm):
    slurm()
    with pytest.raises(SystemExit) as stop:
        fit(10, Raise(signal.SIGUSR1), run_dir=None)
    assert (stop.value.code, Path("requeued").read_text()) == (128 + signal.SIGUSR1, "requeue 77\n")
    slurm(RESTART_COUNT=1)
    trainer = fit(10, Raise(signal.SIGUSR1), run_dir=None)
    assert (trainer.run_dir.name, trainer.global_step) == ("version_0", 10)


@pytest.mark.parametrize("requeues", [True, False])
def test_the_slurm_plugin_chooses_the_signal_and_whether_to_requeue(requeues, slurm):
    slurm(NTASKS=1)
    with pytest.raises(SystemExit):
        fit(10, Raise(signal.SIGUSR2), plugins=SLURMEnvironment(requeues, signal.SIGUSR2))
    assert (record()["saved_step"], Path("requeued").exists()) == (5, requeues)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_a_requeued_job_resumes_and_others_are_told_what_to_delete(
    slurm, monkeypatch
):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    slurm()
    fit(10)
    Path("run/.lock").write_text("4242\nanother-node\n")  # as a killed holder leaves it
    with pytest.raises(InputError, match=r"delete run/\.lock"):
        fit(20)
    slurm(RESTART_COUNT=1)
    assert fit(20).global_step == 20
