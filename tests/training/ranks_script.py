"""Trains on two CPU ranks. Each rank writes down what it saw, for `test_ranks.py`."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import ClassVar

import torch
from lightning.pytorch import Callback

import lightning_rl
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import SMALL, train


class Witness(Callback):
    """Notes the weights and the batch of the first update, and the gradient that it stepped on."""

    seen: ClassVar = {}

    def on_train_start(self, trainer, model):
        update = model.update

        def noting(batch):
            self.seen.setdefault("batch", batch._asdict())
            self.seen.setdefault("before", {k: v.clone() for k, v in model.state_dict().items()})
            return update(batch)

        model.update = noting

    def on_before_optimizer_step(self, trainer, model, optimizer):
        grads = [p.grad.clone() for group in optimizer.param_groups for p in group["params"]]
        self.seen.setdefault("gradient", grads)


class Stop(Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= 100 and trainer.global_rank == 1:
            os.kill(os.getpid(), self.number)


def make(name):
    # No entropy term, so that SAC's critic loss has the same noise-free form on any batch.
    own = {"SAC": {"gamma": 0.0}, "PPO": {"max_grad_norm": None, "target_kl": 1e-4}}.get(name, {})
    return getattr(lightning_rl, name)(net_arch=[8], learning_rate=0.01, **SMALL[name], **own)


def run(name, folder, *callbacks, **options):
    model = make(name)
    data = {
        "normalize_obs": True,
        "normalize_reward": True,
        "max_episode_steps": 9,
        "eval_episodes": 3,
    }
    options |= {"devices": "auto" if "SLURM_STEP_ID" in os.environ else 2}
    options |= {"val_check_interval": 64, "callbacks": list(callbacks)}
    trainer = train(model, "Pendulum-v1", 192, data, run_dir=folder, **options)
    seen = {
        **Witness.seen,
        "after": model.state_dict(),
        "compiled": model.updater.fast_path.compiled,
    }
    torch.save(seen, f"{folder}{trainer.global_rank}.pt")
    trainer.strategy.barrier()


if __name__ == "__main__":
    name, folder, action = sys.argv[1:]
    extra = {"witness": [Witness()], "stop": [Stop(signal.SIGTERM)], "kill": [Stop(signal.SIGKILL)]}
    if action == "witness":  # the same processes also stop and resume, which saves their start
        with contextlib.suppress(SystemExit):
            run(name, "parts", Stop(signal.SIGTERM))
        assert read_checkpoint(Path("parts/last.ckpt"))["global_step"] < 192
        run(name, "parts")
    try:
        run(name, folder, *extra.get(action, ()), compile=action == "compile")
    except SystemExit:
        sys.exit(143 if os.environ["LOCAL_RANK"] == "0" else 0)
