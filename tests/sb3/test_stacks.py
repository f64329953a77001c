"""Under any of Stable-Baselines3's wrappers, a model plays the same episodes or is refused."""

import functools
import os
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import lightning_rl
from lightning_rl import EnvDataModule, InputError, convert, load_policy
from tests.runs import cli
from tests.sb3.originals import (
    BOX,
    IMAGE,
    VECTOR,
    assert_same_episodes,
    converted,
    settings,
    trained,
)
from tests.toys import Noise

GRID = spaces.Box(-2, 9, (3, 4))
LEVEL = spaces.Box(0, 100, (1,))
SMALL = {"policy_kwargs": {"net_arch": [8]}}


def noise(observations, actions=BOX):
    return functools.partial(Noise, observations, actions)


def test_a_key_that_vecnormalize_left_out_is_neither_scaled_nor_clipped():
    env = noise(spaces.Dict(joint=VECTOR, level=LEVEL, eye=IMAGE, mode=spaces.Discrete(3)))
    vector = VecNormalize(make_vec_env(env), norm_obs_keys=["joint"])
    converted(theirs := trained("PPO", vector, "MultiInputPolicy"), env)
    assert_same_episodes(theirs, env)


@pytest.mark.parametrize("clip", [5, 50, np.inf])
def test_observations_far_from_the_statistics_are_clipped_as_in_sb3(clip, capsys):
    vector = VecNormalize(make_vec_env(noise(VECTOR)), clip_obs=clip)
    converted(theirs := trained("PPO", vector))
    far = np.float32([[20, 1, 1], [0, -300, 2], [-18, 16, 1]])
    expected = theirs.predict(vector.normalize_obs(far), deterministic=True)[0]
    np.testing.assert_allclose(load_policy("model.ckpt").predict(far)[0], expected, atol=1e-5)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("frame", "wrap"),
    [
        (VECTOR, lambda env: VecFrameStack(env, 3)),
        (GRID, lambda env: VecFrameStack(env, 2)),
        (GRID, lambda env: VecNormalize(VecFrameStack(env, 3, "first"))),
        (GRID, lambda env: VecFrameStack(VecNormalize(env), 4)),
    ],
)
def test_stacks_start_as_in_sb3_and_keep_its_layout(frame, wrap):
    converted(theirs := trained("PPO", wrap(make_vec_env(noise(frame)))), noise(frame))
    assert_same_episodes(theirs, noise(frame))


def test_a_stack_of_gymnasiums_still_starts_with_its_first_frame():
    stacked = gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 3)
    converted(theirs := trained("PPO", stacked), "Pendulum-v1")
    assert_same_episodes(theirs, "Pendulum-v1")


@pytest.mark.parametrize(
    ("name", "frame"), [("PPO", IMAGE), ("SAC", IMAGE), ("PPO", spaces.Box(-1, 1, (2, 36, 36)))]
)
def test_images_that_sb3_does_not_divide_by_255(name, frame):
    options = {"policy_kwargs": {"normalize_images": False, "net_arch": [8]}}
    converted(theirs := trained(name, noise(frame)(), "CnnPolicy", **options), noise(frame))
    assert_same_episodes(theirs, noise(frame), episodes=1)


def test_masks_that_sb3_ignored_change_no_action():
    theirs = trained("DQN", "Taxi-v4", **SMALL)
    converted(theirs, "Taxi-v4", max_episode_steps=5)
    taken = []

    class Watched(gym.Wrapper):
        def step(self, action):
            state = self.unwrapped.s
            taken.append((state, action, self.unwrapped.action_mask(state)[action]))
            return super().step(action)

    wrappers = [Watched, *settings()["data"]["wrappers"]]
    lightning_rl.evaluate(load_policy("model.ckpt"), "Taxi-v4", wrappers=wrappers, max_steps=2)
    states, actions, legal = np.array(taken).T
    assert not legal.all()
    assert actions.tolist() == theirs.predict(states, deterministic=True)[0].tolist()


def test_actions_that_do_not_start_at_0_are_refused_with_a_remedy():
    class Shifted(Noise):
        def step(self, action):
            return super().step(min(action, 1))

    env = functools.partial(Shifted, VECTOR, spaces.Discrete(3, start=-1))
    theirs = trained("PPO", env())
    for given in (None, env):
        with pytest.raises(InputError, match=r"ignores the start.*acts in Discrete\(3\)"):
            converted(theirs, given)
    converted(theirs, from_zero := functools.partial(Shifted, VECTOR, spaces.Discrete(3)))
    assert_same_episodes(theirs, from_zero)


