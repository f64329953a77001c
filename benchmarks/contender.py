"""One library training one case, in windows of time that `speed.py` asks for.

It prints a line of JSON after its first update and after each window, and waits in between.
"""

import importlib
import json
import os
import resource
import sys
import time
from typing import Any

from benchmarks.cases import CASES, Case

ENDLESS = 10**9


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
            os._exit(0)
        request = json.loads(line)
        if request["threads"]:
            sys.modules["torch"].set_num_threads(request["threads"])
        self.window = (time.perf_counter(), steps, request["seconds"])


def build_ours(case: Case) -> tuple[Any, Any]:
    """This project's model and data module for a case."""
    import lightning_rl

    memory = {"lstm_hidden_size": case.lstm} if case.lstm else {}
    model = getattr(lightning_rl, case.algorithm)(net_arch=case.net_arch, **case.settings, **memory)
    normalized: dict[str, Any] = {
        "normalize_obs": case.normalized,
        "normalize_reward": case.normalized,
    }
    data = lightning_rl.EnvDataModule(
        case.env, num_envs=case.num_envs, eval_episodes=0, **normalized
    )
    return model, data


def train_ours(case: Case, meter: Meter) -> None:
    """With the defaults, logging included. Like the peers, it does not evaluate or save."""
    from lightning.pytorch import Callback

    from lightning_rl import Trainer

    class Ticking(Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            meter.tick(trainer.global_step)

    model, data = build_ours(case)
    options: dict[str, Any] = {"enable_checkpointing": False, "callbacks": [Ticking()]}
    Trainer(max_steps=ENDLESS, default_root_dir=os.environ["TMPDIR"], **options).fit(model, data)


def train_peer(library: str, case: Case, meter: Meter) -> None:
    """Stable-Baselines3, sb3-contrib or SBX."""
    from stable_baselines3.common import env_util, vec_env
    from stable_baselines3.common.callbacks import BaseCallback

    class Ticking(BaseCallback):
        def _on_rollout_start(self) -> None:
            meter.tick(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    policy, layout = "MlpPolicy", dict[str, Any](net_arch=case.net_arch)
    if case.is_atari:
        importlib.import_module("ale_py")
        env: Any = vec_env.VecFrameStack(env_util.make_atari_env(case.env, case.num_envs), 4)
        policy, layout = "CnnPolicy", {}  # its Nature network already ends in 512 units
    else:
        env = env_util.make_vec_env(case.env, case.num_envs)
    if case.lstm:
        policy, layout = "MlpLstmPolicy", {**layout, "lstm_hidden_size": case.lstm}
    package = "sbx" if library == "sbx" else "sb3_contrib" if case.lstm else "stable_baselines3"
    algorithm = getattr(importlib.import_module(package), case.algorithm)
    env = vec_env.VecNormalize(env) if case.normalized else env
    model = algorithm(policy, env, policy_kwargs=layout, seed=0, **case.settings)
    model.learn(ENDLESS, callback=Ticking())


def main(library: str, name: str, cores: str) -> None:
    """`cores` confines the process, which is the only way to set JAX's threads."""
    if int(cores):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    case = CASES[name]
    meter = Meter(case.settings.get("learning_starts", 0))
    train_ours(case, meter) if library == "ours" else train_peer(library, case, meter)


if __name__ == "__main__":
    main(*sys.argv[1:])
