"""What cannot fit in memory is refused by name, before that memory is touched."""

import functools
import re
import resource
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import DQN, EnvDataModule, InputError, machine
from lightning_rl.training.feasibility import check_feasible, open_data
from tests.runs import built, classic, small, train
from tests.toys import Noise

WIDE = functools.partial(Noise, spaces.Box(-1, 1, (10_000,)))
IMAGES = functools.partial(Noise, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2))


def have(monkeypatch, size):
    monkeypatch.setattr(machine, "available_memory", lambda: int(size))


def check(model, env, data=None, processes=1):
    built(model, env, data)
    module = EnvDataModule(env, eval_episodes=0, **(data or {}))
    check_feasible(model, open_data(model, module, 0), processes)


@pytest.mark.parametrize(
    ("setting", "name", "settings", "env", "data"),
    [
        ("model.n_steps", "PPO", {"n_steps": 2048}, WIDE, {"num_envs": 256}),
        ("model.n_steps", "PPO", {"n_steps": 1e10}, Noise, {}),
        ("model.n_steps", "PPO", {"n_steps": 1e300}, Noise, {}),
        ("model.n_steps", "A2C", {"n_steps": 1e8}, Noise, {}),
        ("model.n_steps", "A2C", {"n_steps": 2e5}, IMAGES, {}),
        ("model.n_steps", "PPO", {"n_steps": 5e4}, IMAGES, {"normalize_images": True}),
        ("model.n_steps", "RecurrentPPO", {"n_steps": 5e6, "lstm_hidden_size": 256}, Noise, {}),
        ("model.net_arch", "PPO", {"net_arch": [100_000, 100_000]}, Noise, {}),
        ("model.net_arch", "PPO", {"net_arch": [3000] * 100}, Noise, {}),
        ("model.net_arch", "SAC", {"net_arch": {"qf": [25_000, 25_000]}}, Noise, {}),
        ("model.net_arch", "DQN", {"net_arch": [1e6]}, IMAGES, {}),
        ("model.batch_size", "SAC", {"batch_size": 1e10}, Noise, {}),
        ("model.batch_size", "SAC", {"batch_size": 1e10, "return_steps": 5}, Noise, {}),
        ("model.batch_size", "PPO", {"batch_size": 1e10}, Noise, {}),
        ("model.batch_size", "PPO", {"batch_size": 1e5, "n_steps": 1e5}, IMAGES, {}),
        ("model.return_steps", "SAC", {"return_steps": 1e10}, Noise, {}),
        ("model.train_freq", "TD3", {"train_freq": 1e10}, Noise, {}),
        ("model.buffer_size", "TD3", {"buffer_size": 1e10}, Noise, {}),
        ("model.memory", "RecurrentPPO", {"lstm_hidden_size": 1e5}, Noise, {}),
        ("model.memory", "RecurrentPPO", {"n_lstm_layers": 1e10}, Noise, {}),
        ("model.convolutions", "DQN", {"convolutions": [[1e5, 8, 4], [1e5, 4, 2]]}, IMAGES, {}),
        ("model.convolutions", "PPO", {"convolutions": [[8, 3, 1, 1e5]]}, IMAGES, {}),
        ("data.num_envs", "PPO", {}, Noise, {"num_envs": 1e10}),
        ("data.num_envs", "PPO", {}, "Hopper-v5", {"num_envs": 1e5}),
        ("data.num_envs", "PPO", {}, "ALE/Pong-v5", {"num_envs": 1e6, "atari": {"native": True}}),
        ("data.frame_stack", "SAC", {}, Noise, {"frame_stack": 1e10}),
        ("data.pixels.size", "SAC", {}, "Pendulum-v1", {"pixels": {"size": 1e6}}),
        ("data.atari.screen_size", "DQN", {}, "ALE/Pong-v5", {"atari": {"screen_size": 1e6}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_fit_is_refused_by_name(
    setting, name, settings, env, data, monkeypatch, tmp_path
):
    have(monkeypatch, 16e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(InputError, match=f"^{re.escape(setting)}: "):
        train(small(name, **settings), env, 10, data)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "setting"),
    [("SAC", "buffer_size"), ("DQN", "buffer_size"), ("TD3", "batch_size"), ("A2C", "n_steps")],
)
def test_the_refusal_gives_the_largest_value_that_fits(name, setting, monkeypatch):
    have(monkeypatch, 1e6)
    with pytest.raises(InputError, match=f"largest {setting} that fits is") as refusal:
        train(small(name, **{setting: 10**6}), classic(name), 10)
    largest = int(str(refusal.value).split()[-1].rstrip("."))
    train(small(name, **{setting: largest}), classic(name), 22)
    with pytest.raises(InputError):
        train(small(name, **{setting: largest + 1}), classic(name), 10)


def test_a_million_atari_steps_fit_in_7_45_gigabytes_but_not_twice(monkeypatch):
    have(monkeypatch, 7.45e9)
    check(DQN(), "ALE/Pong-v5")
    with pytest.raises(InputError, match=r"model\.buffer_size: .* each of 2 processes"):
        check(DQN(), "ALE/Pong-v5", processes=2)


def test_a_gpu_gives_room_for_the_update_and_none_for_the_replay(monkeypatch):
    have(monkeypatch, 1e9)
    gpu = SimpleNamespace(total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    check(small("SAC", batch_size=1e8), Noise)
    with pytest.raises(InputError, match=r"model\.buffer_size"):
        check(small("SAC", buffer_size=1e8), Noise)


@pytest.mark.parametrize("name", ["SAC", "DQN", "PPO", "RecurrentPPO"])
def test_networks_are_refused_only_where_weights_gradients_and_moments_do_not_fit(
    name, monkeypatch
):
    make = functools.partial(small, name, net_arch=[200, 100])
    env = functools.partial(Noise, IMAGES.args[0], IMAGES.args[1] if name == "DQN" else None)
    trained = sum(p.nbytes for p in built(make(), env).parameters() if p.requires_grad)
    have(monkeypatch, 4.1 * trained)
    built(make(), env)
    have(monkeypatch, 3.9 * trained)
    with pytest.raises(InputError, match=r"model\.(convolutions|net_arch)"):
        built(make(), env)
