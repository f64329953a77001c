"""Two real CPU ranks, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lightning_rl import Minibatch, Transitions
from tests.runs import (
    QUICK_SAC,
    ROOT,
    assert_identical,
    assert_same_run,
    finish,
    spawn,
    table,
    train,
    wait_until,
)
from tests.training.ranks_script import make


def ranks(*words, status=0):
    command = [sys.executable, ROOT / "tests/training/ranks_script.py", *words]
    done = subprocess.run(command, capture_output=True, timeout=600)
    assert done.returncode == status, done.stderr.decode()
    return [torch.load(f"{words[1]}{rank}.pt") for rank in range(2)] if status == 0 else None


def srun(*words):
    """Two tasks with the variables of `srun --ntasks 2`, which start no process themselves."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_PORT": str(free.getsockname()[1])}
    step = {"JOB_ID": 7, "JOB_NAME": "j", "NTASKS": 2, "STEP_ID": 0, "NNODES": 1, "NODEID": 0}
    tasks = []
    for rank in range(2):
        own = {f"SLURM_{k}": str(v) for k, v in {**step, "PROCID": rank, "LOCALID": rank}.items()}
        command = [sys.executable, ROOT / "tests/training/ranks_script.py", *words]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        tasks.append(subprocess.Popen(command, env={**os.environ, **shared, **own}, **output))
    for task in tasks:
        finish(task)
    return [torch.load(f"{words[1]}{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("name", "launcher"), [("PPO", srun), pytest.param("SAC", ranks, marks=pytest.mark.slow)]
)
def test_ranks_share_weights_and_gradients_but_not_experience_and_resume_exactly(name, launcher):
    one, other = launcher(name, "whole", "witness")
    assert_identical(dict(one["after"]), dict(other["after"]))
    assert one["after"]["policy.preprocessor.parts.0.normalizer.count"] == pytest.approx(
        192, rel=1e-4
    )
    assert not torch.equal(one["batch"]["obs"], other["batch"]["obs"])
    assert len(table("whole/episodes.csv")) - 1 == 2 * (96 // 9)
    assert len(list(Path("whole").glob("events*"))) == 1

    alone = make(name)
    train(alone, "Pendulum-v1", 1, {"normalize_obs": True, "normalize_reward": True})
    alone.load_state_dict(one["before"])
    joined = {
        k: torch.cat([v, other["batch"][k]]) for k, v in one["batch"].items() if torch.is_tensor(v)
    }
    gradients = []

    def note(loss, optimizer):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients.append(torch.autograd.grad(loss, parameters))
        return loss

    alone.optimize = note
    alone.update((Transitions if name == "SAC" else Minibatch)(**joined))
    torch.testing.assert_close(one["gradient"], list(gradients[0]))

    assert_same_run("whole", "parts")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_signal_to_one_rank_stops_all_and_new_processes_resume_exactly(name):
    ranks(name, "whole", "none")
    ranks(name, "parts", "stop", status=143)
    ranks(name, "parts", "none")
    assert_same_run("whole", "parts")


@pytest.mark.slow
def test_the_average_over_ranks_compiles():
    one, other = ranks("SAC", "compiled", "compile")
    assert one["compiled"] and other["compiled"]
    assert_identical(dict(one["after"]), dict(other["after"]))
    torch.testing.assert_close(
        one["after"], ranks("SAC", "eager", "none")[0]["after"], rtol=1e-2, atol=1e-3
    )


@pytest.mark.slow
def test_when_one_rank_dies_the_other_exits_1_and_the_run_resumes():
    process = spawn(
        "fit", *QUICK_SAC, "--trainer.max_steps", 9000, "--trainer.devices", 2, "--run_dir", "run"
    )
    wait_until(Path("run/last.ckpt").exists, process)
    first = psutil.Process(process.pid)
    (second,) = first.children()
    listening = {
        c.laddr.ip for p in (first, second) for c in p.net_connections() if c.status == "LISTEN"
    }
    second.kill()
    output = finish(process, 1)
    assert "Another rank failed or was killed" in output and "Traceback" not in output
    assert listening == {"127.0.0.1"}
    fewer = ["--trainer.devices", 1, "--trainer.max_time", 0.1]
    assert "had 2 rank(s) and now has 1" in finish(spawn("fit", "--ckpt_path", "run", *fewer))


@pytest.mark.slow
def test_ranks_agree_on_batch_statistics_and_on_the_scale_of_rewards():
    one, other = (dict(seen["after"]) for seen in ranks("FlashSAC", "whole", "train"))
    assert_identical(one, other)
    assert one["critics.network.0.running_mean"].abs().max() > 0 < one["reward_scaler.largest"]
