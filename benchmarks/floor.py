"""What a case cannot go below: its environment alone, plus its updates' matrix products alone."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cases import CASES, Case
from benchmarks.contender import build_ours
from lightning_rl import Trainer
from lightning_rl.machine import usable_cores

_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "mkldnn_rnn_layer", "_cudnn_rnn")
_SECONDS = 1.5


class Products(TorchDispatchMode):
    """Keeps each matrix product that runs, with its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.removesuffix("_backward") in _PRODUCTS:
            self.calls.append((func, [_laid_out(x) for x in args], kwargs or {}))
        return func(*args, **(kwargs or {}))

    def replay(self) -> None:
        """Run them again, and nothing else."""
        for func, args, kwargs in self.calls:
            func(*args, **kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()


def _laid_out(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.ndim == 4:  # the faster layout for convolutions
        return x.detach().contiguous(memory_format=torch.channels_last)
    return x.detach() if isinstance(x, torch.Tensor) else x


def seconds_per_call(function: Callable[[], object]) -> float:
    """The mean time of a call."""
    function()
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < _SECONDS:
        function()
        calls += 1
    return elapsed / calls


def measure(case: Case) -> dict[str, float]:
    """Seconds for each step, in the environment and in products."""
    model, data = build_ours(case)
    env = data.recipe.build()
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(100)]

    def play() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    found = {"env": seconds_per_call(play) / len(actions)}

    class Recording(Callback):
        def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
            if trainer.global_step <= case.settings.get("learning_starts", 0):
                return
            rounds = getattr(model, "policy_delay", 1)
            rollouts = [model.collector.collect(model.steps_per_rollout) for _ in range(rounds)]
            with Products() as products:
                for rollout in rollouts:
                    model.learn(rollout)
            times = []
            for threads in sorted({1, min(2, usable_cores()), usable_cores()}):
                torch.set_num_threads(threads)
                times.append(seconds_per_call(products.replay))
            found["products"] = min(times) / sum(rollout.reward.size for rollout in rollouts)
            trainer.should_stop = True

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"enable_checkpointing": False, "callbacks": [Recording()]}
        Trainer(run_dir=folder, compile=False, **options).fit(model, data)
    return found


if __name__ == "__main__":
    print(json.dumps(measure(CASES[sys.argv[1]])))