@pytest.mark.parametrize(
    ("game", "frames", "sticky"), [("PongNoFrameskip-v4", 4, 0), ("ALE/Pong-v5", 16, 0.25)]
)
def test_a_game_skips_frames_and_repeats_actions_as_in_sb3(game, frames, sticky):
    lightning_rl.envs.atari.register_games()
    vector = VecFrameStack(make_atari_env(game), 4)
    narrow = {"features_extractor_kwargs": {"features_dim": 8}}
    theirs = trained("A2C", vector, "CnnPolicy", policy_kwargs=narrow, seed=None)
    converted(theirs, game)
    own = EnvDataModule(**settings()["data"]).make_env()
    assert not own.reset(seed=0)[0][:3].any()
    for env in (vector.unwrapped.envs[0], own):
        ale = env.unwrapped.ale
        before = ale.getEpisodeFrameNumber()
        obs = env.step(0)[0]
        assert ale.getEpisodeFrameNumber() - before == frames
        assert ale.getFloat("repeat_action_probability") == sticky
    model = lightning_rl.A2C.load_from_checkpoint("model.ckpt")
    expected = theirs.policy.predict_values(torch.as_tensor(obs)[None]).item()
    assert model.value(obs) == pytest.approx(expected, abs=1e-5)
    assert lightning_rl.evaluate(model.policy, game, 1, max_steps=3).lengths == [3]


def test_an_off_policy_model_is_refused_until_its_vecnormalize_is_settled(capsys):
    words = ("convert", "model.zip", "--env=Pendulum-v1", "--trust_checkpoint")
    words = (*words, "--output=model.ckpt")
    for env, answer in (
        (VecNormalize(make_vec_env("Pendulum-v1")), "stats.pkl"),
        (VecNormalize(make_vec_env("Pendulum-v1"), norm_obs=False), "stats.pkl"),
        ("Pendulum-v1", "none"),
    ):
        theirs = trained("SAC", env, **SMALL)
        assert cli(*words) == 2
        assert "--vecnormalize none" in capsys.readouterr().err
        assert cli(*words, "--vecnormalize", answer) == 0
        assert_same_episodes(theirs, "Pendulum-v1")


@pytest.mark.parametrize(
    ("frame", "depth"), [(spaces.Box(-1, 1, (3,), np.float64), 1), (VECTOR, 2)]
)
def test_a_file_that_shows_whether_it_had_vecnormalize_needs_no_word_and_takes_no_other(
    frame, depth
):
    options = {"env": noise(frame), "trust_checkpoint": True}
    trained("PPO", VecNormalize(VecFrameStack(make_vec_env(noise(frame)), depth)))
    with pytest.raises(InputError, match="was trained under VecNormalize"):
        convert("model.zip", "model.ckpt", vecnormalize="none", **options)
    theirs = trained("TD3", VecFrameStack(make_vec_env(noise(frame)), depth), **SMALL)
    with pytest.raises(InputError, match="was trained without VecNormalize"):
        convert("model.zip", "model.ckpt", vecnormalize="stats.pkl", **options)
    convert("model.zip", "model.ckpt", **options)
    assert_same_episodes(theirs, noise(frame))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"clip_obs": 100}, "actions differ .* times the observations' spread"),
        ({"stack_padding": "reset"}, "actions differ .* in the environment"),
        ({"normalize_reward": False}, "values differ"),
    ],
)
def test_a_setting_that_would_change_an_action_or_a_value_writes_nothing(data, message):
    theirs = trained("PPO", VecNormalize(VecFrameStack(make_vec_env(noise(VECTOR)), 2)))
    with pytest.raises(InputError, match=message):
        converted(theirs, noise(VECTOR), **data)
    assert not Path("model.ckpt").exists()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_forgotten_wrapper_is_noticed_by_its_bounds():
    arguments = {"min_obs": 0.0, "max_obs": 1.0}
    theirs = trained("PPO", gym.wrappers.RescaleObservation(gym.make("Pendulum-v1"), **arguments))
    with pytest.raises(InputError, match=r"the model observes .*wrappers"):
        converted(theirs, "Pendulum-v1")
    wrapper = {"class_path": "RescaleObservation", "init_args": arguments}
    converted(theirs, "Pendulum-v1", wrappers=[wrapper])
    assert_same_episodes(theirs, "Pendulum-v1")


