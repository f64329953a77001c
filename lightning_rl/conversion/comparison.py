"""Giving Stable-Baselines3 (SB3) and a converted policy the same observations."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from lightning_rl.conversion.saved_model import SavedModel
from lightning_rl.envs.spaces import SINGLE, Layout, Leaves, is_image, nest
from lightning_rl.errors import InputError
from lightning_rl.policy.policy import Policy

TOLERANCE = 1e-5
"""Of an action, where its bounds are -1 and 1."""

_SAMPLES = 256
_NEAR_TIES = 2
"""Discrete actions that may differ, because rounding decides between two that are as good."""


def frames_stacked(theirs: Space[Any], frame: Space[Any]) -> int:
    """How many of an environment's observations `VecFrameStack` has joined into one."""
    sizes = [
        {name: math.prod(leaf.shape) for name, leaf in Layout(space).spaces.items()}
        for space in (theirs, frame)
    ]
    ratios = {sizes[0].get(name, 0) / size for name, size in sizes[1].items()}
    if sizes[0].keys() != sizes[1].keys() or len(ratios) > 1 or (depth := ratios.pop()) % 1:
        raise InputError(
            f"--env: the model observes {theirs}, but the environment gives {frame}. Give the "
            "environment that it was trained on, with its wrappers as --data.wrappers."
        )
    return int(depth)


def largest_difference(saved: SavedModel, policy: Policy) -> float:
    """Compare the best actions on random observations, and refuse any that differ."""
    rng, space = np.random.default_rng(0), policy.observation_space
    means, deviations = _spread(policy)
    obs = {
        name: _draw(leaf, means.get(name), deviations.get(name), rng)
        for name, leaf in Layout(space).spaces.items()
    }
    ours = policy.predict(nest(space, iter(obs.values())))[0]
    theirs = saved.model.predict(_as_sb3_sees(obs, saved, policy), deterministic=True)[0]
    if isinstance(policy.action_space, spaces.Box):
        mine, other = (policy.from_env(action, _SAMPLES) for action in (ours, theirs))
        difference = float(((mine - other).abs() / other.abs().clamp(min=1)).max())
        if difference <= TOLERANCE:
            return difference
        found = f"by up to {difference:.1g}"
    else:
        start = getattr(policy.action_space, "start", 0)  # SB3 counts from 0 in any case
        wrong = ((ours - start) != theirs).reshape(_SAMPLES, -1).any(1).sum()
        if wrong <= _NEAR_TIES:
            return 0.0
        found = f"on {wrong} of {_SAMPLES} observations"
    raise InputError(
        f"The converted actions differ from those of {saved.path} {found}, so nothing is written. "
        "To bring the policy in, `record` it and clone it."
    )


def _spread(policy: Policy) -> tuple[Leaves, Leaves]:
    """The mean and the standard deviation of each leaf that is normalized."""
    state = policy.preprocessor.state_dict()
    means, deviations = {}, {}
    for place, name in enumerate(policy.preprocessor.names):
        if (key := f"parts.{place}.normalizer.mean") in state:
            means[name] = state[key].numpy()
            deviations[name] = torch.sqrt(state[key.replace("mean", "variance")]).numpy()
    return means, deviations


def _draw(leaf: Any, mean: Any, deviation: Any, rng: np.random.Generator) -> np.ndarray:
    if not isinstance(leaf, spaces.Box) or leaf.dtype.kind != "f":
        leaf.seed(int(rng.integers(2**31)))
        return np.stack([leaf.sample() for _ in range(_SAMPLES)])
    noise = rng.standard_normal((_SAMPLES, *leaf.shape))
    if mean is None:
        return noise.clip(leaf.low, leaf.high).astype(np.float32)
    return (mean + deviation * noise).astype(np.float32)


def _as_sb3_sees(obs: Leaves, saved: SavedModel, policy: Policy) -> Any:
    """Stacks are joined along the channels or the last axis, and the statistics are applied."""
    statistics, found = saved.statistics, {}
    moments = statistics.obs_rms if statistics is not None and statistics.norm_obs else {}
    parts = dict(zip(policy.preprocessor.names, policy.preprocessor.parts, strict=True))
    for name, leaf in Layout(saved.model.observation_space).spaces.items():
        x, own = obs[name], moments.get(name) if isinstance(moments, dict) else moments
        is_of_frames = own is not None and own.mean.size < x[0].size
        if is_of_frames:
            x = statistics._normalize_obs(x, own)
        if is_image(leaf) and name in policy.preprocessor.images:
            x = np.moveaxis(x, -1, -3) if parts[name].channels_last else x
        elif policy.spec.frame_stack > 1:
            x = np.concatenate(list(x.swapaxes(0, 1)), -1)
        x = x.reshape(len(x), *leaf.shape)
        found[name] = x if own is None or is_of_frames else statistics._normalize_obs(x, own)
    return found if isinstance(saved.model.observation_space, spaces.Dict) else found[SINGLE]
