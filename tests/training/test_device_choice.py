"""What `accelerator: auto` takes beside a GPU. The GPU here is only declared, and never used."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.accelerators import CUDAAccelerator

from lightning_rl import A2C, DQN, PPO, SAC, EnvDataModule, RecurrentPPO, Trainer
from lightning_rl.training.hardware import choose_device
from tests.runs import built, small, train
from tests.toys import Masked

CAMERA = functools.partial(Masked, observation_space=spaces.Box(0, 255, (8, 8, 3), np.uint8))


@pytest.fixture
def beside_a_gpu(monkeypatch):
    def make(**options):
        with monkeypatch.context() as declared:
            declared.setattr(torch.cuda, "is_available", lambda: True)
            for name, answer in (("is_available", True), ("parse_devices", [0])):
                declared.setattr(CUDAAccelerator, name, staticmethod(lambda *_, a=answer: a))
            return Trainer(**options)

    monkeypatch.setattr(CUDAAccelerator, "setup_device", lambda *_: None)
    return make


def test_the_size_of_the_update_decides_for_each_model_anew(beside_a_gpu):
    trainer = beside_a_gpu()
    for model, env, expected in (
        (PPO(), "Hopper-v5", "cpu"),
        (SAC(), "Hopper-v5", "cuda"),
        (A2C(), "CartPole-v1", "cpu"),
        (DQN(), CAMERA, "cuda"),
        (RecurrentPPO(lstm_hidden_size=64, batch_size=256, net_arch=[64]), "Pendulum-v1", "cpu"),
        (PPO(n_steps=4096, batch_size=4096, net_arch=[512, 256]), "Hopper-v5", "cuda"),
    ):
        choose_device(trainer, built(model, env), 8, None)
        assert trainer.strategy.root_device.type == trainer.accelerator.name() == expected


@pytest.mark.parametrize(
    "options", [{"accelerator": "cuda"}, {"devices": 1}, {"precision": "bf16-mixed"}]
)
def test_a_gpu_that_was_asked_for_is_kept(options, beside_a_gpu):
    trainer = beside_a_gpu(**options)
    assert choose_device(trainer, built(A2C(), "CartPole-v1"), 8, None) == ""
    assert trainer.strategy.root_device.type == "cuda"


def test_the_first_line_gives_the_reason_and_a_resume_stays_where_it_was(beside_a_gpu, capsys):
    beside_a_gpu(max_steps=10).fit(small("A2C"), EnvDataModule("CartPole-v1", eval_episodes=1))
    assert "cpu (faster than a GPU for an update this small)" in capsys.readouterr().err
    train(small("DQN"), CAMERA, 8, run_dir="run")
    beside_a_gpu(max_steps=16, run_dir="run").fit(small("DQN"), EnvDataModule(CAMERA))
    assert "cpu (as earlier in this run)" in capsys.readouterr().err
