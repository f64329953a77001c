"""The settings that every library is measured on. The names mean the same in all of them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """One algorithm on one environment."""

    algorithm: str
    env: str
    settings: dict[str, Any]
    net_arch: list[int]
    num_envs: int = 1
    normalized: bool = False
    peers: tuple[str, ...] = ("sb3",)
    lstm: int | None = None

    @property
    def is_atari(self) -> bool:
        """Whether it needs the Atari pipeline and a convolutional network."""
        return "NoFrameskip" in self.env

    @property
    def is_game(self) -> bool:
        """Whether it is PettingZoo's, so that a step is one of all its agents."""
        return self.env.endswith(":parallel_env")

    @property
    def is_tensor(self) -> bool:
        """Whether its environment is one of tensors, which lies on the GPU if there is one."""
        return self.env == _QUADROTOR


_QUADROTOR = "lightning_rl:Quadrotor"
_SBX = ("sb3", "sbx")
_REPLAY = {"batch_size": 256, "learning_starts": 1000, "buffer_size": 100_000, "train_freq": 1}
_PPO = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}
_RECURRENT = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
_TEAM = {**_PPO, "n_steps": 128}
_DQN = {"batch_size": 32, "learning_starts": 1000, "buffer_size": 10_000, "train_freq": 4}
_ROBOT = {"n_steps": 24, "batch_size": 6144, "n_epochs": 5, "activation": "ELU"}
_BREAKOUT = {"n_steps": 128, "batch_size": 2048, "n_epochs": 4}

CPU_CASES = {
    "sac": Case("SAC", "Hopper-v5", _REPLAY, [256, 256], peers=_SBX),
    "td3": Case("TD3", "Hopper-v5", _REPLAY, [256, 256], peers=_SBX),
    "tqc": Case("TQC", "Hopper-v5", _REPLAY, [256, 256], peers=_SBX),
    "crossq": Case("CrossQ", "Hopper-v5", _REPLAY, [256, 256], peers=_SBX),
    "ppo": Case("PPO", "Hopper-v5", _PPO, [64, 64], normalized=True, peers=_SBX),
    "a2c": Case("A2C", "CartPole-v1", {"n_steps": 5}, [64, 64], num_envs=8),
    "recurrent_ppo": Case("RecurrentPPO", "Pendulum-v1", _RECURRENT, [64], num_envs=8, lstm=64),
    "spread": Case("PPO", "mpe2.simple_spread_v4:parallel_env", _TEAM, [64, 64], num_envs=8),
    "dqn": Case("DQN", "PongNoFrameskip-v4", {**_DQN, "target_update_interval": 1000}, [512]),
    "quadrotor": Case("PPO", _QUADROTOR, _ROBOT, [64, 64], 1024, True, ("rsl_rl",)),
    "quadrotor_wide": Case("PPO", _QUADROTOR, _ROBOT, [512, 256, 128], 1024, True, ("rsl_rl",)),
}
CASES = {
    **CPU_CASES,
    "sac_gru": Case("SAC", "Hopper-v5", {**_REPLAY, "memory": "GRU"}, [256, 256], peers=()),
    "breakout": Case("PPO", "BreakoutNoFrameskip-v4", _BREAKOUT, [512], num_envs=64, peers=()),
}
GPU_CASES = ("sac", "td3", "dqn", "breakout")
