"""Short runs, and comparing them."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import lightning_rl
from lightning_rl import EnvDataModule, Rollout, Trainer
from lightning_rl.cli.main import main
from lightning_rl.storage.checkpoint import read_checkpoint

ROOT = Path(__file__).parents[1]
TOYS, PARTS = ROOT / "tests/toys.py", ROOT / "tests/parts.py"
OFF_POLICY = ("SAC", "TD3", "DDPG", "TQC", "CrossQ", "FlashSAC", "DQN", "QRDQN")
GREEDY = ("DQN", "QRDQN", "PQN")
ON_POLICY = ("A2C", "PPO", "RecurrentPPO")
OFFLINE = ("BC", "ReBRAC")
ALL = (*OFF_POLICY, "PQN", *ON_POLICY)

RAW = {"normalize_obs": False, "normalize_reward": False}
"""For a test that compares the numbers that a learner sees with the environment's own."""

_REPLAY = {"buffer_size": 100, "batch_size": 8, "learning_starts": 20}
_EPOCHS = {"n_steps": 16, "batch_size": 8, "n_epochs": 2}
_EPSILON = {"start": 1, "end": 0.1}
SMALL = {
    **dict.fromkeys(OFF_POLICY, _REPLAY),
    "TQC": {**_REPLAY, "n_quantiles": 5, "top_quantiles_to_drop_per_net": 1},
    "DQN": {**_REPLAY, "target_update_interval": 24, "exploration": _EPSILON},
    "QRDQN": {**_REPLAY, "target_update_interval": 24, "exploration": _EPSILON, "n_quantiles": 5},
    "PQN": {**_EPOCHS, "exploration": _EPSILON},
    **{name: {"batch_size": 8} for name in OFFLINE},
    "A2C": {},
    "PPO": _EPOCHS,
    "RecurrentPPO": {**_EPOCHS, "lstm_hidden_size": 8},
}
QUICK = [
    *("--model.net_arch", "[8]", "--trainer.max_steps", "60", "--data.eval_episodes", "1"),
    *("--trainer.val_check_interval", "30", "--data.max_episode_steps", "10"),
]
QUICK_SAC = [
    *("--model", "SAC", "--data.env", "Pendulum-v1", "--model.learning_starts", "20"),
    *("--model.batch_size", "8", "--model.buffer_size", "1000", *QUICK),
]


def small(name, **settings):
    return getattr(lightning_rl, name)(**{"net_arch": [8], **SMALL[name], **settings})


def classic(name):
    return "CartPole-v1" if name in GREEDY else "Pendulum-v1"


def train(model, env, steps, data=None, ckpt_path=None, init_from=None, **trainer):
    trainer = Trainer(max_steps=steps, enable_progress_bar=False, accelerator="cpu", **trainer)
    module = EnvDataModule(env, **{"eval_episodes": 0, **(data or {})})
    trainer.fit(model, module, ckpt_path=ckpt_path, init_from=init_from)
    return trainer


def built(model, env, data=None):
    """The model with its networks for `env`, as a run would make them, but untrained."""
    with contextlib.closing(EnvDataModule(env, **{"eval_episodes": 0, **(data or {})})) as module:
        spec = module.open(seed := int(os.environ.get("PL_GLOBAL_SEED", 0)))
    torch.manual_seed(seed)
    model.ensure_built(spec)
    return model


def cli(*words):
    return main([str(word) for word in words])


def spawn(*words, **options):
    """The command line in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "lightning_rl", *map(str, words)],
        env={**os.environ, **options.pop("env", {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def as_background_job():
    """For `preexec_fn`: a script starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def finish(process, status=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def scalars(folder):
    """Every TensorBoard point that is in the files, by tag."""
    found = defaultdict(list)
    for path in sorted(Path(folder).glob("events.out.tfevents.*"), key=os.path.getmtime):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return {tag: sorted(points) for tag, points in found.items()}


def table(path):
    """A CSV file without its seconds."""
    rows = [line.split(",") for line in Path(path).read_text().splitlines()]
    seconds = rows[0].index("seconds")
    return [",".join(row[:seconds] + row[seconds + 1 :]) for row in rows]


def fingerprint(folder):
    return {str(p): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()}


def assert_identical(one, other, where=""):
    if isinstance(one, dict):
        assert one.keys() == other.keys(), where
        for key in one:
            assert_identical(one[key], other[key], f"{where}.{key}")
    elif isinstance(one, list | tuple):
        assert len(one) == len(other), where
        for index, pair in enumerate(zip(one, other, strict=True)):
            assert_identical(*pair, f"{where}[{index}]")
    elif isinstance(one, torch.Tensor | np.ndarray):
        one, other = (x.detach() if torch.is_tensor(x) else x for x in (one, other))
        np.testing.assert_array_equal(one, other, where)
    else:
        assert one == other, where


def final_state(folder):
    """All that a run holds, but for the clock and the names of its replay files."""
    folder = Path(folder)
    last = read_checkpoint(folder / "last.ckpt")
    ranks = last["lightning_rl"]["progress"]["ranks"]
    learners = [rank["learner"] for rank in ranks]
    for learner in (*learners, *learners[0].get("teammates", ())):
        if replay := learner.get("replay"):
            rows = {}
            for name, start, _ in replay.pop("chunks"):
                columns = dict(np.load(folder / "last.replay" / name))
                keys = columns.pop("final_keys").tolist()
                for column, values in columns.items():
                    places = keys if "finals" in column else enumerate([0] * len(values), start)
                    for (row, env), value in zip(places, values, strict=True):
                        if row > replay["first"]:
                            rows[column, row, env] = value.tobytes()
            replay["rows"] = rows
    run_logger = {k: v for k, v in last["callbacks"]["Journal"].items() if k != "seconds"}
    return {
        "weights": dict(last["state_dict"]),
        "optimizers": [state["state"] for state in last["optimizer_states"]],
        "ranks": ranks,
        "run_logger": run_logger,
        "best": dict(read_checkpoint(folder / "best.ckpt")["state_dict"]),
        "episodes": table(folder / "episodes.csv"),
        "evaluations": table(folder / "evaluations.csv"),
        "curves": {tag: points for tag, points in scalars(folder).items() if tag != "time/fps"},
    }


def assert_same_run(one, other):
    assert_identical(final_state(one), final_state(other))


def rollout_of(obs, start, action, reward, terminated, valid, ends):
    """A rollout whose final observations are given by their `(time, env)`."""
    final_obs = {name: np.zeros_like(x[1:]) for name, x in obs.items()}
    for place, final in ends.items():
        for name, x in final.items():
            final_obs[name][place] = x
    return Rollout(obs, start, action, reward, terminated, valid, final_obs)
