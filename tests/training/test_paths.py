"""A run replaces and deletes only its own files, whatever a checkpoint says."""

import os
import random
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.profilers import SimpleProfiler

from lightning_rl import EnvDataModule, InputError, Trainer
from lightning_rl.storage.checkpoint import read_checkpoint, write_checkpoint
from tests.parts import FailAt
from tests.runs import cli, fingerprint, small
from tests.training.short import Reach, fit, saved_in

LAST = Path("run/last.ckpt")


def latest(folder, keep=1, **options):
    """Ranks by the step, so that each save deletes an earlier file."""
    return ModelCheckpoint(folder, "{step}", "step", mode="max", save_top_k=keep, **options)


@pytest.mark.parametrize("counter", [True, False])
def test_a_fork_leaves_its_parents_files_in_a_shared_folder(counter):
    def callbacks():
        fixed = ModelCheckpoint("kept", "model", save_last=True, enable_version_counter=counter)
        return latest("kept"), fixed, OnExceptionCheckpoint("kept")

    fit(10, *callbacks())
    shutil.copy(LAST, "kept/on_exception.ckpt")
    before = fingerprint("kept")
    for steps in (20, 30):
        fit(steps, *callbacks(), ckpt_path="run", run_dir="fork")
    after = fingerprint("kept")
    assert before.items() <= after.items()
    added = {Path(path).name for path in after.keys() - before.keys()}
    assert added == {"step=30.ckpt", "model-v1.ckpt", "last-v1.ckpt"}


def test_a_callback_object_that_served_the_parent_writes_into_the_fork():
    top = latest(None)
    fit(10, top)
    fit(20, top, ckpt_path="run", run_dir="fork")
    assert saved_in("run/checkpoints") + saved_in("fork/checkpoints") == [
        "step=10.ckpt",
        "step=20.ckpt",
    ]


@pytest.mark.parametrize("folder", [None, "kept"])
def test_a_moved_run_keeps_its_top_files_and_a_copy_leaves_the_originals(folder):
    fit(20, latest(folder, 2))
    shutil.move("run", "moved")
    fit(30, latest(folder, 2), run_dir="moved")
    place = folder or "moved/checkpoints"
    assert saved_in(place) == ["step=20.ckpt", "step=30.ckpt"]
    shutil.copytree("moved", "copy")
    fit(40, latest(folder, 2), run_dir="copy")
    assert saved_in(place)[:2] == ["step=20.ckpt", "step=30.ckpt"]


def test_a_callback_in_the_runs_own_folder_leaves_last_and_best_alone():
    fit(20, ModelCheckpoint("run", "best", save_last="link"))
    assert saved_in("run") == ["best-v1.ckpt", "best.ckpt", "last-v1.ckpt", "last.ckpt"]


