"""Deep reinforcement learning on PyTorch Lightning.

Names load on first use, so that `--help` and environment workers never wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_rl.quick_start import collector_paused

__version__ = "0.2.0"

if TYPE_CHECKING:
    from lightning_rl.algorithms.a2c import A2C as A2C
    from lightning_rl.algorithms.bc import BC as BC
    from lightning_rl.algorithms.crossq import CrossQ as CrossQ
    from lightning_rl.algorithms.ddpg import DDPG as DDPG
    from lightning_rl.algorithms.dqn import DQN as DQN
    from lightning_rl.algorithms.flashsac import FlashSAC as FlashSAC
    from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm as OffPolicyAlgorithm
    from lightning_rl.algorithms.off_policy import Transitions as Transitions
    from lightning_rl.algorithms.offline import OfflineAlgorithm as OfflineAlgorithm
    from lightning_rl.algorithms.on_policy import Minibatch as Minibatch
    from lightning_rl.algorithms.on_policy import OnPolicyAlgorithm as OnPolicyAlgorithm
    from lightning_rl.algorithms.ppo import PPO as PPO
    from lightning_rl.algorithms.pqn import PQN as PQN
    from lightning_rl.algorithms.qrdqn import QRDQN as QRDQN
    from lightning_rl.algorithms.rebrac import ReBRAC as ReBRAC
    from lightning_rl.algorithms.recurrent_ppo import RecurrentPPO as RecurrentPPO
    from lightning_rl.algorithms.sac import SAC as SAC
    from lightning_rl.algorithms.td3 import TD3 as TD3
    from lightning_rl.algorithms.tqc import TQC as TQC
    from lightning_rl.data.data_module import EnvDataModule as EnvDataModule
    from lightning_rl.datasets import LoggedSteps as LoggedSteps
    from lightning_rl.datasets.recording import record as record
    from lightning_rl.deploy.exporting import export as export
    from lightning_rl.deploy.video import EvaluationVideo as EvaluationVideo
    from lightning_rl.deploy.video import play as play
    from lightning_rl.envs.examples.arm import Arm as Arm
    from lightning_rl.envs.examples.quadrotor import Quadrotor as Quadrotor
    from lightning_rl.envs.examples.tank import Tank as Tank
    from lightning_rl.envs.spec import EnvSpec as EnvSpec
    from lightning_rl.envs.wrappers import SelectObservation as SelectObservation
    from lightning_rl.errors import InputError as InputError
    from lightning_rl.errors import RunError as RunError
    from lightning_rl.experience.evaluation import Scores as Scores
    from lightning_rl.experience.evaluation import evaluate as evaluate
    from lightning_rl.experience.rollout import Experience as Experience
    from lightning_rl.experience.rollout import Rollout as Rollout
    from lightning_rl.networks.attention import Transformer as Transformer
    from lightning_rl.networks.batch_normalized import FlashNetwork as FlashNetwork
    from lightning_rl.networks.batch_normalized import RenormMLP as RenormMLP
    from lightning_rl.networks.ensemble import Ensemble as Ensemble
    from lightning_rl.networks.memory import Window as Window
    from lightning_rl.networks.modes import evaluating as evaluating
    from lightning_rl.networks.perceptron import MLP as MLP
    from lightning_rl.networks.recurrent import GRU as GRU
    from lightning_rl.networks.recurrent import LSTM as LSTM
    from lightning_rl.networks.residual import Residual as Residual
    from lightning_rl.networks.target import Target as Target
    from lightning_rl.policy.loading import load_policy as load_policy
    from lightning_rl.policy.policy import Policy as Policy
    from lightning_rl.policy.remembering import History as History
    from lightning_rl.replay import StoredSteps as StoredSteps
    from lightning_rl.sb3.converting import convert as convert
    from lightning_rl.studies.reporting import report as report
    from lightning_rl.studies.running import StudyResult as StudyResult
    from lightning_rl.studies.running import study as study
    from lightning_rl.studies.tuning import tune as tune
    from lightning_rl.training.env_check import check as check
    from lightning_rl.training.suggesting import suggest as suggest
    from lightning_rl.training.trainer import Trainer as Trainer

_HOMES = {
    "A2C": "algorithms.a2c",
    "DDPG": "algorithms.ddpg",
    "DQN": "algorithms.dqn",
    "OffPolicyAlgorithm": "algorithms.off_policy",
    "Transitions": "algorithms.off_policy",
    "Minibatch": "algorithms.on_policy",
    "OnPolicyAlgorithm": "algorithms.on_policy",
    "PPO": "algorithms.ppo",
    "RecurrentPPO": "algorithms.recurrent_ppo",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "TQC": "algorithms.tqc",
    "CrossQ": "algorithms.crossq",
    "FlashSAC": "algorithms.flashsac",
    "QRDQN": "algorithms.qrdqn",
    "PQN": "algorithms.pqn",
    "BC": "algorithms.bc",
    "ReBRAC": "algorithms.rebrac",
    "OfflineAlgorithm": "algorithms.offline",
    "LoggedSteps": "datasets",
    "check": "training.env_check",
    "record": "datasets.recording",
    "convert": "sb3.converting",
    "FlashNetwork": "networks.batch_normalized",
    "RenormMLP": "networks.batch_normalized",
    "Scores": "experience.evaluation",
    "evaluate": "experience.evaluation",
    "EnvDataModule": "data.data_module",
    "StoredSteps": "replay",
    "Experience": "experience.rollout",
    "Rollout": "experience.rollout",
    "export": "deploy.exporting",
    "EvaluationVideo": "deploy.video",
    "play": "deploy.video",
    "EnvSpec": "envs.spec",
    "SelectObservation": "envs.wrappers",
    "InputError": "errors",
    "RunError": "errors",
    "Ensemble": "networks.ensemble",
    "evaluating": "networks.modes",
    "GRU": "networks.recurrent",
    "LSTM": "networks.recurrent",
    "Transformer": "networks.attention",
    "Window": "networks.memory",
    "History": "policy.remembering",
    "MLP": "networks.perceptron",
    "Residual": "networks.residual",
    "Target": "networks.target",
    "load_policy": "policy.loading",
    "Policy": "policy.policy",
    "report": "studies.reporting",
    "StudyResult": "studies.running",
    "study": "studies.running",
    "tune": "studies.tuning",
    "Arm": "envs.examples.arm",
    "Quadrotor": "envs.examples.quadrotor",
    "Tank": "envs.examples.tank",
    "suggest": "training.suggesting",
    "Trainer": "training.trainer",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "functional":
        return importlib.import_module(f"{__name__}.functional")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
