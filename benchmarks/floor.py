"""What a case cannot go below: its environment alone, plus its updates' matrix products alone.

Each product takes whichever route is the fastest for it here, at the precision that is run.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.cases import CASES, Case
from benchmarks.contender import build_ours
from lightning_rl import Trainer
from lightning_rl.envs.examples.quadrotor import Quadrotor
from lightning_rl.machine import usable_cores
from lightning_rl.optim.products import rerouted, usable_routes

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "mkldnn_rnn_layer", "_cudnn_rnn")
_MANY = 64


class Products(TorchDispatchMode):
    """Keeps each matrix product that runs, with its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []
        self.chosen: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.removesuffix("_backward") in _PRODUCTS:
            self.calls.append((func, [_laid_out(x) for x in args], kwargs or {}))
        return func(*args, **(kwargs or {}))

    def choose_routes(self, precision: str) -> None:
        """Time each kind of product by every route, with its operands already cast."""
        best: dict[str, tuple[Any, Any, Any]] = {}
        self.chosen = []
        for func, args, kwargs in self.calls:
            kind = repr((func, [(x.shape, x.stride()) if torch.is_tensor(x) else x for x in args]))
            if kind not in best:
                ways = [(func, args, kwargs)]
                if routed := rerouted("onednn", func, args):
                    ways.append((routed, args, {}))
                if precision == "auto" and "bfloat16" in usable_routes():
                    ways.append((func, tree_map_only(torch.Tensor, _halved, args), kwargs))
                best[kind] = min(ways, key=_seconds) if len(ways) > 1 else ways[0]
            self.chosen.append(best[kind])

    def replay(self) -> None:
        """Run them again, and nothing else."""
        for func, args, kwargs in self.chosen:
            func(*args, **kwargs)
        _finished()


def _halved(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16() if x.is_floating_point() else x


def _seconds(way: tuple[Any, Any, Any]) -> float:
    func, args, kwargs = way
    return min(seconds_per_call(lambda: func(*args, **kwargs), 0.02) for _ in range(3))


def _finished(*_: object) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _laid_out(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.ndim == 4:  # the faster layout for convolutions
        return x.detach().contiguous(memory_format=torch.channels_last)
    return x.detach() if isinstance(x, torch.Tensor) else x


def seconds_per_call(function: Callable[[], object], seconds: float) -> float:
    """The mean time of a call."""
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds or not calls:
        function()
        calls += 1
    return elapsed / calls


def environment(case: Case, model: Any, data: Any) -> tuple[Callable[[], None], int]:
    """A function that takes random steps, and how many. Many copies step as they do in the run."""
    envs = model.collector.envs
    if case.is_tensor:
        vector = Quadrotor(case.num_envs, str(envs.tensors.device))
        thrust = torch.zeros(case.num_envs, 2, device=envs.tensors.device)
        vector.reset(seed=0)
        return lambda: _finished([vector.step(thrust) for _ in range(20)]), 20 * case.num_envs
    actions = [envs.action_space.sample() for _ in range(100)]
    if case.num_envs >= _MANY:
        rows = np.resize(actions, (10, case.num_envs))
        return lambda: _finished([envs.step(row, 0) for row in rows]), rows.size
    env = data.env_config.build()
    env.reset(seed=0)

    def play() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return play, len(actions)


def serve(case: Case, model: Any, data: Any, precision: str) -> None:
    """Answer each window that `speed.py` asks for, with the seconds that a step cannot go below."""
    rounds = model.policy_delay
    rollouts = [model.collector.collect(model.steps_per_rollout) for _ in range(rounds)]
    with Products() as products:
        for rollout in rollouts:
            model.learn(rollout)
    times = {}
    for threads in sorted({1, min(2, usable_cores()), usable_cores()}):
        torch.set_num_threads(threads)
        products.choose_routes(precision)
        products.replay()
        times[threads] = seconds_per_call(products.replay, 1)
    torch.set_num_threads(min(times, key=times.__getitem__))
    products.choose_routes(precision)
    (play, played), learned = environment(case, model, data), sum(x.size for x in rollouts)
    print("{}", flush=True)
    for line in sys.stdin:
        half = json.loads(line)["seconds"] / 2
        parts = {
            "env": seconds_per_call(play, half) / played,
            "products": seconds_per_call(products.replay, half) / learned,
        }
        print(json.dumps({"rate": 1 / sum(parts.values()), "megabytes": 0, **parts}), flush=True)


def main(case: Case, precision: str) -> None:
    """Train up to the first update, and serve from there."""
    model, data = build_ours(case)

    class Serving(Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            if trainer.global_step > case.settings.get("learning_starts", 0):
                serve(case, model, data, precision)
                trainer.should_stop = True

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"enable_checkpointing": False, "callbacks": [Serving()]}
        Trainer(run_dir=folder, compile=False, **options).fit(model, data)


if __name__ == "__main__":
    main(CASES[sys.argv[1]], sys.argv[2])
