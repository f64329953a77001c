"""A second launch on a folder: what may differ, and what is never lost."""

import functools
import json
from pathlib import Path

import gymnasium as gym
import pytest
from lightning.pytorch import Callback
from torch.utils.tensorboard import SummaryWriter

from lightning_rl import EnvDataModule, InputError, Trainer, report
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import (
    QUICK_SAC,
    TOYS,
    assert_same_run,
    cli,
    fingerprint,
    scalars,
    small,
    table,
    train,
)
from tests.toys import Counter

LONGER = ("--trainer.max_steps", 90)


def fit(*words):
    return cli("fit", *QUICK_SAC, *words)


def test_an_environments_own_info_keys_mean_nothing_to_the_learner():
    class Chatty(Counter):
        def info(self):
            return {"life_lost": False, "lives": 3}

    model = small("SAC")
    train(model, Chatty, 20)
    assert not model.replay[:].terminated.any()


def test_another_programs_tensorboard_files_are_not_overwritten(capsys):
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1, 5)
    before = fingerprint("logs")
    assert fit("--run_dir", "logs") == 2
    assert "would overwrite events" in capsys.readouterr().err
    assert before.items() <= fingerprint("logs").items()


def test_code_is_told_apart_by_its_file_but_may_move(capsys):
    Path("moved").mkdir()
    for name in ("easy.py", "hard.py", "moved/easy.py"):
        Path(name).write_text(TOYS.read_text())
    assert fit("--data.env", "easy.py:Counter", "--run_dir", "run") == 0
    assert fit("--data.env", "hard.py:Counter", "--run_dir", "run", *LONGER) == 2
    assert "data.env: is 'hard:Counter'" in capsys.readouterr().err
    assert fit("--data.env", "moved/easy.py:Counter", "--run_dir", "run", *LONGER) == 0


def test_where_a_run_began_is_a_learning_setting():
    assert fit("--run_dir", "scratch") == 0
    for length in ((), LONGER):
        assert fit("--init_from", "scratch", "--run_dir", "tuned", *length) == 0
    assert cli("fit", "--config", "tuned/config.yaml", "--ckpt_path", "tuned") == 0
    assert fit("--init_from", "tuned", "--run_dir", "scratch") == 2
    assert [row["seeds"] for row in report(["scratch", "tuned"])[1]] == [1, 1]


def test_a_wrapper_that_remembers_across_episodes_resumes_exactly():
    words = ("--data.wrappers", f"['{TOYS}:Tiring']", "--data.eval_episodes", 0, "--run_dir")
    assert (
        fit(*words, "whole", *LONGER) == fit(*words, "parts") == fit(*words, "parts", *LONGER) == 0
    )
    assert_same_run("whole", "parts")


def test_an_environments_start_and_end_are_not_a_schedule(capsys):
    for steps in (10, 20):
        data = {"env_kwargs": {"start": 0, "end": 5}, "resume_env": "replay"}
        train(small("A2C"), lambda start, end: Counter(), steps, data, run_dir="run")
    assert "not exactly" not in capsys.readouterr().err


def test_the_same_command_again_resumes_a_fork_and_appends_nothing_twice():
    more = ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=eval/mean_reward"]
    more += ["--data.wrappers+=TimeAwareObservation"]
    assert fit(*more, "--run_dir", "a") == fit(*more, "--run_dir", "a") == 0
    fork = ("fit", "--ckpt_path", "a", "--run_dir", "b", "--model.tau", 0.5, *LONGER)
    assert cli(*fork, "--trainer.max_time", 1e-6) == cli(*fork, "--trainer.max_time", "null") == 0
    launches = json.loads(Path("b/run.json").read_text())["launches"]
    assert [launch["from_step"] for launch in launches] == [60, 61]


def test_extending_with_a_rate_that_is_over_is_never_silent(capsys):
    assert fit("--run_dir", "run") == 0
    extend = ("fit", "--ckpt_path", "run", *LONGER, "--model.learning_rate")
    assert cli(*extend, "{start: 1e-3, end: 0}") == 2
    assert "a new schedule needs `steps`" in capsys.readouterr().err
    assert cli(*extend, "{start: 1e-3, end: 0, steps: 50}") == 2
    assert "falls to 0 at step 50" in capsys.readouterr().err
    assert cli(*extend, "{start: 1e-3, end: 0, steps: 90}") == 0


def test_a_changed_task_gets_a_new_best_and_keeps_the_old():
    assert fit("--run_dir", "run") == 0
    old = Path("run/best.ckpt").read_bytes()
    assert cli("fit", "--ckpt_path", "run", *LONGER, "--data.max_episode_steps", 200) == 0
    assert read_checkpoint(Path("run/best.ckpt"))["global_step"] == 90
    assert Path("run/best_until_60.ckpt").read_bytes() == old


def test_a_run_without_checkpoints_is_not_replaced_by_another():
    train(small("A2C"), Counter, 50, run_dir="run", enable_checkpointing=False, max_time=1e-6)
    with pytest.raises(InputError, match="but the run in run has 'A2C'"):
        train(small("SAC"), Counter, 50, run_dir="run")


