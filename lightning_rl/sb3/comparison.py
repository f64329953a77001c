"""Running Stable-Baselines3 (SB3) beside a converted model, from the same raw observations."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces
from torch.utils._pytree import tree_map

from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Layout, Leaves, nest, value_range
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError, summary
from lightning_rl.sb3.saved_model import SavedModel
from lightning_rl.sb3.stack import Stack

Episodes = list[list[Leaves]]
"""The raw observations of each episode, from its first on."""

_TOLERANCE, _MOST = 1e-5, 1e-2
"""The least and the most that rounding may explain, as a share of the largest result, or of 1."""

_NUDGE = 1e-6
"""Rounding may explain more where SB3 itself is sensitive to this share of an observation."""

_SPREADS = (1, 5, 30, 1000)
_FARTHEST = 1e4
_EPISODES, _STEPS = 3, 40


def largest_difference(
    stack: Stack, model: Any, frame: Space[Any], env: gym.Env[Any, Any] | None
) -> float:
    """Compare actions and values, in real episodes and over all observations, or refuse.

    Args:
        stack: The original, with its wrappers.
        model: The converted one.
        frame: The space of one observation here.
        env: The environment as the original had it, if there is one.
    """
    rng, padding = np.random.default_rng(0), model.policy.spec.preprocessing.get("stack_padding")
    trials = {} if env is None else {"in the environment": _played(stack, env, padding)}
    for spread in _SPREADS:
        trials[f"at {spread} times the observations' spread"] = _drawn(stack, spread, rng)
    trials["between and at the observations' bounds"] = _drawn(stack, None, rng)
    largest = 0.0
    for where, episodes in trials.items():
        obs = _seen_here(model.policy.spec, frame, episodes)
        action = model.policy.predict(obs)[0]
        seen = _seen_by_sb3(stack, episodes, padding)
        theirs = _results_of_sb3(stack.saved, model, seen, action)
        ours = _results_here(stack.saved, model, obs, seen, action)
        for what, expected in theirs.items():
            size = max(1.0, np.abs(expected).max())
            difference, allowed = float(np.abs(ours[what] - expected).max() / size), _TOLERANCE
            for _ in range(2 if difference > _TOLERANCE else 0):
                frames = [[_nudged(x, "f", rng) for x in episode] for episode in episodes]
                near = _nudged(_seen_by_sb3(stack, frames, padding), "fu", rng)
                moved = _results_of_sb3(stack.saved, model, near, action)[what] - expected
                allowed = max(allowed, _TOLERANCE + 4 * np.abs(moved).max() / size)
            if not difference <= min(allowed, _MOST):
                raise InputError(
                    f"The converted {what} differ from those of {stack.saved.path} by "
                    f"{difference * size:.2g} {where}, so nothing is written. Remove any --data "
                    "setting that training did not have, or `record` the policy and clone it."
                )
            largest = max(largest, difference)
    return largest


# The observations.


class _Recorded(gym.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.episodes: Episodes = []
        self._leaves = Layout(env.observation_space).leaves

    def reset(self, **kwargs: Any) -> Any:
        self.episodes.append([])
        return super().reset(**kwargs)

    def observation(self, observation: Any) -> Any:
        self.episodes[-1].append({x.name: x.read(observation).copy() for x in self._leaves})
        return observation


class _Replayed(gym.Env[Any, Any]):
    def __init__(self, space: Space[Any], episodes: Episodes) -> None:
        self.observation_space, self.action_space = space, spaces.Discrete(1)
        self._episodes, self._shapes = itertools.cycle(episodes), Layout(space).spaces

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._left: Iterator[Leaves] = iter(next(self._episodes))
        return self.step(0)[0], {}

    def step(self, action: Any) -> Any:
        if (frame := next(self._left, None)) is not None:
            values = (frame[name].reshape(leaf.shape)[()] for name, leaf in self._shapes.items())
            self._last = nest(self.observation_space, values)
        return self._last, 0.0, False, frame is None, {}


def _played(stack: Stack, env: gym.Env[Any, Any], padding: Any) -> Episodes:
    """The first steps of episodes that the original plays."""
    vector = stack.around(recorded := _Recorded(env), padding)
    try:
        for seed in range(_EPISODES):
            vector.seed(seed)
            obs = vector.reset()
            for _ in range(_STEPS):
                obs, _, done, _ = vector.step(stack.saved.model.predict(obs, deterministic=True)[0])
                if done[0]:
                    break
    except Exception as error:
        raise InputError(f"--env: the model cannot play in it: {summary(error)}") from error
    return recorded.episodes


def _drawn(stack: Stack, spread: float | None, rng: np.random.Generator) -> Episodes:
    """Episodes of random observations: at a multiple of their spread, or out to their bounds."""
    length, values = stack.depth + 7, {}
    for name, leaf in Layout(stack.frame).spaces.items():
        shape, mean, deviation = (_EPISODES, length, *leaf.shape), 0.0, 1.0
        if name in stack.saved.moments:
            mean, variance = (x[-1] for x in stack.moments(name))
            deviation = np.sqrt(variance)
        low, high = (np.array(end, float) for end in value_range(leaf))
        if spread is None or leaf.dtype.kind != "f":
            low, high = (
                np.where(abs(end) <= _FARTHEST, end, mean + sign * _FARTHEST)
                for sign, end in ((-1, low), (1, high))
            )
            x = low + (high - low) * rng.uniform(-0.2, 1.2, shape).clip(0, 1)
        else:  # environments overstep their bounds
            x = mean + spread * deviation * rng.standard_normal(shape)
        x = x.astype(np.float32) if leaf.dtype.kind == "f" else x.round()
        values[name] = x.astype(leaf.dtype)
    return [
        [
            {name: np.asarray(x[episode, step]) for name, x in values.items()}
            for step in range(length)
        ]
        for episode in range(_EPISODES)
    ]


def _nudged(obs: Any, kinds: str, rng: np.random.Generator) -> Any:
    """`kinds` are those of the types to nudge: `f` for floats, and `u` for pixels."""

    def nudge(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind not in kinds or (x.dtype.kind == "u" and x.ndim < 4):
            return x
        return np.asarray(x * (1 + _NUDGE * rng.standard_normal(x.shape, np.float32)))

    return tree_map(nudge, obs)


def _seen_here(spec: EnvSpec, frame: Space[Any], episodes: Episodes) -> Any:
    """A batch of all the steps, stacked as they are in evaluation."""
    padding = spec.preprocessing.get("stack_padding", "reset")
    config = EnvConfig(
        _Replayed(frame, episodes), frame_stack=spec.frame_stack, stack_padding=padding
    )
    with contextlib.closing(Environments(config)) as envs:
        steps = [envs.reset(0)]
        steps += [envs.step(np.zeros(1, int), 0).obs for _ in range(1, sum(map(len, episodes)))]
    names = Layout(spec.observation_space).spaces
    return nest(spec.observation_space, (np.concatenate([x[n] for x in steps]) for n in names))


def _seen_by_sb3(stack: Stack, episodes: Episodes, padding: Any) -> Any:
    """A batch of all the steps, after SB3's wrappers."""
    vector = stack.around(_Replayed(stack.frame, episodes), padding)
    steps = [tree_map(np.copy, vector.reset())]
    for _ in range(1, sum(map(len, episodes))):
        steps.append(tree_map(np.copy, vector.step(np.zeros(1, int))[0]))
    return tree_map(lambda *x: np.concatenate(x), *steps)


