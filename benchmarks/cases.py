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
    in_sbx: bool = False
    lstm: int | None = None

    @property
    def is_atari(self) -> bool:
        """Whether it needs the Atari pipeline and a convolutional network."""
        return "NoFrameskip" in self.env


_REPLAY = {"batch_size": 256, "learning_starts": 1000, "buffer_size": 100_000, "train_freq": 1}
_PPO = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}
_RECURRENT = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
_DQN = {"batch_size": 32, "learning_starts": 1000, "buffer_size": 10_000, "train_freq": 4}

CASES = {
    "sac": Case("SAC", "Hopper-v5", _REPLAY, [256, 256], in_sbx=True),
    "td3": Case("TD3", "Hopper-v5", _REPLAY, [256, 256], in_sbx=True),
    "ppo": Case("PPO", "Hopper-v5", _PPO, [64, 64], normalized=True, in_sbx=True),
    "a2c": Case("A2C", "CartPole-v1", {"n_steps": 5}, [64, 64], num_envs=8),
    "recurrent_ppo": Case("RecurrentPPO", "Pendulum-v1", _RECURRENT, [64], num_envs=8, lstm=64),
    "dqn": Case("DQN", "PongNoFrameskip-v4", {**_DQN, "target_update_interval": 1000}, [512]),
}
