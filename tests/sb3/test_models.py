"""Models that the real Stable-Baselines3 has trained act, score and go on learning here."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

import lightning_rl
from lightning_rl import EnvDataModule, InputError, Trainer, convert, export, load_policy
from lightning_rl.sb3 import checkpoint
from tests.goal_toys import Bits
from tests.runs import cli, small, train
from tests.sb3.originals import BOX, IMAGE, VECTOR, converted, settings, trained
from tests.toys import Noise

DICT = spaces.Dict(eye=IMAGE, joint=VECTOR, mode=spaces.Discrete(3))
POLICIES = {"vector": (VECTOR, "MlpPolicy"), "image": (IMAGE, "CnnPolicy")}
POLICIES["dict"] = (DICT, "MultiInputPolicy")
NAMES = ("A2C", "PPO", "DDPG", "TD3", "SAC", "DQN")


@pytest.fixture(autouse=True)
def _own_logs(monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", "sb3")


def assert_acts_alike(theirs, space, normalize=lambda obs: obs):
    policy = load_policy("model.ckpt")
    space.seed(1)
    for obs in (space.sample() for _ in range(10)):
        expected = theirs.predict(normalize(obs), deterministic=True)[0]
        np.testing.assert_allclose(policy.predict(obs)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("name", NAMES)
def test_each_algorithm_and_observation_converts_with_its_critic_and_fine_tunes(name, kind):
    space, policy = POLICIES[kind]
    env = functools.partial(Noise, space, spaces.Discrete(3) if name == "DQN" else BOX)
    widths = {"net_arch": [7, 6]} if kind == "vector" or name in ("DDPG", "TD3", "SAC") else {}
    theirs = trained(name, make_vec_env(env), policy, policy_kwargs=widths)
    converted(theirs, env)
    assert_acts_alike(theirs, space)
    model, obs = getattr(lightning_rl, name).load_from_checkpoint("model.ckpt"), space.sample()
    tensor = theirs.policy.obs_to_tensor(obs)[0]
    with torch.no_grad():
        if name in ("A2C", "PPO"):
            found, expected = model.value(obs), theirs.policy.predict_values(tensor)
            deviation = model.policy.actor.log_std.exp() * torch.tensor([2, 0.25])
            torch.testing.assert_close(deviation, theirs.policy.log_std.exp())
        elif name == "DQN":
            found, expected = model.q_values(obs), theirs.q_net(tensor)
        else:
            found = model.q_values(obs, [2, 0.5])
            expected = torch.cat(theirs.critic(tensor, torch.ones(1, 2)))
    np.testing.assert_allclose(np.ravel(found), expected.ravel(), atol=1e-5)
    again = type(model)(**model.arguments())
    train(again, env, 16, init_from="model.ckpt")


@pytest.mark.parametrize(
    ("name", "actions", "options"),
    [
        ("PPO", spaces.MultiDiscrete([2, 3]), {}),
        ("A2C", spaces.MultiBinary(3), {"use_rms_prop": False}),
        ("PPO", BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("A2C", BOX, {"use_sde": True, "policy_kwargs": {"activation_fn": torch.nn.ELU}}),
        ("SAC", BOX, {"use_sde": True, "ent_coef": 0.1, "policy_kwargs": {"n_critics": 3}}),
        ("TD3", BOX, {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2)), "n_steps": 2}),
    ],
)
def test_other_actions_and_options_convert_without_an_environment(name, actions, options):
    theirs = trained(name, Noise(VECTOR, actions), **options)
    convert("model", "model.ckpt", vecnormalize="none", trust_checkpoint=True)
    assert_acts_alike(theirs, VECTOR)


def test_settings_carry_over():
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_starts": 99, "gamma": 0.9}
    options |= {"replay_buffer_kwargs": {"n_sampled_goal": 2}, "learning_rate": lambda x: x / 8}
    trained("DQN", Bits(), "MultiInputPolicy", exploration_fraction=0.5, **options)
    convert("model.zip", "model.ckpt", env=Bits, trust_checkpoint=True)
    found = settings()["model"]["init_args"]
    assert (found["gamma"], found["buffer_size"], found["exploration"]["steps"]) == (0.9, 99, 8)
    assert found["learning_rate"] == {"kind": "linear", "start": 0.125, "end": 0}
    assert found["hindsight"] == {"strategy": "future", "goals": 2}


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_the_commands_convert_validate_export_and_fine_tune_under_vecnormalize(name, capsys):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2), epsilon=1e-3)
    theirs = trained(name, env, policy_kwargs={"net_arch": [8]})
    words = ("convert", "model.zip", "--env", "Pendulum-v1", "--output", "model.ckpt")
    assert cli(*words, "--vecnormalize", "stats.pkl") == 2
    assert "can run any code" in capsys.readouterr().err
    assert cli(*words, "--trust_checkpoint") == 2
    assert "trained under VecNormalize" in capsys.readouterr().err
    assert cli(*words, "--trust_checkpoint", "--vecnormalize", "stats.pkl") == 0
    assert_acts_alike(theirs, env.observation_space, env.normalize_obs)
    model = getattr(lightning_rl, name).load_from_checkpoint("model.ckpt")
    assert model.scale_rewards(torch.tensor(-1.0)) == pytest.approx(env.normalize_reward(-1.0))
    assert cli("validate", "--ckpt_path=model.ckpt", "--data.eval_episodes=1") == 0
    assert export(load_policy("model.ckpt"), "policy.pt2") < 1e-4
    capsys.readouterr()
    assert cli("fit", "--init_from=model.ckpt", "--data.eval_episodes=0", "--run_dir=run") == 0
    printed = capsys.readouterr().err
    assert "start anew" not in printed and "Warning:" not in printed


def _cosine(remaining):
    return 1e-4 + 9e-4 * (1 - math.cos(math.pi * remaining)) / 2


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("PPO", {"learning_rate": _cosine}, {"kind": "cosine", "start": 1e-3, "end": 1e-4}),
        (
            "PPO",
            {"learning_rate": LinearSchedule(1e-3, 1e-4, 0.5)},
            {"kind": "linear", "start": 1e-3, "end": 1e-4, "steps": 8},
        ),
        (
            "A2C",
            {"learning_rate": lambda left: 1e-4 * 10**left},
            {"kind": "exponential", "start": 1e-3, "end": 1e-4},
        ),
    ],
)
def test_a_schedule_keeps_its_shape(name, options, expected, capsys):
    converted(trained(name, Noise(VECTOR), **options))
    assert settings()["model"]["init_args"]["learning_rate"] == pytest.approx(expected)
    assert "Warning" not in capsys.readouterr().err


def test_adamw_keeps_its_default_decay_and_gsde_its_period():
    network = {"optimizer_class": torch.optim.AdamW, "net_arch": [8]}
    converted(theirs := trained("SAC", Noise(VECTOR), use_sde=True, policy_kwargs=network))
    found = settings()["model"]["init_args"]
    assert found["weight_decay"] == theirs.actor.optimizer.defaults["weight_decay"] > 0
    assert found["sde_sample_freq"] == theirs.train_freq.frequency == 1


def test_training_settings_without_an_equal_are_named(capsys):
    options = {
        "learning_rate": lambda left: 1e-3 * (1.5 + math.cos(math.pi * left) ** 3),
        "replay_buffer_kwargs": {"handle_timeout_termination": False},
        "action_noise": NormalActionNoise(np.zeros(2), np.array([0.1, 0.3])),
        "policy_kwargs": {"net_arch": [8]},
    }
    env = VecNormalize(make_vec_env(lambda: Noise(VECTOR, BOX)), gamma=0.9, clip_reward=3)
    converted(trained("TD3", env, **options))
    printed = capsys.readouterr().err
    for name in ("learning_rate", "timeout_termination", "action_noise", "gamma", "clip_reward"):
        assert f"{name}: " in printed


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_conversion_whose_actions_differ_writes_nothing(env, monkeypatch):
    trained("PPO", env)
    monkeypatch.setattr(checkpoint, "copy_weights", lambda *_: None)
    with pytest.raises(InputError, match="converted actions differ"):
        convert("model.zip", "model.ckpt", trust_checkpoint=True)
    assert not Path("model.ckpt").exists()


def test_what_cannot_convert_is_named():
    trained("PPO", "Pendulum-v1")
    with pytest.raises(InputError, match="--env: the model observes"):
        convert("model.zip", "model.ckpt", env="CartPole-v1", trust_checkpoint=True)
    options = {"use_sde": True, "policy_kwargs": {"clip_mean": 3, "net_arch": [8]}}
    with pytest.raises(InputError, match="clip_mean=3"):
        converted(trained("SAC", "Pendulum-v1", **options))
    with pytest.raises(InputError, match="flattens the image"):
        converted(trained("A2C", Noise(IMAGE)))
    TQC("MlpPolicy", "Pendulum-v1", buffer_size=9).save("model.zip")
    with pytest.raises(InputError, match=r"a policy from sb3_contrib\.tqc"):
        convert("model.zip", "model.ckpt", trust_checkpoint=True)


def test_other_commands_point_to_convert(capsys):
    theirs = trained("PPO", VecNormalize(make_vec_env("Pendulum-v1")))
    Path("ppo.yml").write_text("Pendulum-v1:\n  n_timesteps: 10\n  policy: MlpPolicy\n")
    fit = ("fit", "--config=ppo_pendulum.yaml")
    for words in (
        ("validate", "--ckpt_path=model.zip"),
        ("validate", "--ckpt_path=stats.pkl"),
        ("validate", "--policy=model.zip", "--data.env=Pendulum-v1"),
        ("play", "--ckpt_path=model", "--output=a.gif"),
        ("export", "--ckpt_path=model.zip", "--output=p.onnx"),
        (*fit, "--init_from=model.zip"),
        (*fit, "--ckpt_path=model.zip"),
        ("fit", "--config=model.zip"),
        ("fit", "--config=ppo.yml"),
        ("fit", "--model=stable_baselines3.PPO", "--data.env=Pendulum-v1"),
    ):
        assert cli(*words) == 2
        assert "lightning-rl convert" in capsys.readouterr().err, words
    data = EnvDataModule("Pendulum-v1")
    for call in (
        lambda: Trainer().fit(theirs, data),
        lambda: Trainer().fit(small("PPO"), data, init_from=theirs),
        lambda: Trainer().validate(theirs, data),
        lambda: export(theirs.policy, "p.onnx"),
        lambda: lightning_rl.play(theirs),
        lambda: load_policy("model.zip"),
    ):
        with pytest.raises(InputError, match="lightning-rl convert"):
            call()
