"""Models that the real Stable-Baselines3 has trained act, score and go on learning here."""

import functools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import lightning_rl
from lightning_rl import EnvDataModule, InputError, Trainer, convert, export, load_policy
from lightning_rl.conversion import weights
from lightning_rl.runs.checkpoint import SECTION, read_checkpoint
from tests.goal_toys import Bits
from tests.runs import cli, small, train
from tests.toys import Noise

VECTOR = spaces.Box(-3, 5, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
DICT = spaces.Dict(eye=IMAGE, joint=VECTOR, mode=spaces.Discrete(3))
BOX = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))
POLICIES = {"vector": (VECTOR, "MlpPolicy"), "image": (IMAGE, "CnnPolicy")}
POLICIES["dict"] = (DICT, "MultiInputPolicy")
NAMES = ("A2C", "PPO", "DDPG", "TD3", "SAC", "DQN")


@pytest.fixture(autouse=True)
def _own_logs(monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", "sb3")


def trained(name, env, policy="MlpPolicy", **settings):
    own = {"buffer_size": 99, "learning_starts": 12, "batch_size": 4}
    own = {"A2C": {}, "PPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 1}}.get(name, own)
    model = getattr(sb3, name)(policy, env, seed=0, device="cpu", **own | settings).learn(16)
    model.save("model.zip")
    return model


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
    convert("model.zip", "model.ckpt", env=env, trust_checkpoint=True)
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
    ("name", "actions", "settings"),
    [
        ("PPO", spaces.MultiDiscrete([2, 3]), {}),
        ("A2C", spaces.MultiBinary(3), {"use_rms_prop": False}),
        ("PPO", BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("A2C", BOX, {"use_sde": True, "policy_kwargs": {"activation_fn": torch.nn.ELU}}),
        ("SAC", BOX, {"use_sde": True, "ent_coef": 0.1, "policy_kwargs": {"n_critics": 3}}),
        ("TD3", BOX, {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2)), "n_steps": 2}),
    ],
)
def test_other_actions_and_options_convert_without_an_environment(name, actions, settings):
    theirs = trained(name, Noise(VECTOR, actions), **settings)
    convert("model", "model.ckpt", trust_checkpoint=True)
    assert_acts_alike(theirs, VECTOR)


def test_settings_carry_over():
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_starts": 99, "gamma": 0.9}
    options |= {"replay_buffer_kwargs": {"n_sampled_goal": 2}, "learning_rate": lambda x: x / 8}
    trained("DQN", Bits(), "MultiInputPolicy", exploration_fraction=0.5, **options)
    convert("model.zip", "model.ckpt", env=Bits, trust_checkpoint=True)
    found = read_checkpoint(Path("model.ckpt"))[SECTION]["settings"]["model"]["init_args"]
    assert (found["gamma"], found["buffer_size"], found["exploration"]["steps"]) == (0.9, 99, 8)
    assert found["learning_rate"] == {"kind": "linear", "start": 0.125, "end": 0}
    assert found["hindsight"] == {"strategy": "future", "goals": 2}


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_the_commands_convert_validate_export_and_fine_tune_under_vecnormalize(name, capsys):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2), epsilon=1e-3)
    theirs = trained(name, env, policy_kwargs={"net_arch": [8]})
    env.save("stats.pkl")
    words = ("convert", "model.zip", "--env", "Pendulum-v1", "--output", "model.ckpt")
    assert cli(*words, "--vecnormalize", "stats.pkl") == 2
    assert "can run any code" in capsys.readouterr().err
    assert cli(*words, "--trust_checkpoint") == (
        2 if name == "PPO" else 0
    )  # SAC's file cannot tell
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


def test_statistics_of_some_keys_and_of_single_frames_in_a_stack():
    env = functools.partial(Noise, DICT, BOX)
    normalized = VecNormalize(make_vec_env(env), norm_obs_keys=["joint"])
    theirs = trained("PPO", normalized, "MultiInputPolicy")
    normalized.save("stats.pkl")
    convert("model.zip", "model.ckpt", env=env, vecnormalize="stats.pkl", trust_checkpoint=True)
    assert_acts_alike(theirs, DICT, normalized.normalize_obs)

    normalized = VecNormalize(make_vec_env("Pendulum-v1"))
    theirs = trained("PPO", VecFrameStack(normalized, 3))
    normalized.save("stats.pkl")
    options = {"env": "Pendulum-v1", "vecnormalize": "stats.pkl", "trust_checkpoint": True}
    convert("model.zip", "model.ckpt", **options)
    stacks = gym.vector.utils.batch_space(normalized.observation_space, 3)
    assert_acts_alike(theirs, stacks, lambda obs: normalized.normalize_obs(obs).ravel())


def test_an_atari_model_converts_and_plays():
    lightning_rl.envs.atari.register_games()
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)
    theirs = trained("A2C", env, "CnnPolicy")
    words = ("--env=PongNoFrameskip-v4", "--trust_checkpoint", "--output=model.ckpt")
    assert cli("convert", "model.zip", *words) == 0
    assert_acts_alike(theirs, theirs.observation_space)
    brief = ("--data.eval_episodes=1", "--data.eval_max_steps=3", "--output=s.json")
    assert cli("validate", "--ckpt_path=model.ckpt", *brief) == 0
    assert json.loads(Path("s.json").read_text())["lengths"] == [3]


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_conversion_whose_actions_differ_writes_nothing(env, monkeypatch):
    trained("PPO", env)
    monkeypatch.setattr(weights, "copy_weights", lambda *_: None)
    with pytest.raises(InputError, match="converted actions differ"):
        convert("model.zip", "model.ckpt", trust_checkpoint=True)
    assert not Path("model.ckpt").exists()


def test_what_cannot_convert_is_named():
    trained("PPO", "Pendulum-v1")
    with pytest.raises(InputError, match="--env: the model observes"):
        convert("model.zip", "model.ckpt", env="CartPole-v1", trust_checkpoint=True)
    TQC("MlpPolicy", "Pendulum-v1", buffer_size=9).save("model.zip")
    with pytest.raises(InputError, match=r"a policy from sb3_contrib\.tqc"):
        convert("model.zip", "model.ckpt", trust_checkpoint=True)


def test_other_commands_point_to_convert(capsys):
    theirs = trained("PPO", env := VecNormalize(make_vec_env("Pendulum-v1")))
    env.save("stats.pkl")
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
