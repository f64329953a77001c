"""Stock Lightning parts work, and count environment steps."""

import csv
import json
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from lightning_rl import EnvDataModule, InputError, Trainer
from lightning_rl.config.arguments import default_arguments
from lightning_rl.config.unknown_names import REFUSED
from lightning_rl.storage.checkpoint import read_checkpoint
from lightning_rl.training.lightning_patches import loops
from tests.parts import Batches, SignalAt
from tests.runs import assert_identical, assert_same_run, scalars, small, table, train
from tests.toys import Counter

DATA = {"eval_episodes": 1, "max_episode_steps": 10, "num_envs": 2}


def test_three_optimizers_still_count_environment_steps():
    batches = Batches()
    stock = ModelCheckpoint(every_n_train_steps=25, save_top_k=-1, filename="{step}")
    callbacks = [batches, stock, LearningRateMonitor("step")]
    model = small("SAC", train_freq=3, gradient_steps=2, learning_rate={"start": 0.1, "end": 0})
    options = {"val_check_interval": 30, "log_every_n_steps": 20, "run_dir": "run"}
    train(model, "Pendulum-v1", 60, DATA, callbacks=callbacks, **options)
    assert batches.steps == list(range(6, 61, 6))
    assert sorted(path.name for path in Path("run").glob("checkpoints/*.ckpt")) == [
        "step=24.ckpt",
        "step=48.ckpt",
    ]
    assert read_checkpoint(Path("run/last.ckpt"))["global_step"] == 60
    curves = scalars("run")
    assert [step for step, _ in curves["eval/mean_reward"]] == [30, 60]
    assert [step for step, _ in curves["train/critic_loss"]] == [24, 30, 42, 60]
    assert dict(curves["lr-Adam/actor"]) == pytest.approx({24: 0.1, 42: 0.04, 60: 0.01})


def test_a_stock_checkpoint_resumes_exactly_as_a_fork():
    callbacks = [ModelCheckpoint(every_n_train_steps=40, save_top_k=-1, filename="{step}")]
    train(small("SAC"), "Pendulum-v1", 60, DATA, callbacks=callbacks, run_dir="run")
    fork = train(small("SAC"), "Pendulum-v1", 60, DATA, "run/checkpoints/step=40.ckpt").run_dir
    assert fork == Path("checkpoints/sac_pendulum-v1/version_0")
    assert_same_run("run", fork)


def test_model_checkpoint_keeps_the_top_evaluation():
    top = ModelCheckpoint(monitor="eval/mean_reward", mode="max")
    model = small("SAC", learning_rate=0.05)
    train(model, "Pendulum-v1", 100, DATA, callbacks=[top], val_check_interval=20, run_dir="run")
    kept, best = (read_checkpoint(Path(path)) for path in (top.best_model_path, "run/best.ckpt"))
    assert_identical(dict(kept["state_dict"]), dict(best["state_dict"]))
    assert len(list(Path("run/checkpoints").iterdir())) == 2  # the file and its replay


@pytest.mark.parametrize("monitor", ["eval/mean_reward", "rollout/ep_rew_mean"])
@pytest.mark.parametrize("interrupted_at", [None, 30, 40])
def test_early_stopping_counts_evaluations_across_a_resume(monitor, interrupted_at):
    def run(*extra):
        callbacks = [EarlyStopping(monitor, mode="max", patience=2), *extra]
        return train(
            small("A2C"),
            Counter,
            500,
            DATA,
            callbacks=callbacks,
            val_check_interval=20,
            run_dir="run",
        )

    if interrupted_at:
        with pytest.raises(SystemExit):
            run(SignalAt(interrupted_at))
    assert run().global_step == 60
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"


