"""Stock callbacks do what they say, though steps come a rollout at a time."""

import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    Timer,
)

from lightning_rl import A2C, EnvDataModule, InputError, Trainer, evaluate, load_policy
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.parts import FailAt, SignalAt
from tests.runs import assert_same_run, table
from tests.training.short import Reach, fit, record, saved_in

WEIGHT = "policy.actor.network.0.weight"


def score_of(path):
    return evaluate(load_policy(path), Reach, episodes=1).mean_reward


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def tick(*_):
        now[0] += 60

    return tick


def test_a_time_interval_saves(clock):
    timed = ModelCheckpoint(None, "{step}", save_top_k=-1, train_time_interval=timedelta(minutes=3))
    fit(35, LambdaCallback(on_train_batch_start=clock), timed)
    assert saved_in("run/checkpoints") == ["step=15.ckpt", "step=30.ckpt"]


@pytest.mark.parametrize(
    ("interval", "steps"), [(20, [20, 40]), (15, [20, 30]), (5, [10, 20, 30, 40])]
)
def test_each_file_is_ranked_by_its_own_evaluation(interval, steps):
    top = ModelCheckpoint(
        None, "{step}", "eval/mean_reward", every_n_train_steps=interval, save_top_k=-1
    )
    fit(40, top)
    assert saved_in("run/checkpoints") == [f"step={step}.ckpt" for step in steps]
    assert len({float(score) for score in top.best_k_models.values()}) == len(steps)
    for path, score in top.best_k_models.items():
        assert float(score) == pytest.approx(score_of(path), abs=1e-5)


def test_a_monitor_that_is_never_logged_is_named(capsys):
    fit(10, ModelCheckpoint(monitor="reward", every_n_train_steps=5))
    assert "ranked nothing: reward was never logged" in capsys.readouterr().err


def test_the_link_to_the_last_file_resumes_with_its_replay(capsys):
    fit(40, name="SAC", run_dir="whole")
    fit(30, ModelCheckpoint(save_last="link"), name="SAC")
    assert Path("run/checkpoints/last.ckpt").is_symlink()
    fit(40, name="SAC", ckpt_path="run/checkpoints/last.ckpt", run_dir="fork")
    assert "warm-up" not in capsys.readouterr().err
    assert_same_run("whole", "fork")


def test_a_subclass_and_a_models_own_callback_are_corrected_too():
    class Mine(ModelCheckpoint):
        def on_train_end(self, trainer, model):
            super().on_train_end(trainer, model)
            Path("ended").touch()

    class Own(A2C):
        def configure_callbacks(self):
            return Mine(filename="{step}", every_n_train_steps=12, save_top_k=-1)

    trainer = Trainer(max_steps=10, run_dir="run", accelerator="cpu")
    trainer.fit(Own(net_arch=[4]), EnvDataModule(Reach, eval_episodes=0))
    assert saved_in("run/checkpoints") == ["step=10.ckpt"] and Path("ended").exists()
    assert type(trainer.checkpoint_callback) is Mine


@pytest.mark.parametrize(("interval", "stops"), [("step", (15, 30)), ("epoch", (20, 40))])
def test_a_timer_pauses_each_launch(interval, stops, clock):
    for step in stops:
        fit(50, LambdaCallback(on_train_batch_start=clock), Timer({"seconds": 150}, interval))
        assert (record()["status"], record()["saved_step"]) == ("stopped", step)


def test_max_time_cuts_an_evaluation_short_and_the_next_launch_gets_past_it(clock):
    slow_evaluation = LambdaCallback(on_validation_start=clock)
    fit(20, run_dir="whole")
    progress = []
    for _ in range(4):
        fit(20, slow_evaluation, max_time=30)
        progress.append((record()["step"], len(table("run/evaluations.csv")) - 1))
    assert progress == [(10, 0), (10, 1), (20, 1), (20, 2)]
    assert_same_run("whole", "run")


@pytest.mark.parametrize(("every", "weights"), [(2, [1, 1, 2, 4]), (10, [1, 0, 1, 0])])
def test_the_average_is_taken_evaluated_and_saved(every, weights):
    seen = []
    note = LambdaCallback(
        on_train_batch_end=lambda t, m, *_: seen.append(m.state_dict()[WEIGHT].clone())
    )
    fit(20, note, EMAWeightAveraging(decay=0.5, update_every_n_steps=every), val_check_interval=20)
    expected = sum(w * x for w, x in zip(weights, seen, strict=True)) / sum(weights)
    torch.testing.assert_close(
        read_checkpoint(Path("run/best.ckpt"))["state_dict"][WEIGHT], expected
    )
    evaluated = float(table("run/evaluations.csv")[1].split(",")[1])
    assert score_of("run") == pytest.approx(evaluated, abs=1e-5)


def test_before_its_first_update_the_average_is_the_trained_model():
    fit(10, run_dir="plain")
    fit(10, EMAWeightAveraging(update_starting_at_step=1000))
    assert table("run/evaluations.csv") == table("plain/evaluations.csv")


def test_an_average_resumes_exactly_from_inside_an_evaluation():
    fit(30, EMAWeightAveraging(decay=0.5), run_dir="whole")
    with pytest.raises(SystemExit):
        fit(30, EMAWeightAveraging(decay=0.5), SignalAt(20, in_evaluation=True))
    fit(30, EMAWeightAveraging(decay=0.5))
    assert_same_run("whole", "run")


def test_early_stopping_takes_a_new_patience_on_a_resume():
    def never_better(patience):
        return EarlyStopping("eval/mean_length", patience=patience)

    fit(10, never_better(1))
    assert fit(100, never_better(3)).global_step == 40


def test_longer_evaluation_episodes_start_every_ranking_again(capsys):
    def run(steps, length):
        top = ModelCheckpoint(monitor="eval/mean_length")  # a longer episode would rank lower
        stop = EarlyStopping("eval/mean_length", patience=1)
        fit(steps, top, stop, data={"eval_max_steps": length})
        return float(top.best_model_score), float(stop.best_score)

    assert run(10, 1) == (1, 1)
    old = Path("run/best.ckpt").read_bytes()
    assert run(20, 2) == (2, 2)
    assert "Scores are now measured differently" in capsys.readouterr().err
    assert Path("run/best_until_10.ckpt").read_bytes() == old
    assert read_checkpoint(Path("run/best.ckpt"))["global_step"] == 20


def test_the_file_of_an_exception_resumes_a_run_without_a_folder(capsys):
    with pytest.raises(ZeroDivisionError):
        fit(20, FailAt(15), OnExceptionCheckpoint("rescue"), run_dir=None)
    fit(20, OnExceptionCheckpoint("rescue"), run_dir=None)
    assert "Resuming at step 15" in capsys.readouterr().err and not saved_in("rescue")


def test_a_refused_launch_saves_nothing_on_its_exception():
    fit(10)
    with pytest.raises(InputError, match="seed_everything"):
        fit(20, OnExceptionCheckpoint("rescue"), seed=1)
    assert not Path("rescue").exists()
