"""These need a CUDA device, and are skipped without one."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch import Callback

from lightning_rl import EnvDataModule, Quadrotor, Trainer
from tests.parts import SignalAt
from tests.runs import ALL, assert_same_run, classic, finish, small, spawn
from tests.toys import Masked

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def run(name, **options):
    model = small(name)
    data = EnvDataModule(classic(name), normalize_obs=True, eval_episodes=1, max_episode_steps=9)
    Trainer(max_steps=80, accelerator="cuda", deterministic=True, **options).fit(model, data)
    return model


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (calls.append(g), replay(g))[1])
    return calls


@pytest.mark.parametrize("name", ALL)
def test_a_captured_graph_equals_the_eager_update(name, replays):
    graphed, eager = run(name, compile=True), run(name, compile=False)
    assert graphed.updater.fast_path.compiled and replays
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


def test_images_masks_and_priorities_are_captured_too(replays):
    env = functools.partial(Masked, observation_space=spaces.Box(0, 255, (36, 36, 3), np.uint8))
    weights = []
    for compiled in (True, False):
        model = small("DQN", prioritized=True, double=True, random_shift=2)
        trainer = Trainer(max_steps=60, accelerator="cuda", deterministic=True, compile=compiled)
        trainer.fit(model, EnvDataModule(env, eval_episodes=1))
        weights.append(model.state_dict())
    assert len(replays) >= model.feed.updates  # acting is captured too
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["SAC", "TD3", "FlashSAC", "DQN", "A2C", "PPO"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_stays_near_float32(name, precision):
    mixed, full = run(name, precision=precision, compile=True), run(name, compile=False)
    assert mixed.updater.fast_path.compiled
    torch.testing.assert_close(list(mixed.parameters()), list(full.parameters()), rtol=0, atol=0.1)


@pytest.mark.parametrize("name", ["SAC", "FlashSAC", "DQN", "PPO", "RecurrentPPO"])
def test_resumed_equals_unbroken(name):
    run(name, compile=True, run_dir="whole")
    with pytest.raises(SystemExit):
        run(name, compile=True, run_dir="parts", callbacks=[SignalAt(45)])
    run(name, compile=True, run_dir="parts")
    assert_same_run("whole", "parts")


def test_a_gpu_checkpoint_validates_and_resumes_on_a_cpu():
    run("SAC", compile=True, run_dir="run")
    hidden = {"env": {"CUDA_VISIBLE_DEVICES": ""}}
    assert "eval/mean_reward" in finish(spawn("validate", "--ckpt_path", "run", **hidden))
    longer = ("--trainer.max_steps", 100, "--trainer.accelerator", "cpu")
    assert "Finished at step 100" in finish(spawn("fit", "--ckpt_path", "run", *longer, **hidden))


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_a_tensor_environment_on_the_gpu_never_makes_the_host_wait(name):
    class Strict(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            devices.add(model.device.type)  # Lightning moves it to the CPU when the run ends
            torch.cuda.set_sync_debug_mode("error" if 256 <= trainer.global_step < 512 else 0)

    data = EnvDataModule(Quadrotor, env_kwargs={"device": "cuda"}, num_envs=4, normalize_obs=True)
    model, devices = small(name), set()
    try:
        Trainer(max_steps=640, compile=True, callbacks=[Strict()]).fit(model, data)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert devices == {"cuda"} and model.updater.fast_path.compiled