def test_csv_logger_profiler_and_a_callbacks_own_log(capsys):
    class Own(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            self.log("own/reward", batch.reward.sum())

    logger = CSVLogger("logs")
    options = {"logger": logger, "profiler": "simple", "log_every_n_steps": 20}
    trainer = train(small("A2C"), Counter, 40, DATA, callbacks=[Own()], **options)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for tag, steps in (
        ("own/reward", ["20", "40"]),
        ("train/loss", ["20", "40"]),
        ("eval/mean_reward", ["40"]),
    ):
        assert [row["step"] for row in rows if row[tag]] == steps
    assert len(trainer.profiler.recorded_durations["run_training_batch"]) == 4


def test_steps_past_16_million_are_logged_exactly():
    class Jump(pl.Callback):
        def on_train_start(self, trainer, module):
            module.collector.clock.steps = trainer.run_logger.closed_at = 20_000_001

    folder = train(
        small("A2C"), Counter, 20_000_011, DATA, callbacks=[Jump()], compile=False
    ).run_dir
    assert {points[-1][0] for points in scalars(folder).values()} == {20_000_011}


def test_the_last_checkpoint_holds_the_final_weights_off_the_evaluation_grid():
    model = small("SAC")
    train(model, "Pendulum-v1", 50, DATA, val_check_interval=40, run_dir="run")
    assert_identical(
        dict(read_checkpoint(Path("run/last.ckpt"))["state_dict"]), dict(model.state_dict())
    )
    assert [row.split(",")[0] for row in table("run/evaluations.csv")] == ["step", "40", "50"]


def test_each_batch_is_collected_after_the_previous_update():
    class Fresh(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            assert trainer.global_step == trainer.run_logger.learned_at + 5
            assert (trainer.current_epoch, index) == divmod(trainer.global_step // 5 - 1, 4)

    assert (
        train(small("A2C"), Counter, 60, callbacks=[Fresh()], val_check_interval=20).current_epoch
        == 3
    )


@pytest.mark.parametrize(
    ("limit", "step"),
    [
        ({"stop_reward": 3}, 300),
        ({"stop_reward": 3.5}, 400),
        ({"max_episodes": 7}, 25),
        ({"max_episodes": 7, "min_steps": 50}, 50),
        ({"max_epochs": 2, "val_check_interval": 30}, 60),
    ],
)
def test_stopping_conditions_end_with_an_evaluation_and_both_checkpoints(limit, step):
    assert (
        train(small("A2C"), Counter, 400, {"eval_episodes": 1}, run_dir="run", **limit).global_step
        == step
    )
    assert table("run/evaluations.csv")[-1].startswith(f"{step},3.0")
    assert read_checkpoint(Path("run/last.ckpt"))["global_step"] == step
    assert Path("run/best.ckpt").exists()


def test_validate_plays_other_episodes_than_those_that_chose_the_checkpoint():
    model = small("SAC")
    trainer = train(model, "Pendulum-v1", 30, {**DATA, "eval_episodes": 12})
    during = model.scores.rewards
    (metrics,) = trainer.validate(ckpt_path="best")
    assert len(set(during) | set(model.scores.rewards)) == 24
    assert metrics["eval/mean_reward"] == pytest.approx(model.scores.mean_reward)


def test_every_lightning_option_is_taken_or_refused_with_advice():
    assert default_arguments(pl.Trainer).keys() <= {*default_arguments(Trainer), *REFUSED}
    with pytest.raises(
        InputError, match=r"gradient_clip_val: does not apply.*model\.max_grad_norm"
    ):
        Trainer(gradient_clip_val=1.0)


def test_a_limit_can_be_assigned_and_is_saved_with_the_settings():
    model, data = small("A2C"), EnvDataModule(Counter, eval_episodes=1)
    trainer = Trainer(max_steps=10, run_dir="run")
    trainer.fit(model, data)
    trainer.max_steps, trainer.val_check_interval, trainer.max_epochs = 200, 20, 2
    trainer.fit(model, data)
    assert [row.split(",")[0] for row in table("run/evaluations.csv")[1:]] == ["10", "20", "40"]
    saved = read_checkpoint(Path("run/last.ckpt"))["lightning_rl"]["settings"]["trainer"]
    assert [saved[key] for key in ("max_steps", "val_check_interval", "max_epochs")] == [200, 20, 2]
    trainer.max_epochs, trainer.max_time = None, 1e-6
    trainer.fit(model, data)
    assert trainer.global_step == 45
    with pytest.raises(InputError, match=r"trainer\.max_steps: must be at least 1"):
        trainer.max_steps = 0


@pytest.mark.parametrize(
    "day", ["1:00:00:00", "01:00:00:00", "24:00:00", "1440:00", 86400, {"days": 1}, timedelta(1)]
)
def test_max_time_takes_each_form_of_a_day(day):
    assert Trainer(max_time=day).max_time == 24 * 60 * 60


def test_the_stock_trainer_is_refused():
    with pytest.raises(InputError, match=r"lightning_rl\.Trainer"):
        pl.Trainer(logger=False, max_steps=1).fit(small("SAC"), EnvDataModule(Counter))


def test_the_private_hooks_that_are_overridden_still_exist():
    own = {"is_closing_due", "_set_epoch"}
    stock = pl.Trainer(logger=False)
    for ours, theirs in (
        (loops.EpochLoop, stock.fit_loop.epoch_loop),
        (loops.FitLoop, stock.fit_loop),
        (loops.LoggerConnector, _LoggerConnector),
        (loops.CallbackConnector, stock._callback_connector),
        (loops.CheckpointConnector, stock._checkpoint_connector),
        (loops.SignalConnector, _SignalConnector),
    ):
        assert [
            name for name in vars(ours).keys() - own if name not in dir(theirs) and "__" not in name
        ] == []
    assert {"_run", "_logger_connector", "_signal_connector"} <= set(dir(stock))
