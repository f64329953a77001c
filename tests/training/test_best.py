"""Which policy `best.ckpt` holds."""

from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback, EarlyStopping

from lightning_rl import load_policy
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import scalars, small, table, train
from tests.toys import Counter, Toy

EVALUATED = {"eval_episodes": 1}


class Scripted(Toy):
    """Each evaluation's score is the next of `scores`."""

    limit, scores = 1, iter(())

    def __init__(self, evaluated=False):
        self.evaluated = evaluated

    def pay(self, action):
        return float(next(Scripted.scores)) if self.evaluated else 0.0


def fit(steps, scores, folder="run", **options):
    Scripted.scores = iter(scores)
    data = {**EVALUATED, "eval_env_kwargs": {"evaluated": True}}
    return train(
        small("A2C"), Scripted, steps, data, val_check_interval=10, run_dir=folder, **options
    )


def best_step(folder="run"):
    return read_checkpoint(Path(folder, "best.ckpt"))["lightning_rl"]["steps"]


def test_of_equal_scores_the_latest_is_kept():
    train(small("A2C"), Counter, 30, EVALUATED, val_check_interval=10, run_dir="run")
    assert best_step() == 30


def test_the_policy_that_a_run_starts_from_competes(capsys):
    fit(10, [1], "source")
    patient = EarlyStopping("rollout/ep_rew_mean", patience=9)
    fit(20, [80, 72, 70], init_from="source", callbacks=[patient], max_epochs=2)
    assert scalars("run")["eval/mean_reward"] == [(0, 80), (10, 72), (20, 70)]
    assert load_policy("run").predict([1.0])[0] == load_policy("source").predict([1.0])[0]
    fit(30, [79], max_epochs=3)
    assert [row.split(",")[0] for row in table("run/evaluations.csv")[1:]] == [
        "0",
        "10",
        "20",
        "30",
    ]
    assert best_step() == 0 and "Best mean return: 80.0, at step 0" in capsys.readouterr().err


class CrashAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            raise ZeroDivisionError


@pytest.mark.parametrize("folder", ["run", "fork"])
def test_a_best_policy_from_steps_that_a_crash_discarded_is_discarded_too(folder, capsys):
    with pytest.raises(ZeroDivisionError):
        fit(60, [1, 5, 2, 8, 9], checkpoint_interval=30, callbacks=[CrashAt(55)])
    assert best_step() == 50
    fit(60, [3, 3, 3], folder, ckpt_path="run")
    assert best_step(folder) == 20 and "return: 5.0, at step 20" in capsys.readouterr().err
    assert not list(Path(folder).glob(".best*"))