def test_the_callers_generators_and_variables_are_left_as_found():
    theirs = trained("PPO", "Pendulum-v1")

    def state():
        numpy = np.random.get_state()
        found = random.getstate(), numpy[1].tolist(), numpy[2], torch.get_rng_state().tolist()
        return *found, dict(os.environ)

    before = state()
    converted(theirs, "Pendulum-v1")
    assert state() == before


def _random_case(rng):
    """An environment, a trained model, and the cause for which it must be refused, if any."""
    name = rng.choice(["A2C", "PPO", "PPO", "DDPG", "TD3", "SAC", "DQN"])
    is_on_policy = name in ("A2C", "PPO")
    counts, far = spaces.Box(0, 50, (2,), np.int64), spaces.Box(19, 21, (2,), np.float64)
    boxes = [VECTOR, GRID, LEVEL, far, counts, spaces.Box(-np.inf, np.inf, (2, 1, 3))]
    others = [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
    pool = [*boxes, *boxes, *others, IMAGE]
    parts = dict(zip("zam", rng.sample(pool, rng.choice([1, 1, 2, 3])), strict=False))
    is_dict = len(parts) > 1
    choices = [spaces.Discrete(3)] if name == "DQN" else [BOX, spaces.Box(0, 30, (1,))]
    actions = rng.choice(choices + others * is_on_policy)
    env = noise(spaces.Dict(list(parts.items())) if is_dict else parts["z"], actions)
    numbers = [key for key, x in parts.items() if any(x is box for box in boxes)]
    keys = rng.sample(numbers, rng.randint(1, len(numbers))) if numbers else []
    options = {"clip_obs": rng.choice([1.0, 5.0, 10.0]), "epsilon": rng.choice([1e-8, 1e-2])}
    options |= {"norm_reward": rng.random() < 0.5, "norm_obs_keys": keys if is_dict else None}
    order = rng.choice([None, "first"]) if len(numbers) == len(parts) else None
    wraps = {
        "normalize": functools.partial(VecNormalize, **options),
        "stack": functools.partial(VecFrameStack, n_stack=rng.randint(2, 4), channels_order=order),
    }
    allowed = ["stack"] * all(isinstance(x, spaces.Box) for x in parts.values())
    # SB3's replay cannot hold images that are transposed, or frames stacked, after VecNormalize.
    has_image = any(x is IMAGE for x in parts.values())
    allowed += ["normalize"] * (bool(keys) and (is_on_policy or not has_image))
    chosen = [one for one in allowed if rng.random() < 0.7]
    chosen = chosen[::-1] if is_on_policy and rng.random() < 0.6 else chosen
    vector = make_vec_env(env, rng.randint(1, 2))
    for one in chosen:
        vector = wraps[one](vector)
    activation = rng.choice([torch.nn.Tanh, torch.nn.ReLU] * 5 + [torch.nn.PReLU])
    network = {"net_arch": rng.choice([[], [8], [6, 5]]), "activation_fn": activation}
    extra = {"policy_kwargs": network, "seed": rng.randrange(1000)}
    if isinstance(actions, spaces.Box) and name in ("PPO", "SAC"):
        extra["use_sde"] = rng.random() < 0.3
    policy = "MultiInputPolicy" if is_dict else "CnnPolicy" if has_image else "MlpPolicy"
    theirs = trained(name, vector, policy, **extra)
    casts = chosen == ["normalize", "stack"] and any(parts[key] is counts for key in keys)
    return env, theirs, "PReLU" if activation is torch.nn.PReLU else "integers" if casts else None


def test_random_models_play_the_same_episodes_or_are_refused_with_the_cause(run_seed):
    rng, causes = random.Random(run_seed), []
    for _ in range(24):
        env, theirs, cause = _random_case(rng)
        causes.append(cause)
        if cause is None:
            converted(theirs, env)
            assert_same_episodes(theirs, env)
        else:
            with pytest.raises(InputError, match=cause):
                converted(theirs, env)
    assert causes.count(None) >= 16
