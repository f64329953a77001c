"""Deep reinforcement learning on PyTorch Lightning.

Names load on first use, so that `--help` and environment workers never wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lightning_rl.algorithms.a2c import A2C
    from lightning_rl.algorithms.ddpg import DDPG
    from lightning_rl.algorithms.dqn import DQN
    from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm, Transitions
    from lightning_rl.algorithms.on_policy import Minibatch, OnPolicyAlgorithm
    from lightning_rl.algorithms.ppo import PPO
    from lightning_rl.algorithms.recurrent_ppo import RecurrentPPO
    from lightning_rl.algorithms.sac import SAC
    from lightning_rl.algorithms.td3 import TD3
    from lightning_rl.data.evaluation import Scores, evaluate
    from lightning_rl.data.module import EnvDataModule
    from lightning_rl.data.rollout import Rollout
    from lightning_rl.deploy.exporting import export
    from lightning_rl.deploy.video import EvaluationVideo, play
    from lightning_rl.envs.spec import EnvSpec
    from lightning_rl.envs.wrappers import SelectObservation
    from lightning_rl.errors import InputError, RunError
    from lightning_rl.policy.loading import load_policy
    from lightning_rl.policy.policy import Policy
    from lightning_rl.studies.reporting import report
    from lightning_rl.studies.running import StudyResult, study
    from lightning_rl.studies.tuning import tune
    from lightning_rl.training.trainer import Trainer

_HOMES = {
    "A2C": "algorithms.a2c",
    "DDPG": "algorithms.ddpg",
    "DQN": "algorithms.dqn",
    "PPO": "algorithms.ppo",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "EnvDataModule": "data.module",
    "EnvSpec": "envs.spec",
    "InputError": "errors",
    "Minibatch": "algorithms.on_policy",
    "OffPolicyAlgorithm": "algorithms.off_policy",
    "OnPolicyAlgorithm": "algorithms.on_policy",
    "Policy": "policy.policy",
    "RecurrentPPO": "algorithms.recurrent_ppo",
    "Rollout": "data.rollout",
    "RunError": "errors",
    "Scores": "data.evaluation",
    "SelectObservation": "envs.wrappers",
    "Trainer": "training.trainer",
    "Transitions": "algorithms.off_policy",
    "evaluate": "data.evaluation",
    "load_policy": "policy.loading",
    "report": "studies.reporting",
    "tune": "studies.tuning",
    "StudyResult": "studies.running",
    "study": "studies.running",
    "export": "deploy.exporting",
    "play": "deploy.video",
    "EvaluationVideo": "deploy.video",
}

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "EnvDataModule",
    "EnvSpec",
    "EvaluationVideo",
    "InputError",
    "Minibatch",
    "OffPolicyAlgorithm",
    "OnPolicyAlgorithm",
    "Policy",
    "RecurrentPPO",
    "Rollout",
    "RunError",
    "Scores",
    "SelectObservation",
    "StudyResult",
    "Trainer",
    "Transitions",
    "evaluate",
    "export",
    "load_policy",
    "play",
    "report",
    "study",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