def test_no_path_in_a_callbacks_state_touches_a_file_of_others():
    def callbacks():
        return latest("kept", save_last="link"), ModelCheckpoint("kept", "model", save_last=True)

    fit(10, *callbacks(), run_dir="other")
    theirs = [Path("kept", name) for name in saved_in("kept")]
    for name in ("thesis.txt", "kept/thesis.txt", "kept/thesis.ckpt", "kept/thesis.replay/a"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("precious")
        theirs.append(Path(name))
    Path("kept/door").symlink_to(Path.cwd() / "other")
    theirs += [Path("kept/door/last.ckpt"), Path("kept/../other/last.ckpt"), Path("kept/door")]
    before = fingerprint(".")
    fit(10, *callbacks())
    shutil.copytree("run", "start")
    clean, rng = read_checkpoint(LAST), random.Random(0)
    states = {key: state for key, state in clean["callbacks"].items() if key != "Journal"}
    spellings = [str, os.path.abspath, os.path.realpath, lambda p: f"file://{p.absolute()}"]
    containers = [
        *(lambda x: [x], lambda x: (x,), lambda x: {x}, lambda x: deque([x]), os.fsencode),
        *(lambda x: {"path": x}, lambda x: {x: x}, lambda x: {(x,): torch.tensor(0.0)}),
    ]

    def planted(state, target, contain):
        """A state in which the target is next to be deleted, with a share of its fields mangled."""
        marker = (rng.choice(spellings) if contain else os.path.abspath)(target)
        marker = str(Path.cwd() / target) if ".." in target.parts else marker
        own = {key: marker for key in state if key.endswith("_path")}
        own = {**state, **own, "best_k_models": {marker: torch.tensor(0.0)}}
        if contain:
            own["dirpath"] = rng.choice([own["dirpath"], os.path.dirname(marker), "/", ""])
            own |= {key: contain(marker) for key in state if rng.random() < 0.5}
        return own

    rounds = [(target, None) for target in theirs] + [(rng.choice(theirs), c) for c in containers]
    for number, (target, contain) in enumerate(rounds):
        crafted = {key: planted(state, target, contain) for key, state in states.items()}
        shutil.copytree("start", "run", dirs_exist_ok=True)
        write_checkpoint({**clean, "callbacks": {**clean["callbacks"], **crafted}}, LAST)
        place = f"fork{number}" if number % 3 == 2 else "run"
        assert fit(15, *callbacks(), ckpt_path="run", run_dir=place).global_step == 15
        assert {path: Path(path).read_bytes() for path in before} == before, crafted
        assert Path("kept/door").is_symlink() and Path("kept/last.ckpt").is_symlink()


def test_a_replay_files_name_leads_nowhere_else(capsys):
    fit(10, name="SAC")
    checkpoint = read_checkpoint(LAST)
    replay = checkpoint["lightning_rl"]["progress"]["ranks"][0]["learner"]["replay"]
    replay["chunks"] = [(f"../../{name}", *rows) for name, *rows in replay["chunks"]]
    write_checkpoint(checkpoint, LAST)
    fit(20, name="SAC")
    assert [path.name for path in Path().iterdir()] == ["run"]
    assert "is not the name of a replay file" in capsys.readouterr().err


def test_a_link_in_a_runs_folder_is_not_written_through():
    fit(10)
    Path("theirs").mkdir()
    shutil.move("run/episodes.csv", "theirs")
    Path("theirs/thesis.txt").write_text("precious")
    Path("run/episodes.csv").symlink_to("../theirs/episodes.csv")
    for name in ("events.out.tfevents.1", ".run.json.partial"):
        Path("run", name).symlink_to("../theirs/thesis.txt")
    before = fingerprint("theirs")
    fit(20)
    assert fingerprint("theirs") == before


@pytest.mark.parametrize("place", ["theirs", "run/../theirs", "memory://b/x", "run/$UP"])
def test_parts_that_a_checkpoint_placed_write_inside_the_runs_folder(place, capsys, monkeypatch):
    monkeypatch.setenv("UP", "../theirs")
    callbacks = [FailAt(15), ModelCheckpoint(place), OnExceptionCheckpoint(place)]
    loggers = [CSVLogger(place, "csv"), TensorBoardLogger(place, "board")]
    options = {"logger": loggers, "profiler": SimpleProfiler(place, "times"), "run_dir": "run"}
    trainer = Trainer(max_steps=20, val_check_interval=10, callbacks=callbacks, **options)
    trainer.confined = [*callbacks, *loggers, trainer.profiler]
    with pytest.raises(ZeroDivisionError):
        trainer.fit(small("A2C"), EnvDataModule(Reach, eval_episodes=1))
    trainer.profiler.describe()
    assert [path.name for path in Path().iterdir()] == ["run"]
    assert all(any(Path("run").rglob(name)) for name in ("metrics.csv", "on_exc*", "fit-times*"))
    assert capsys.readouterr().err.count("--config run/config.yaml or --trust_checkpoint") == 1


def test_a_bare_resume_stays_inside_and_the_config_keeps_the_saved_place():
    words = ["--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.dirpath=kept"]
    words += ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs", "--model=A2C"]
    words += ["--data.env=CartPole-v1", "--data.eval_episodes=0", "--trainer.max_steps=5"]
    assert cli("fit", *words, "--run_dir", "run") == 0
    before = fingerprint("kept") | fingerprint("logs")
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 10) == 0
    assert fingerprint("kept") | fingerprint("logs") == before and saved_in("run/checkpoints")
    assert cli("fit", "--config=run/config.yaml", "--run_dir=run", "--trainer.max_steps=15") == 0
    assert "epoch=0-step=15.ckpt" in saved_in("kept")


@pytest.mark.parametrize("url", ["memory://b/x", "file:///b/x"])
def test_a_url_is_refused_by_name(url):
    for options, name in (
        ({"run_dir": url}, "run_dir"),
        ({"run_dir": Path(url)}, "run_dir"),
        ({"default_root_dir": url}, "trainer.default_root_dir"),
        ({"callbacks": [OnExceptionCheckpoint(url)]}, "OnExceptionCheckpoint's dirpath"),
        ({"callbacks": [ModelCheckpoint("memory://b/x")]}, "ModelCheckpoint's dirpath"),
    ):
        with pytest.raises(InputError, match=rf"{name}: \w+:/+b/x is a URL"):
            fit(10, **options)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_name_that_the_locale_cannot_spell_works():
    config = "model: A2C\ndata: {env: CartPole-v1}\ntrainer: {default_root_dir: größe}\n"
    Path("läuft.yaml").write_text(config, "utf-8")
    script = (
        "from lightning_rl.cli.main import main; from sys import argv\n"
        "assert not main(['fit', '--config', argv[1], '--trainer.max_steps', '5'])\n"
        "assert not main(['fit', '--ckpt_path', argv[2], '--trainer.max_steps', '10'])\n"
        "assert not main(['fit', '--ckpt_path', argv[2], '--trainer.max_steps', '15', "
        "'--run_dir', argv[3], '--trainer.default_root_dir', argv[3]])\n"
        "assert not main(['fit', '--config', argv[3] + '/config.yaml', '--run_dir', argv[3]])"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, "läuft.yaml", "größe/läuft/version_0", "日本"]
    subprocess.run(command, env={**os.environ, **ascii_only}, check=True)
    assert saved_in("日本") == saved_in("größe/läuft/version_0") == ["best.ckpt", "last.ckpt"]
