"""The other libraries, each training a case and reporting its steps after every round."""

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.cases import Case

ENDLESS = 10**9
Tick = Callable[[int], None]
_CONTRIB = ("RecurrentPPO", "TQC", "CrossQ")


def train_sb3(library: str, case: Case, tick: Tick, steps: int = ENDLESS) -> None:
    """Stable-Baselines3, sb3-contrib or SBX."""
    from stable_baselines3.common import env_util, vec_env
    from stable_baselines3.common.callbacks import BaseCallback

    class Ticking(BaseCallback):
        def _on_rollout_start(self) -> None:
            tick(self.model.num_timesteps * case.num_envs // self.model.n_envs)

        def _on_step(self) -> bool:
            return True

    policy, layout = "MlpPolicy", dict[str, Any](net_arch=case.net_arch)
    if case.is_atari:
        importlib.import_module("ale_py")
        env: Any = vec_env.VecFrameStack(env_util.make_atari_env(case.env, case.num_envs), 4)
        policy, layout = "CnnPolicy", {}  # its Nature network already ends in 512 units
    elif case.is_game:
        import supersuit

        game = importlib.import_module(case.env.partition(":")[0]).parallel_env()
        agents = supersuit.pettingzoo_env_to_vec_env_v1(game)
        env = supersuit.concat_vec_envs_v1(agents, case.num_envs, base_class="stable_baselines3")
    else:
        env = env_util.make_vec_env(case.env, case.num_envs)
    if case.lstm:
        policy, layout = "MlpLstmPolicy", {**layout, "lstm_hidden_size": case.lstm}
    package = "sb3_contrib" if case.algorithm in _CONTRIB else "stable_baselines3"
    module = importlib.import_module("sbx" if library == "sbx" else package)
    algorithm = getattr(module, case.algorithm)
    env = vec_env.VecNormalize(env) if case.normalized else env
    model = algorithm(
        policy, env, policy_kwargs=layout, seed=None if case.is_game else 0, **case.settings
    )
    model.learn(steps, callback=Ticking())


def train_rsl_rl(case: Case, tick: Tick) -> None:
    """rsl_rl's PPO on the quadrotor, with a fixed rate, an unclipped value loss and no logging."""
    import torch
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    from lightning_rl.envs.examples.quadrotor import Quadrotor

    class Flight:
        num_envs, num_actions, cfg = case.num_envs, 2, None
        device = "cuda" if torch.cuda.is_available() else "cpu"

        def __init__(self) -> None:
            self.env = Quadrotor(self.num_envs, self.device)
            self.obs = self.env.reset(seed=0)[0]

        def get_observations(self) -> Any:
            return TensorDict({"state": self.obs}, [self.num_envs])

        def step(self, actions: Any) -> Any:
            self.obs, reward, terminated, truncated, _ = self.env.step(actions.clamp(-1, 1))
            return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated}

    rollout = case.settings["n_steps"] * case.num_envs
    network = {
        "class_name": "MLPModel",
        "hidden_dims": case.net_arch,
        "activation": case.settings["activation"].lower(),
        "obs_normalization": case.normalized,
    }
    config = {
        "num_steps_per_env": case.settings["n_steps"],
        "obs_groups": {"actor": ["state"], "critic": ["state"]},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": case.settings["n_epochs"],
            "num_mini_batches": rollout // case.settings["batch_size"],
            "learning_rate": 3e-4,
            "schedule": "fixed",
            "entropy_coef": 0.0,
            "use_clipped_value_loss": False,
        },
    }
    runner = OnPolicyRunner(Flight(), config, device=Flight.device)
    runner.iteration_callbacks.append(lambda _, index, *__: tick((index + 1) * rollout))
    runner.learn(ENDLESS)
