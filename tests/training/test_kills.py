"""Thirty SIGKILLs at random moments, a third of them inside a save."""

import random
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.runs import assert_same_run, finish, spawn, table, wait_until

KILLS = 10
REPLAY = "--model.learning_starts 100 --model.batch_size 8 --model.buffer_size 600"
RUNS = {
    "SAC": f"--data.env Hopper-v5 {REPLAY} --trainer.max_steps 3000",
    "PPO": "--data.env Hopper-v5 --data.num_envs 2 --model.n_steps 25 --model.batch_size 25 "
    "--data.normalize_obs true --data.normalize_reward true --trainer.max_steps 5000",
    "DQN": f"--data.env ALE/Breakout-v5 {REPLAY} --model.train_freq 10 --trainer.max_steps 3000",
}
SHARED = (
    "--model.net_arch [16] --data.eval_episodes 1 --data.eval_max_steps 30 "
    "--trainer.val_check_interval 100 --trainer.checkpoint_interval 50 "
    "--trainer.log_every_n_steps 20"
)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_killed_again_and_again_equals_the_unbroken_one(name):
    words = ["fit", "--model", name, *RUNS[name].split(), *SHARED.split(), "--run_dir"]
    finish(spawn(*words, "whole"))
    rng, last, inside_a_save = random.Random(0), Path("run/last.ckpt"), 0

    def saved_at():
        return last.stat().st_mtime_ns if last.exists() else 0

    def is_saving():
        return any(Path("run").glob(".*.ckpt.partial")) or any(Path("run").glob("*/.*.partial"))

    for kill in range(KILLS):
        before, process = saved_at(), spawn(*words, "run")
        wait_until(lambda before=before: saved_at() != before, process)
        time.sleep(rng.uniform(0, 0.5))
        while kill % 3 == 0:
            wait_until(is_saving, process)
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if is_saving():
                break
            process.send_signal(signal.SIGCONT)
        process.kill()
        assert "not exactly" not in finish(process, -signal.SIGKILL)
        inside_a_save += is_saving()
        torch.load(last, weights_only=True)
    finish(spawn(*words, "run"))
    assert inside_a_save >= 4 and len(table("run/episodes.csv")) > 5
    assert_same_run("whole", "run")
