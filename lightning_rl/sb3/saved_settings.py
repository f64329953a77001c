"""The hyperparameters of a model that Stable-Baselines3 (SB3) has saved."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.config.plain_values import Settings, plain
from lightning_rl.optim.schedules import Schedule
from lightning_rl.sb3.hyperparameters import Translation
from lightning_rl.sb3.saved_model import SavedModel
from lightning_rl.validation import Number

_READ_APART = {
    *("policy", "env", "policy_kwargs", "action_noise", "seed", "stats_window_size"),
    *("rollout_buffer_class", "rollout_buffer_kwargs", "replay_buffer_class"),
    *("replay_buffer_kwargs", "rms_prop_eps", "use_rms_prop"),
}
_POINTS = 200
"""At how many points of the run a function is compared with a schedule."""


def translate_model(saved: SavedModel) -> Translation:
    """Its settings. The networks are described as they were built."""
    model, policy = saved.model, saved.model.policy
    names = inspect.signature(type(model)).parameters.keys() - _READ_APART
    given = {key: getattr(model, key) for key in sorted(names) if hasattr(model, key)}
    steps, notes = model._total_timesteps or 1_000_000, []
    for key in [key for key, value in given.items() if callable(value)]:
        given[key], is_equal = _schedule(given[key], steps)
        if not is_equal:
            notes.append(f"{key}: its function has no equal here. A straight line joins its ends.")
    given |= {"n_envs": model.n_envs, "n_timesteps": steps, **_buffers(saved)}
    in_weights = ("features_", "normalize_images", "clip_mean")
    given["policy_kwargs"] = {
        **{k: v for k, v in model.policy_kwargs.items() if not k.startswith(in_weights)},
        "net_arch": policy.net_arch,
        "activation_fn": policy.activation_fn.__name__,
        "optimizer_class": policy.optimizer_class.__name__,
        "optimizer_kwargs": policy.optimizer_kwargs,
    }
    if not saved.is_on_policy:
        given["train_freq"] = [model.train_freq.frequency, model.train_freq.unit.value]
        given["buffer_size"] = saved.data["buffer_size"]
    elif not policy.squash_output:  # it is in the environment's units, and the weights have it
        given["policy_kwargs"].pop("log_std_init", None)
    if saved.algorithm == "DDPG":
        given["policy_kwargs"].pop("n_critics", None)
    if (statistics := saved.statistics) is not None:
        keys = ["norm_obs", "norm_reward", *["clip_reward", "gamma"] * statistics.norm_reward]
        keys += ["clip_obs", "norm_obs_keys"] * statistics.norm_obs
        given["normalize"] = {key: getattr(statistics, key, None) for key in keys}
    found = Translation(saved.algorithm, plain(given))
    found.unmatched += notes
    found.model |= _images(saved)
    _add_noise(model, found)
    return found


def _schedule(function: Callable[[float], float], steps: int) -> tuple[Any, bool]:
    """The schedule for a function of the remaining progress, and whether the two are equal."""
    values = np.array([float(function(1 - point / _POINTS)) for point in range(_POINTS + 1)])
    start, end = float(values[0]), float(values[-1])
    if start == end:
        return start, bool((values == start).all())
    moving = np.abs(values - end) > 1e-9 * abs(start - end)
    length = int(np.flatnonzero(moving)[-1]) + 1  # it may reach its end early
    for kind in ["linear", "cosine", *["exponential"] * (min(start, end) > 0)]:
        setting = {"kind": kind, "start": start, "end": end}
        own = Schedule("schedule", {**setting, "steps": length}, Number)
        if np.allclose([own.at(point) for point in range(len(values))], values, atol=1e-12):
            early = {"steps": max(1, round(steps * length / _POINTS))} if length < _POINTS else {}
            return setting | early, True
    return {"kind": "linear", "start": start, "end": end}, False


def _buffers(saved: SavedModel) -> Settings:
    """The file's JSON has the module of a class, and the entries of a dict, beside their pickle."""
    name = "rollout_buffer" if saved.is_on_policy else "replay_buffer"
    options = saved.data.get(f"{name}_kwargs") or {}
    own = (":type:", ":serialized:", "n_steps", "gamma")
    found: Settings = {f"{name}_kwargs": {k: v for k, v in options.items() if k not in own}}
    module = (saved.data.get(f"{name}_class") or {}).get("__module__")
    if module == "stable_baselines3.her.her_replay_buffer":
        found[f"{name}_class"] = "HerReplayBuffer"
    elif module not in (None, "stable_baselines3.common.buffers"):
        found[f"{name}_class"] = f"a class of {module}"
    return {key: value for key, value in found.items() if value}


def _images(saved: SavedModel) -> Settings:
    if not saved.image_nets:
        return {}
    name, net = next(iter(saved.image_nets.items()))
    found: Settings = {"image_features": net.features_dim}
    space = saved.model.observation_space
    if (space[name] if isinstance(space, spaces.Dict) else space).dtype != np.uint8:
        # Floats count as an image only where convolutions are asked for.
        layers = [x for x in net.cnn if hasattr(x, "stride")]
        found["convolutions"] = [[x.out_channels, x.kernel_size[0], x.stride[0]] for x in layers]
    shares = getattr(saved.model.policy, "share_features_extractor", True)
    return found if shares else {**found, "share_encoder": False}


def _add_noise(model: Any, found: Translation) -> None:
    noise = getattr(model.action_noise, "base_noise", model.action_noise)
    if noise is None or not isinstance(model.action_space, spaces.Box):
        return
    if not type(noise).__module__.startswith("stable_baselines3."):
        return found.no_equal("action_noise", type(noise).__name__)
    sigma = float(np.mean(noise._sigma))
    if np.any(noise._mu) or np.ptp(noise._sigma):
        found.no_equal("action_noise", noise, f"Its mean is 0 and its sigma {sigma:g} throughout")
    found.model["action_noise"] = {"kind": "gaussian", "sigma": sigma}
    if hasattr(noise, "_theta"):
        scaled = {"sigma": sigma * math.sqrt(noise._dt), "theta": noise._theta * noise._dt}
        found.model["action_noise"] = {"kind": "ou", **scaled}
