"""A setting that has no effect is named once, and the run goes on."""

import functools
import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch import Callback

from lightning_rl import PPO, Trainer
from tests.runs import SMALL, small, train
from tests.toys import Counter, Noise, SavingWalker

IMAGES = functools.partial(Noise, spaces.Box(0, 255, (8, 8, 3), np.uint8))
CATEGORIES = functools.partial(Noise, spaces.Discrete(3))
ONE_UPDATE = {"n_epochs": 1, "batch_size": 16}
EVALUATION = {
    "eval_env": Counter,
    "eval_env_kwargs": {"discrete": False},
    "eval_seed": 1,
    "eval_deterministic": False,
    "eval_max_steps": 5,
}


def named(capsys):
    return re.findall(r"Warning: (?:the )?(\S+) .*has no effect", capsys.readouterr().err)


def vector():
    return SyncVectorEnv([Counter])


@pytest.mark.parametrize(
    ("name", "settings", "unused"),
    [
        ("SAC", {"ent_coef": 0.1, "target_entropy": -3}, ["target_entropy"]),
        ("SAC", {"target_entropy": -3, "activation": "SiLU"}, []),
        ("SAC", {"ent_coef": 0.1, "net_arch": []}, []),
        ("A2C", {"net_arch": [], "activation": "SiLU"}, ["activation"]),
        ("A2C", {"net_arch": {"pi": []}, "activation": "SiLU"}, []),
        ("A2C", {"n_steps": 1, "normalize_advantage": True}, ["normalize_advantage"]),
        ("TD3", {"target_policy_noise": 0, "target_noise_clip": 1}, ["target_noise_clip"]),
        ("TD3", {"target_policy_noise": 1, "target_noise_clip": 0}, ["target_policy_noise"]),
        ("PPO", {**ONE_UPDATE, "target_kl": 1, "clip_range": 0.1}, ["clip_range", "target_kl"]),
        ("PPO", {"n_epochs": 1, "target_kl": 1, "learning_rate": {"start": 1, "end": 0}}, []),
    ],
)
def test_model_settings(name, settings, unused, capsys):
    train(small(name, **settings), Counter, 1)
    assert named(capsys) == [f"model.{setting}" for setting in unused]


@pytest.mark.parametrize(
    ("env", "data", "unused"),
    [
        (Noise, {"normalize_obs": True, "normalize_images": True}, ["normalize_images"]),
        (IMAGES, {"normalize_obs": True, "normalize_images": True}, ["normalize_obs"]),
        (CATEGORIES, {"normalize_obs": True}, ["normalize_obs"]),
        (Counter, EVALUATION, list(EVALUATION)),
        (Counter, {**EVALUATION, "eval_episodes": 1}, ["eval_deterministic"]),
        (vector, {"vectorization": "async", "step_timeout": 5}, ["vectorization", "step_timeout"]),
        (SavingWalker, {"resume_env": "replay"}, ["resume_env"]),
        (Counter, {"resume_env": "replay"}, []),
    ],
)
def test_data_settings(env, data, unused, capsys):
    train(small("DDPG"), env, 1, data)
    assert named(capsys) == [f"data.{setting}" for setting in unused]


class Scheduled(PPO):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class OwnOptimizer(PPO):
    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return self.optimizer


@pytest.mark.parametrize(
    ("kind", "unused"), [(Scheduled, "StepLR"), (OwnOptimizer, "model.learning_rate")]
)
def test_a_schedule_that_nothing_follows(kind, unused, capsys):
    train(kind(learning_rate={"start": 1e-3, "end": 0}, **SMALL["PPO"]), Counter, 32)
    assert named(capsys) == [unused]


def test_other_ranks_say_nothing(capsys, monkeypatch):
    class SecondRank(Callback):
        def on_fit_start(self, *_):
            monkeypatch.setattr(Trainer, "is_global_zero", False)

    make = functools.partial(small, "SAC", ent_coef=0.1, target_entropy=-3)
    train(make(), Counter, 1)
    assert named(capsys)
    train(make(), Counter, 1, callbacks=[SecondRank()], enable_checkpointing=False)
    assert not named(capsys)