# The results. A discrete action counts by SB3's score for it, so that a tie is no difference.


def _results_here(
    saved: SavedModel, model: Any, obs: Any, seen: Any, action: np.ndarray
) -> dict[str, np.ndarray]:
    if saved.is_on_policy:
        values = model.value(obs)
    else:
        values = model.q_values(obs, None if saved.algorithm == "DQN" else action)
    return {"actions": _measure(saved, model, seen, action), "values": values.ravel()}


@torch.no_grad()
def _results_of_sb3(
    saved: SavedModel, model: Any, seen: Any, judged: np.ndarray
) -> dict[str, np.ndarray]:
    """Its best actions, and its values in the units of the raw reward. Critics judge `judged`."""
    policy = saved.model.policy
    best, obs = policy.predict(seen, deterministic=True)[0], policy.obs_to_tensor(seen)[0]
    if saved.is_on_policy:
        values = policy.predict_values(obs)
    elif saved.algorithm == "DQN":
        values = policy.q_net(obs)
    else:
        action = torch.as_tensor(policy.scale_action(judged), dtype=torch.float32)
        values = torch.cat(policy.critic(obs, action.reshape(len(action), -1)), 1)
    values = values.numpy().ravel()
    values = values if saved.statistics is None else saved.statistics.unnormalize_reward(values)
    return {"actions": _measure(saved, model, seen, best), "values": values}


@torch.no_grad()
def _measure(saved: SavedModel, model: Any, seen: Any, action: np.ndarray) -> np.ndarray:
    policy, taken = saved.model.policy, torch.as_tensor(action)
    if isinstance(policy.action_space, spaces.Box):
        found = model.policy.from_env(action, len(action))
    elif saved.is_on_policy:
        found = policy.get_distribution(policy.obs_to_tensor(seen)[0]).log_prob(taken.float())
    else:
        found = policy.q_net(policy.obs_to_tensor(seen)[0]).gather(1, taken.long()[:, None])
    return np.asarray(found)
