"""Models that the real Stable-Baselines3 trains, and playing them beside their conversions."""

import contextlib
import copy
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import unwrap_vec_normalize

import lightning_rl
from lightning_rl import EnvDataModule, convert
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint

VECTOR = spaces.Box(-3, 5, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
BOX = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))


def trained(name, env, policy="MlpPolicy", **settings):
    """It is saved as `model.zip`, with any VecNormalize as `stats.pkl`."""
    own = {"buffer_size": 99, "learning_starts": 12, "batch_size": 4}
    own = {"A2C": {}, "PPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 1}}.get(name, own)
    settings = copy.deepcopy(settings)  # SAC writes into its policy_kwargs
    model = getattr(sb3, name)(policy, env, device="cpu", **{"seed": 0} | own | settings)
    model.set_logger(Logger(None, []))
    model.learn(16)
    if name in ("A2C", "PPO"):  # their first actions are all near 0
        model.policy.action_net.weight.data *= 30
    model.save("model.zip")
    if statistics := model.get_vec_normalize_env():
        statistics.training = False
        statistics.save("stats.pkl")
    return model


def converted(theirs, env=None, **data):
    file = "stats.pkl" if theirs.get_vec_normalize_env() else "none"
    return convert(
        "model.zip", "model.ckpt", env=env, vecnormalize=file, trust_checkpoint=True, **data
    )


def settings():
    return read_checkpoint(Path("model.ckpt"))[SECTION]["settings"]


def assert_same_episodes(theirs, env, episodes=2, steps=12):
    """Each library plays in its own environment, with its own wrappers and its own actions."""
    name, vector = type(theirs).__name__, theirs.get_env()
    model = getattr(lightning_rl, name).load_from_checkpoint("model.ckpt")
    data = EnvDataModule(**{**settings()["data"], "env": env, "eval_episodes": 1})
    with contextlib.closing(data):
        own = data.open_evaluation()
        for seed in range(100, 100 + episodes):
            vector.seed(seed)
            seen, leaves = vector.reset(), own.reset(seed)
            for _ in range(steps):
                obs = leaves if isinstance(seen, dict) else leaves["obs"]
                expected = theirs.predict(seen, deterministic=True)[0]
                action = model.policy.predict(obs)[0]
                np.testing.assert_allclose(action[0], expected[0], atol=1e-4)
                np.testing.assert_allclose(model.value(obs)[0], _value(theirs, seen), 1e-4, 1e-4)
                seen, _, done, _ = vector.step(expected)
                leaves = (step := own.step(action, 0)).obs
                assert done[0] == step.done[0]
                if done[0]:
                    break


@torch.no_grad()
def _value(theirs, seen):
    """Of the first environment's observation, in the units of the raw reward."""
    policy, obs = theirs.policy, theirs.policy.obs_to_tensor(seen)[0]
    if isinstance(theirs, sb3.DQN):
        value = policy.q_net(obs)[0].max()
    elif isinstance(theirs, sb3.A2C | sb3.PPO):
        value = policy.predict_values(obs)[0]
    else:
        value = min(q[0] for q in policy.critic(obs, policy._predict(obs, deterministic=True)))
    statistics = unwrap_vec_normalize(theirs.get_env())
    return statistics.unnormalize_reward(value.item()) if statistics else value.item()
