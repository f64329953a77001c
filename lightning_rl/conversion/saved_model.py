"""A model that Stable-Baselines3 (SB3) has saved, and its hyperparameters."""

import inspect
import json
import math
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.conversion.hyperparameters import Translation
from lightning_rl.errors import InputError, notice, require, summary
from lightning_rl.settings.values import plain

_FAMILIES = {"common": "PPO", "sac": "SAC", "td3": "TD3", "dqn": "DQN"}
_READ_APART = {
    *("policy", "env", "policy_kwargs", "action_noise", "seed", "stats_window_size"),
    *("rollout_buffer_class", "rollout_buffer_kwargs", "replay_buffer_class"),
    *("replay_buffer_kwargs", "rms_prop_eps", "use_rms_prop"),
}


class SavedModel:
    """It runs the code that the files hold.

    Attributes:
        model: SB3's own, on the CPU.
        statistics: Its `VecNormalize`, or None.
        image_nets: The NatureCNN of each image that the actor reads.
    """

    def __init__(self, path: Path, vecnormalize: Path | None) -> None:
        library = require("stable_baselines3", "Converting a model", "convert", "stable-baselines3")
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about its own versions, devices and buffers
                self._data = json.loads(archive.read("data"))
                self.algorithm = self._algorithm()
                small: Any = {
                    "buffer_size": 1,
                    "replay_buffer_class": None,
                    "replay_buffer_kwargs": {},
                }
                self.model = getattr(library, self.algorithm).load(path, None, "cpu", small)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Stable-Baselines3 cannot load {path}: {summary(error)}") from error
        self.statistics: Any = _load_statistics(vecnormalize) if vecnormalize else None
        if self.statistics is None and self.model._last_original_obs is not None:
            if self.algorithm in ("A2C", "PPO"):  # the others keep that observation in any case
                raise InputError(
                    f"--vecnormalize: {path} was trained under VecNormalize, and acts wrongly "
                    "without its statistics. Give the file that env.save() wrote."
                )
            notice(
                "Warning: a model that was trained under VecNormalize also needs --vecnormalize."
            )
        self.image_nets = self._image_nets()

    def translation(self) -> Translation:
        """Its settings. The networks are described as they were built."""
        model, policy = self.model, self.model.policy
        names = inspect.signature(type(model)).parameters.keys() - _READ_APART
        given = {key: getattr(model, key) for key in sorted(names) if hasattr(model, key)}
        notes = [note for key in list(given) if (note := _settle_schedule(given, key))]
        given |= {"n_envs": model.n_envs, "n_timesteps": model._total_timesteps or 1_000_000}
        given["policy_kwargs"] = {
            **{k: v for k, v in model.policy_kwargs.items() if not k.startswith("features_")},
            "net_arch": policy.net_arch,
            "activation_fn": self._activation(),
            "optimizer_class": policy.optimizer_class.__name__,
            "optimizer_kwargs": policy.optimizer_kwargs,
        }
        if "train_freq" in given:
            given["train_freq"] = [model.train_freq.frequency, model.train_freq.unit.value]
            given |= {"buffer_size": self._data["buffer_size"], **self._hindsight()}
        if self.algorithm == "DDPG":
            given["policy_kwargs"].pop("n_critics", None)
        if self.statistics is not None:
            keys = ("norm_obs", "norm_reward", "clip_obs", "clip_reward")
            given["normalize"] = {key: getattr(self.statistics, key) for key in keys}
        found = Translation(self.algorithm, plain(given))
        found.unmatched += notes
        found.model |= self._images() | self._noise()
        return found

    def _algorithm(self) -> str:
        data = self._data
        module = data["policy_class"].get("__module__", "")
        package, family, *_ = f"{module}..".split(".")
        if package != "stable_baselines3" or family not in _FAMILIES:
            raise InputError(
                f"{self.path} holds a policy from {module}. Only the stock policies of A2C, PPO, "
                "DDPG, TD3, SAC and DQN convert. To bring in another, `record` it and clone it."
            )
        if family == "common" and "clip_range" not in data:
            return "A2C"
        is_ddpg = family == "td3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0)
        has_one_critic = data.get("policy_kwargs", {}).get("n_critics") == 1
        return "DDPG" if is_ddpg and has_one_critic else _FAMILIES[family]

    def _activation(self) -> str:
        activation = self.model.policy.activation_fn
        if not (inspect.isclass(activation) and activation.__module__.startswith("torch.nn.")):
            raise InputError(
                f"{self.path} has the activation {activation}, but only a class of torch.nn "
                "converts. To bring the policy in, `record` it and clone it."
            )
        return activation.__name__

    def _image_nets(self) -> list[Any]:
        policy = self.model.policy
        owner = getattr(policy, "actor", None) or getattr(policy, "q_net", policy)
        extractor = owner.features_extractor
        kind = type(extractor)
        if not kind.__module__.startswith("stable_baselines3."):
            raise InputError(
                f"{self.path} has a features extractor of its own, {kind.__name__}, which does not "
                "convert. To bring the policy in, `record` it and clone it."
            )
        return [part for part in extractor.modules() if type(part).__name__ == "NatureCNN"]

    def _images(self) -> dict[str, Any]:
        if not self.image_nets:
            return {}
        found = {"image_features": self.image_nets[0].features_dim}
        shares = getattr(self.model.policy, "share_features_extractor", True)
        return found if shares else {**found, "share_encoder": False}

    def _noise(self) -> dict[str, Any]:
        noise = self.model.action_noise
        noise = getattr(noise, "base_noise", noise)
        if not hasattr(noise, "_sigma") or not isinstance(self.model.action_space, spaces.Box):
            return {}
        sigma = float(np.mean(noise._sigma))
        if not hasattr(noise, "_theta"):
            return {"action_noise": {"kind": "gaussian", "sigma": sigma}}
        scaled = {"sigma": sigma * math.sqrt(noise._dt), "theta": noise._theta * noise._dt}
        return {"action_noise": {"kind": "ou", **scaled}}

    def _hindsight(self) -> dict[str, Any]:
        if "her_replay" not in str((self._data.get("replay_buffer_class") or {}).get("__module__")):
            return {}
        options = self._data.get("replay_buffer_kwargs") or {}
        kept = {
            k: v for k, v in options.items() if k in ("n_sampled_goal", "goal_selection_strategy")
        }
        return {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": kept}


def _settle_schedule(given: dict[str, Any], key: str) -> str | None:
    """Replace a function of the remaining progress by a schedule. Says if it is not linear."""
    if not callable(function := given[key]):
        return None
    start, middle, end = (float(function(remaining)) for remaining in (1.0, 0.5, 0.0))
    given[key] = start if start == end else {"kind": "linear", "start": start, "end": end}
    if math.isclose(middle, (start + end) / 2):
        return None
    return f"{key}: its function has no equal here. A straight line joins its ends."


def _load_statistics(path: Path) -> Any:
    try:
        found = pickle.loads(path.read_bytes())
    except Exception as error:
        raise InputError(f"--vecnormalize: cannot load {path}: {summary(error)}") from error
    if "VecNormalize" not in [base.__name__ for base in type(found).__mro__]:
        raise InputError(f"--vecnormalize: {path} holds a {type(found).__name__}, no VecNormalize.")
    return found