def test_a_flag_beats_the_checkpoints_evaluation_arguments(capsys):
    assert fit("--data.eval_env_kwargs.g", 10, "--run_dir", "run") == 0
    printed = set()
    for words in ((), ("--data.env_kwargs.g", 1)):
        assert cli("validate", "--ckpt_path", "run", *words) == 0
        printed.add(capsys.readouterr().out)
    assert len(printed) == 2


def test_save_checkpoint_after_fit_is_resumable_with_workers_too(capsys):
    data = {"vectorization": "async"}
    train(small("SAC"), "Pendulum-v1", 30, data).save_checkpoint("mine.ckpt")
    assert train(small("SAC"), "Pendulum-v1", 40, ckpt_path="mine.ckpt").global_step == 40
    printed = capsys.readouterr().err
    assert "Resuming at step 30" in printed and "not exactly" not in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_loss",
            "eval/mean_reward",
        ),
        ("--trainer.callbacks LearningRateMonitor --trainer.logger false", "has no logger"),
        ("--model.net_arch.pi [4]", "net_arch is a list, so give it whole"),
        ("--model TD3 --run_dir 2024", "holds a run of SAC"),
    ],
)
def test_a_mismatch_exits_2_with_its_cause(words, message, capsys):
    Path("year.yaml").write_text("run_dir: 2024")
    assert fit("--config", "year.yaml", "--trainer.max_steps", 1) == 0
    assert fit(*words.split()) == 2
    assert message in capsys.readouterr().err


def test_one_part_of_a_default_can_be_set(capsys):
    words = (
        "--model.optimizer.init_args.alpha",
        0.9,
        "--data.env",
        "CartPole-v1",
        "--print_config",
    )
    assert cli("fit", "--model", "A2C", *words) == 0
    assert (
        "RMSprop\n      init_args:\n        alpha: 0.9\n        eps: 1.0e-05"
        in capsys.readouterr().out
    )
    assert small("DQN", exploration={"end": 0.5}).exploration.at(50_000) == 0.75


@pytest.mark.parametrize(
    "form",
    [
        gym.make,
        lambda name: lambda: gym.make(name),
        lambda name: functools.partial(gym.make, name),
        lambda name: gym.make_vec(name, vectorization_mode="sync"),
    ],
    ids=["instance", "closure", "partial", "vector"],
)
def test_environments_that_were_passed_as_objects_are_told_apart(form):
    for name in ("CartPole-v1", "Acrobot-v1"):
        for steps in (10, 20):
            train(small("A2C"), form(name), steps, run_dir=name)
    with pytest.raises(InputError, match=r"data\.env: is '<python object .*Acrobot-v1>'"):
        train(small("A2C"), form("Acrobot-v1"), 20, run_dir="CartPole-v1")
    assert cli("fit", "--ckpt_path", "Acrobot-v1") == 2


def test_the_config_of_an_extended_run_with_priorities_repeats_it():
    words = ("--model.prioritized", "true", "--run_dir", "run")
    assert fit(*words) == fit(*words, *LONGER) == 0
    assert cli("fit", "--config", "run/config.yaml", "--run_dir", "again") == 0
    assert_same_run("run", "again")


def test_bad_input_that_shows_only_in_training_leaves_a_resumed_run_as_it_was():
    assert fit("--run_dir", "run") == 0
    before, curves = fingerprint("run"), scalars("run")
    typo = ("--trainer.callbacks=EarlyStopping", "--trainer.callbacks.monitor=eval/typo")
    assert cli("fit", "--ckpt_path", "run", *LONGER, *typo) == 2
    assert before.items() <= fingerprint("run").items() and scalars("run") == curves


def test_a_finished_run_without_checkpoints_says_so(capsys):
    words = ("--trainer.enable_checkpointing", "false", "--run_dir", "run")
    assert fit(*words) == 0
    before = fingerprint("run")
    assert fit(*words) == 0
    assert "already finished" in capsys.readouterr().err
    assert fit(*words, *LONGER) == fit(*words, "--model.tau", 0.5) == 2
    assert fingerprint("run") == before


def test_a_length_that_the_run_has_passed_is_refused(capsys):
    for _ in range(3):
        assert fit("--run_dir", "run", "--trainer.max_time", 1e-6) == 0
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 2) == 2
    assert "already at step 3. Give 3 to end it there" in capsys.readouterr().err
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 3) == 0
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"


def test_a_trainer_that_starts_again_forgets_its_failed_launch():
    trainer = Trainer(max_steps=40, run_dir="run", callbacks=[failing := FailOnce()])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(small("SAC"), EnvDataModule(Counter))
    trainer.fit(small("SAC"), EnvDataModule(Counter))
    assert (
        failing.failed and trainer.run_logger.episodes == len(table("run/episodes.csv")[1:]) == 13
    )


class FailOnce(Callback):
    failed = False

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 20 and not self.failed:
            self.failed = True
            raise ZeroDivisionError


def test_a_folder_with_a_dot_is_not_taken_for_code():
    assert fit("--trainer.default_root_dir", "runs.old") == 0
    assert cli("fit", "--ckpt_path", next(Path("runs.old").glob("*/*")), *LONGER) == 0
