"""A failure is a failure, and what was written can be read."""

import csv
import json
import math
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch import Callback

from lightning_rl import InputError, RunError, play, record, report, study, tune
from lightning_rl.studies import aggregates
from tests.reach_toys import Stuck
from tests.runs import QUICK_SAC, cli, fingerprint, small, train
from tests.toys import Counter, Toy

EVALUATED = {"eval_episodes": 1}


class Reporting(Toy):
    def __init__(self, key, value):
        self.key, self.value = key, value

    def info(self):
        return {self.key: self.value}


@pytest.mark.parametrize(
    ("key", "value"),
    [("gap", math.inf), ("gap", -math.inf), ("a\nb", 2), ("a\rb ", 2), ('a,"b";c', math.inf)],
)
def test_any_logged_key_and_value_resumes_and_is_reported(key, value):
    data = {**EVALUATED, "log_info": [key], "env_kwargs": {"key": key, "value": value}}
    for steps in (10, 20, 30):
        train(small("A2C"), Reporting, steps, data, run_dir="run")
    assert report("run", "out")[1][0]["final_mean"] == 3
    assert report("run", "out", metric=f"eval/{key}")[1][0]["final_mean"] == value
    with open("run/evaluations.csv", newline="") as file:
        assert [len(row) for row in csv.reader(file)] == [9] * 4


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_start"])
@pytest.mark.parametrize(
    "remove", [lambda: Path("run").rename("old"), lambda: shutil.rmtree("run")]
)
def test_a_run_whose_folder_has_gone_leaves_the_next_one_there_alone(remove, hook):
    newer = {}

    def replace(self, trainer, *_):
        if trainer.global_step == 20 and not newer:
            remove()
            shutil.copytree("other", "run")
            newer.update(fingerprint("run"))

    train(small("SAC"), Counter, 3, run_dir="other")
    callback = type("Replace", (Callback,), {hook: replace})()
    options = {"run_dir": "run", "val_check_interval": 10, "callbacks": [callback]}
    with pytest.raises(RunError, match="was moved or deleted"):
        train(small("A2C"), Counter, 50, EVALUATED, **options)
    assert fingerprint("run") == newer


class Quits(Toy):
    def __init__(self, abruptly=False):
        self.leave = os._exit if abruptly else sys.exit

    def pay(self, action):
        self.leave(0)


def test_an_environment_that_exits_is_a_failure(capsys):
    env = f"--data.env={__file__}:Quits"
    assert cli("fit", *QUICK_SAC, env, "--run_dir=run") == 1
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"
    assert cli("validate", env, f"--policy={__file__}:still") == 1
    assert capsys.readouterr().err.count("self.leave(0)") == 2


def still(obs):
    return [0.0]


def test_so_is_a_callback_that_exits():
    callback = type("Quit", (Callback,), {"on_train_start": lambda *_: sys.exit(0)})()
    with pytest.raises(RunError, match=r"sys.exit\(\) was called"):
        train(small("A2C"), Counter, 10, callbacks=[callback])


def test_a_trial_whose_process_just_ends_has_failed_and_is_not_started_again():
    settings = {"model": "A2C", "data.env": f"{__file__}:Quits", "data.env_kwargs.abruptly": True}
    with pytest.raises(RunError, match="No trial"):
        tune({"set": settings, "trials": 1, "search": {"model.gamma": [0.9]}}, "out")
    assert len(json.loads(Path("out/trial_0/seed_0/run.json").read_text())["launches"]) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_video_that_could_not_be_written_is_a_failure_and_leaves_no_file(monkeypatch):
    import imageio_ffmpeg

    train(small("A2C"), "Pendulum-v1", 5, run_dir="run")
    limited = Path("ffmpeg").absolute()
    limited.write_text(f'#!/bin/sh\nulimit -f 2\nexec {imageio_ffmpeg.get_ffmpeg_exe()} "$@"\n')
    limited.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(limited))
    with pytest.raises(RunError, match=r"Cannot write x.mp4"):
        play("run", output="x.mp4", max_episode_steps=20)
    assert not Path("x.mp4").exists()


def test_what_a_killed_recording_left_does_not_stop_the_next():
    Path("demos/.abc.partial/data").mkdir(parents=True)
    record(still, Counter, 1, output="demos")
    assert os.listdir("demos") == ["data"]


@pytest.mark.parametrize("where", ["ask", "save"])
def test_the_step_timeout_holds_for_every_call_to_a_worker(where):
    data = {"step_timeout": 1, "env_kwargs": {"where": where}}
    with pytest.raises(RunError, match=f"hangs in {where}: no answer in 1 s"):
        train(small("SAC", hindsight=True), Stuck, 4, data)


def test_the_chance_of_improvement_takes_memory_in_proportion_to_the_runs():
    ours, theirs = np.arange(400.0), np.arange(400.0) - 0.5
    tracemalloc.start()
    value, low, high = aggregates.with_interval(aggregates.improvement, [ours], [theirs])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert low < value == 401 / 800 < high and peak < 50e6


def test_each_base_counts_towards_the_limit_on_cells():
    bases = ["a2c_cartpole.yaml", "ppo_cartpole.yaml", "dqn_cartpole.yaml"]
    with pytest.raises(InputError, match="at most 10,000 cells"):
        study({"base": bases, "seeds": list(range(10_000))}, "out", dry_run=True)


def test_a_label_with_a_line_break_stays_one_cell_of_text():
    train(small("A2C"), Counter, 5, EVALUATED, run_dir="run")
    report("run", "out", rename={"A2C": "a\r=1+1"})
    with open("out/summary.csv", newline="") as file:
        assert [row["group"] for row in csv.DictReader(file)] == ["a\r=1+1"]


def test_a_quoted_seed_is_a_number_and_a_tilde_may_start_a_folders_name():
    Path("c.yaml").write_text('seed_everything: "3"\n')
    assert cli("fit", "--config=c.yaml", *QUICK_SAC, "--run_dir=~x") == 0
    assert "seed_everything: 3\n" in Path("~x/config.yaml").read_text()
    assert cli("validate", "--ckpt_path=~x", "--output=~x/s.json") == cli("report", "~x") == 0


class Growing(Toy):
    """Each episode pays more than the one before."""

    episodes = 0

    def pay(self, action):
        self.episodes += self.t == 0
        return float(self.episodes)


def test_runs_of_unequal_length_are_compared_at_the_last_step_that_all_reached():
    for seed, steps in enumerate((20, 20, 50)):
        options = {"seed": seed, "run_dir": f"runs/{seed}", "val_check_interval": 10}
        train(small("A2C"), Growing, steps, EVALUATED, **options)
    (row,) = report("runs")[1]
    assert (row["final_mean"], row["best_mean"], row["min_steps"]) == (6, 6, 20)
