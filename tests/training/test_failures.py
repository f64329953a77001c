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
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.summary.writer.record_writer import RecordWriter

from lightning_rl import InputError, RunError
from lightning_rl.optim import fast_path
from lightning_rl.storage.checkpoint import read_checkpoint
from lightning_rl.storage.run_folder import RunFolder
from tests.parts import FailAt
from tests.runs import (
    QUICK_SAC,
    RAW,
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
from tests.training.short import fit, record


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
        pytest.param(
            *("hang", "async", "worker of environment 0 hangs in step: no answer in 3 s"),
            marks=pytest.mark.slow,
        ),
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
            RAW,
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
            36,
            val_check_interval=12,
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
            if trainer.global_step == 28:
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_launch_on_the_folder_is_refused(number, capsys):
    def interrupt(*_):
        with pytest.raises(InputError, match="another process is working in run"):
            fit(20)
        signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        fit(20, LambdaCallback(on_train_batch_start=interrupt))
    assert "Stopped at step 5. Resume with: fit --ckpt_path run" in capsys.readouterr().err
    assert (record()["status"], record()["saved_step"]) == ("stopped", 5)


def test_a_crash_between_saves_loses_nothing():
    fit(40, run_dir="whole", checkpoint_interval=20)
    with pytest.raises(ZeroDivisionError):
        fit(40, FailAt(35), checkpoint_interval=20)
    fit(40, checkpoint_interval=20)
    assert_same_run("whole", "run")


@pytest.mark.slow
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


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_while_tensorboard_writes_is_named(own, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = LambdaCallback(
        on_train_start=lambda *_: monkeypatch.setattr(RecordWriter, "write", full)
    )
    with pytest.raises(RunError, match=r"Cannot write .*: No space left on device"):
        fit(20, fill, logger=own or TensorBoardLogger("logs"))
    assert record()["status"] == "failed"


def test_a_rename_waits_for_a_reader_as_windows_requires(monkeypatch):
    refusals = iter([True, True])

    def replace(source, target, replace=Path.replace):
        if target.name == "run.json" and next(refusals, False):
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    fit(10)
    assert record()["status"] == "finished" and next(refusals, None) is None


def test_a_damaged_best_refuses_a_fork_and_is_replaced_by_a_resume(capsys):
    fit(10)
    Path("run/best.ckpt").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"best\.ckpt is damaged.*To fork without"):
        fit(20, ckpt_path="run", run_dir="fork")
    assert not Path("fork").exists()
    fit(20)
    assert "best.ckpt is damaged, so the choice" in capsys.readouterr().err
    assert read_checkpoint(Path("run/best.ckpt"))["global_step"] == 20


@pytest.mark.parametrize("place", ["run", "fork"])
def test_an_unreadable_table_is_refused_before_anything_is_written(place):
    fit(10)
    Path("run/evaluations.csv").write_text("notes\n")
    before = fingerprint(".")
    with pytest.raises(InputError, match=r"evaluations\.csv: has no column named step"):
        fit(20, ckpt_path="run", run_dir=place)
    assert fingerprint(".") == before


def test_a_fork_that_is_refused_at_its_start_leaves_no_folder():
    fit(10)
    with pytest.raises(InputError, match="has no logger"):
        fit(20, LearningRateMonitor(), logger=False, ckpt_path="run", run_dir="fork")
    assert not Path("fork").exists()


def test_a_signal_does_not_wait_for_the_compiler_and_the_run_resumes_exactly(monkeypatch):
    waited = []

    def signalled(graph, *_):
        signal.raise_signal(signal.SIGTERM)
        waited.append(True)
        return graph.forward

    def run(folder, compiler):
        monkeypatch.setattr(fast_path, "_compile_graph", compiler)
        fit(30, name="DQN", data={"env_kwargs": {"discrete": True}}, run_dir=folder, compile=True)

    with pytest.raises(SystemExit) as stop:
        run("run", signalled)
    assert (stop.value.code, waited, record()["status"]) == (143, [], "stopped")
    for folder in ("run", "whole"):
        run(folder, lambda graph, *_: graph.forward)
    assert_same_run("whole", "run")
