"""Failures stop clearly and lose nothing."""

import errno
import functools
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch import Callback

from lightning_rl import InputError, RunError
from lightning_rl.runs.checkpoint import read_checkpoint
from lightning_rl.runs.run_folder import RunFolder
from tests.runs import (
    QUICK_SAC,
    TOYS,
    assert_same_run,
    cli,
    fingerprint,
    finish,
    small,
    spawn,
    table,
    train,
    wait_until,
)
from tests.toys import Faulty


def workers():
    return [
        p
        for p in psutil.Process().children(recursive=True)
        if "spawn_main" in " ".join(p.cmdline())
    ]


@pytest.mark.parametrize(
    ("fault", "mode", "message"),
    [
        ("observation", "sync", "Environment 0 returned nan in the observation 'obs' at step 50"),
        ("reward", "sync", "Environment 0 returned inf in the reward at step 50"),
        ("raise", "sync", 'raise KeyError("the arm fell off")'),
        ("raise", "async", 'raise KeyError("the arm fell off")'),
        ("die", "async", "worker of environment 0 died in step (killed by SIGKILL)"),
        ("hang", "async", "worker of environment 0 hangs in step: no answer in 3 s"),
    ],
)
def test_a_failing_environment_exits_1_with_its_cause(fault, mode, message, capsys):
    env = [
        "--data.env",
        f"{TOYS}:Faulty",
        "--data.env_kwargs.fault",
        fault,
        "--data.vectorization",
        mode,
    ]
    limit = ["--data.step_timeout", 3] if fault == "hang" else []
    assert cli("fit", *QUICK_SAC, *env, *limit, "--data.eval_episodes", 0, "--run_dir", "run") == 1
    assert message in capsys.readouterr().err
    assert read_checkpoint(Path("run/last.ckpt"))["global_step"] == 30
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"
    assert not workers()


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_an_infinite_loss_stops_the_run_before_it_is_saved(name):
    with pytest.raises(RunError, match=r"loss is (inf|nan) at step"):
        train(
            small(name),
            functools.partial(Faulty, "huge reward"),
            200,
            val_check_interval=48,
            run_dir="run",
        )
    assert all(
        x.isfinite().all() for x in read_checkpoint(Path("run/last.ckpt"))["state_dict"].values()
    )


@pytest.mark.parametrize("failing", ["last.ckpt", "rank0"])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(failing, monkeypatch):
    def run(folder, *callbacks):
        train(
            small("SAC"),
            "Pendulum-v1",
            90,
            val_check_interval=30,
            run_dir=folder,
            callbacks=list(callbacks),
        )

    def full(descriptor, fsync=os.fsync):
        if any(
            file.fd == descriptor and failing in file.path for file in psutil.Process().open_files()
        ):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    class Fill(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 45:
                monkeypatch.setattr(os, "fsync", full)

    run("whole")
    with pytest.raises(RunError, match="No space left on device"):
        run("parts", Fill())
    assert not list(Path("parts").rglob("*.partial"))
    monkeypatch.setattr(os, "fsync", full.__defaults__[0])
    run("parts")
    assert_same_run("whole", "parts")


def test_a_folder_that_cannot_be_written_is_bad_input(capsys):
    Path("file").write_text("")
    for option in ("--run_dir", "--trainer.default_root_dir"):
        assert cli("fit", *QUICK_SAC, option, "file/run") == 2
        assert "cannot write in file/run" in capsys.readouterr().err


def test_a_folder_with_other_results_is_never_overwritten():
    train(small("SAC"), "Pendulum-v1", 5, run_dir="run")
    Path("run/last.ckpt").unlink()
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    for folder, message in (("run", "last.ckpt is gone"), ("mine", "would overwrite config.yaml")):
        with pytest.raises(InputError, match=message):
            train(small("SAC"), "Pendulum-v1", 5, run_dir=folder)
    assert Path("mine/config.yaml").read_text() == "precious"


def newer(path):
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["lightning_rl"]["format"] = 99
    torch.save(checkpoint, path)


def flipped(path):
    weight = torch.load(path, weights_only=True)["state_dict"]["critics.network.0.weight"]
    raw = weight.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(raw, raw[::-1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged, cut short"),
        (lambda path: path.write_bytes(b""), "damaged, cut short"),
        (flipped, "wrong checksum"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a lightning_rl checkpoint"),
        (lambda path: torch.save(RunFolder(path), path), "holds Python objects"),
        (newer, "format 99, from a newer lightning_rl"),
        (Path.unlink, "There is no"),
    ],
)
def test_a_bad_checkpoint_exits_2_and_changes_nothing(damage, message, capsys):
    train(small("SAC"), "Pendulum-v1", 5, run_dir="run")
    damage(Path("run/last.ckpt"))
    before = fingerprint(".")
    for command in ("fit", "validate"):
        assert cli(command, "--ckpt_path", "run/last.ckpt") == 2
        assert message in capsys.readouterr().err
    assert fingerprint(".") == before


def test_signals_save_a_kill_loses_nothing_and_a_second_process_is_refused(capsys):
    words = [*QUICK_SAC, "--trainer.max_steps", 900, "--data.vectorization", "async", "--run_dir"]
    assert cli("fit", *words, "whole") == 0
    evaluations = Path("run/evaluations.csv")
    for rows, number, status in (
        (3, signal.SIGINT, 130),
        (10, signal.SIGKILL, -9),
        (18, signal.SIGTERM, 143),
    ):
        process = spawn("fit", *words, "run", start_new_session=True)
        wait_until(
            lambda rows=rows: evaluations.exists() and len(table(evaluations)) > rows, process
        )
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGSTOP)
        assert cli("fit", *words, "run") == 2
        assert "another process is working in run" in capsys.readouterr().err
        # A terminal and a scheduler signal the whole group. The out-of-memory killer does not.
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        process.send_signal(signal.SIGCONT)
        output = finish(process, status)
        assert "Traceback" not in output
        assert number == signal.SIGKILL or "Resume with: fit --ckpt_path run" in output
        _, alive = psutil.wait_procs(children, timeout=3)
        assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert cli("fit", *words, "run") == 0
    assert_same_run("whole", "run")


class Requeue(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 25:
            signal.raise_signal(signal.SIGUSR1)


def test_under_slurm_sigusr1_saves_requeues_and_the_job_finds_its_folder(monkeypatch, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" > requeued\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with pytest.raises(SystemExit) as stop:
        train(small("SAC"), "Pendulum-v1", 40, callbacks=[Requeue()])
    assert (stop.value.code, Path("requeued").read_text()) == (128 + signal.SIGUSR1, "requeue 77\n")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    trainer = train(small("SAC"), "Pendulum-v1", 40, callbacks=[Requeue()])
    assert (trainer.run_dir.name, trainer.global_step) == ("version_0", 40)
