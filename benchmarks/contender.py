"""One library training one case, in windows of time that `speed.py` asks for.

It prints a line of JSON after its first update and after each window, and waits in between.
"""

import json
import os
import resource
import sys
import tempfile
import time
from typing import Any

from benchmarks.cases import CASES, Case
from benchmarks.peers import ENDLESS, Tick, train_rsl_rl, train_sb3


class Meter:
    """Told of each finished round of collecting and updating."""

    def __init__(self, first_update_after: int) -> None:
        self.first_update_after = first_update_after
        self.window: tuple[float, int, float] | None = None

    def tick(self, steps: int) -> None:
        """Report and wait, if the window is over."""
        if steps <= self.first_update_after:
            return
        rate = None
        if self.window is not None:
            began, first_step, seconds = self.window
            if (elapsed := time.perf_counter() - began) < seconds:
                return
            rate = (steps - first_step) / elapsed
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"rate": rate, "megabytes": megabytes}), flush=True)
        if not (line := sys.stdin.readline()):
            sys.exit()
        request = json.loads(line)
        if request["threads"]:
            sys.modules["torch"].set_num_threads(request["threads"])
        self.window = (time.perf_counter(), steps, request["seconds"])


def build_ours(case: Case) -> tuple[Any, Any]:
    """This project's model and data module for a case."""
    import torch

    import lightning_rl

    memory = {"lstm_hidden_size": case.lstm} if case.lstm else {}
    model = getattr(lightning_rl, case.algorithm)(net_arch=case.net_arch, **case.settings, **memory)
    normalized: dict[str, Any] = {
        "normalize_obs": case.normalized,
        "normalize_reward": case.normalized,
    }
    where = {"device": "cuda"} if case.is_tensor and torch.cuda.is_available() else {}
    data = lightning_rl.EnvDataModule(
        case.env,
        env_kwargs=where,
        num_envs=case.num_envs,
        eval_episodes=0,
        agent_ids=not case.is_game,
        **normalized,
    )
    return model, data


def train_ours(case: Case, tick: Tick, steps: int = ENDLESS, precision: str = "32-true") -> None:
    """With the defaults, logging included. Like the peers, it does not evaluate or save."""
    from lightning_rl import Trainer

    model, data = build_ours(case)

    def ticking(batch: Any, _: int) -> Any:
        tick(model.steps - batch.size)
        return batch

    # A callback would count as a user's code, for which the compiler checks each batch anew.
    data.on_after_batch_transfer = ticking
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"enable_checkpointing": False, "precision": precision}
        Trainer(max_steps=steps, compile=True, run_dir=folder, **options).fit(model, data)


def main(library: str, name: str, cores: str) -> None:
    """`library` is a peer, or our precision. `name` is a case, or one's fields as JSON.

    `cores` is the only way to set JAX's threads.
    """
    if int(cores):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    case = CASES.get(name) or Case(**json.loads(name))
    meter = Meter(case.settings.get("learning_starts", 0))
    if library in ("32-true", "auto"):
        train_ours(case, meter.tick, precision=library)
    elif library == "rsl_rl":
        train_rsl_rl(case, meter.tick)
    else:
        train_sb3(library, case, meter.tick)


if __name__ == "__main__":
    main(*sys.argv[1:])
