"""Entries in each form that the RL Zoo uses become configs that train."""

import math
from pathlib import Path

import pytest
import stable_baselines3 as sb3

from lightning_rl import PPO, InputError, convert
from lightning_rl.config.config_file import read_config
from tests.runs import built, cli

ON_POLICY = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        terminal_on_life_loss: False
  frame_stack: 4
  policy: 'CnnPolicy'
  n_timesteps: !!float 1e7
Pendulum-v0: &shared
  policy: 'MlpPolicy'
  n_envs: 2
  n_timesteps: !!float 1.6e1
  n_steps: 8
  batch_size: 8
  learning_rate: lin_3e-4
  clip_range: 0.1
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 2
    - gymnasium.wrappers.time_limit.TimeLimit:
        max_episode_steps: 5
  policy_kwargs: "dict(log_std_init=-2,
                       ortho_init=False, use_expln=True,
                       activation_fn=nn.ReLU,
                       net_arch=dict(pi=[4], vf=[5])
                  )"
default:
  <<: *shared
  normalize: true
  env_wrapper: gymnasium.wrappers.FlattenObservation
  callback: [rl_zoo3.callbacks.ParallelTrainCallback]
"""


def converted(algorithm, text, env="Pendulum-v1"):
    Path("zoo.yml").write_text(f"{env}: {{n_timesteps: 1000, {text}}}")
    convert("zoo.yml", "out.yaml", model=algorithm)
    assert cli("fit", "--config=out.yaml", "--print_config") == 0
    return read_config(Path("out.yaml"))["model"]["init_args"]


def test_an_on_policy_entry_converts_and_trains(capsys):
    Path("ppo.yml").write_text(ON_POLICY)
    assert cli("convert", "ppo.yml", "--env", "Pendulum-v1", "--output", "out.yaml") == 0
    assert "policy_kwargs.use_expln: True has no equal" in capsys.readouterr().err
    assert "# policy_kwargs.use_expln" in Path("out.yaml").read_text()
    config = read_config(Path("out.yaml"))
    assert config["model"]["init_args"] == {
        "n_steps": 8,
        "batch_size": 8,
        "clip_range": 0.1,
        "log_std_init": pytest.approx(-2 - math.log(2)),  # its bounds are -2 and 2
        "weight_init": "pytorch",
        "activation": "ReLU",
        "net_arch": {"pi": [4], "vf": [5]},
        "learning_rate": {"kind": "linear", "start": 3e-4, "end": 0},
    }
    limit = {"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 5}}
    assert config["data"] == {
        "env": "Pendulum-v1",
        "num_envs": 2,
        "normalize_obs": True,
        "normalize_reward": False,
        "action_repeat": 2,
        "wrappers": [limit],
    }
    assert cli("fit", "--config", "out.yaml") == 0
    assert "Finished at step 16" in capsys.readouterr().err


def test_the_atari_and_default_entries_serve_other_environments(capsys):
    Path("ppo.yml").write_text(ON_POLICY)
    convert("ppo.yml", "out.yaml", env="PongNoFrameskip-v4")
    config = read_config(Path("out.yaml"))
    assert config["data"]["atari"] == {"terminal_on_life_loss": False}
    assert config["trainer"] == {"max_steps": 10_000_000}
    assert config["data"]["stack_padding"] == "zero"
    convert("ppo.yml", "out.yaml", env="ALE/Pong-v5")
    assert read_config(Path("out.yaml"))["data"]["atari"]["frame_skip"] == 4 * 4
    convert("ppo.yml", "out.yaml", env="Hopper-v5")
    data = read_config(Path("out.yaml"))["data"]
    assert data["normalize_reward"] and data["wrappers"] == [
        "gymnasium.wrappers.FlattenObservation"
    ]
    assert "callback: ['rl_zoo3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "text", "expected"),
    [
        ("TD3", "gamma: 0.9", {"net_arch": [400, 300], "learning_starts": 100}),
        ("TD3", "gamma: 0.9", {"action_noise": {"kind": "gaussian", "sigma": 0}}),
        ("TD3", "train_freq: [1, episode]", {"train_freq": 1, "gradient_steps": -1}),
        ("SAC", "train_freq: [8, step], n_steps: 3", {"train_freq": 8, "return_steps": 3}),
        (
            "DDPG",
            "noise_type: normal, noise_std: 0.2",
            {"action_noise": {"kind": "gaussian", "sigma": 0.2}},
        ),
        (
            "DDPG",  # x += 0.15 * 0.01 * -x + 0.5 * sqrt(0.01) * noise
            "noise_type: ornstein-uhlenbeck, noise_std: 0.5",
            {"action_noise": {"kind": "ou", "sigma": 0.05, "theta": 0.0015}},
        ),
        (
            "DQN",
            "exploration_fraction: 0.2, exploration_final_eps: 0.07",
            {"exploration": {"kind": "linear", "start": 1, "end": 0.07, "steps": 200}},
        ),
        ("SAC", "use_sde: true", {"sde_sample_freq": 1}),
        ("SAC", "use_sde: true, train_freq: 8, sde_sample_freq: 64", {"sde_sample_freq": -1}),
        ("SAC", "policy_kwargs: 'dict(optimizer_class=th.optim.AdamW)'", {"weight_decay": 0.01}),
        ("DQN", "policy: CnnPolicy", {"image_features": 512, "net_arch": []}),
        (
            "TQC",
            "replay_buffer_class: HerReplayBuffer, replay_buffer_kwargs: "
            "\"dict(goal_selection_strategy='episode', n_sampled_goal=3,)\"",
            {"hindsight": {"strategy": "episode", "goals": 3}},
        ),
        (
            "A2C",
            'policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))"',
            {"optimizer": {"class_path": "torch.optim.RMSprop", "init_args": {"eps": 1e-5}}},
        ),
    ],
)
def test_each_form_of_setting(algorithm, text, expected):
    found = converted(algorithm, text)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(("env", "given"), [("Humanoid-v5", -2), ("Pendulum-v1", 0)])
def test_the_first_noise_is_sb3s_in_the_environments_units(env, given):
    text = f"policy_kwargs: 'dict(log_std_init={given})'" if given else "gamma: 0.9"
    policy = built(PPO(**converted("PPO", text, env)), env).policy
    theirs = sb3.PPO("MlpPolicy", env, policy_kwargs={"log_std_init": given}, device="cpu")
    found = policy.actor.log_std.exp().detach().numpy() * policy.action_space.high
    assert found == pytest.approx(theirs.policy.log_std.exp().detach().numpy(), rel=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "text"),
    [
        ("PPO", "n_steps: 8, batch_size: 256"),
        ("PPO", "n_steps: 4, n_envs: 2"),
        ("RecurrentPPO", "n_steps: 8, batch_size: 256"),
    ],
)
def test_a_minibatch_beyond_the_rollout_is_the_whole_rollout(algorithm, text):
    assert converted(algorithm, f"n_epochs: 1, {text}")["batch_size"] == 8
    assert cli("fit", "--config=out.yaml", "--trainer.max_steps=8", "--data.eval_episodes=0") == 0


def test_gymnasiums_normalizing_wrappers_become_settings():
    wrappers = "[gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward]"
    converted("A2C", f"env_wrapper: {wrappers}")
    data = read_config(Path("out.yaml"))["data"]
    assert data == {"env": "Pendulum-v1", "normalize_obs": True, "normalize_reward": True}
    assert cli("fit", "--config=out.yaml", "--trainer.max_steps=5", "--data.eval_episodes=0") == 0


def test_code_that_an_entry_names_is_not_imported(capsys):
    Path("planted.py").write_text("open('made', 'w')")
    for entry in ("'planted.py:Env': {", "Pendulum-v1: {env_wrapper: 'planted.py:Wrap', "):
        Path("ppo.yml").write_text(entry + "n_timesteps: 9}")
        convert("ppo.yml", "out.yaml")
    assert not Path("made").exists()
    assert "log_std_init: SB3's meaning depends on the environment" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env_wrapper: [NormalizeReward, ClipReward]", "ClipReward follows NormalizeReward"),
        ("policy_kwargs: \"dict(net_arch=open('made', 'w'))\"", "is code, which is never run"),
        ("normalize: \"open('made', 'w').name\"", "is code, which is never run"),
        ("policy_kwargs: 'dict(net_arch=[1'", "cannot be read"),
        ("learning_rate: cos_1", "expected a number or lin_NUMBER"),
        ("noise_type: pink, noise_std: 1", "expected normal or ornstein"),
    ],
)
def test_text_is_never_run_and_a_faulty_entry_is_named(text, message):
    with pytest.raises(InputError, match=f"zoo.yml: Pendulum-v1: .*{message}"):
        converted("TD3", text)
    assert [path.name for path in Path().iterdir()] == ["zoo.yml"]
