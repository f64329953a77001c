"""A model that Stable-Baselines3 (SB3) has saved, with its `VecNormalize`."""

import inspect
import json
import os
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from lightning_rl.envs.spaces import SINGLE, Layout
from lightning_rl.errors import InputError, require, summary
from lightning_rl.paths import user_path

_FAMILIES = {"common": "PPO", "sac": "SAC", "td3": "TD3", "dqn": "DQN"}


def sb3(module: str) -> Any:
    """One of SB3's modules, such as `common.vec_env`."""
    name = f"stable_baselines3.{module}".rstrip(".")
    return require(name, "Converting a model", "convert", "stable-baselines3")


class SavedModel:
    """It runs the code that the files hold.

    Attributes:
        model: SB3's own, on the CPU.
        data: Its attributes, as the file's JSON has them.
        statistics: Its `VecNormalize`, or None.
        moments: The running statistics of each leaf that this standardizes.
        image_nets: The NatureCNN of each leaf that the actor reads as an image.
    """

    def __init__(self, path: Path, vecnormalize: str | os.PathLike[str] | None) -> None:
        library, self.path = sb3(""), path
        try:
            with zipfile.ZipFile(path) as archive, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about its own versions, devices and buffers
                self.data = json.loads(archive.read("data"))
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
        self.image_nets = self._image_nets()
        self._require_stock_layers()
        self.statistics = self._statistics(vecnormalize)
        moments = self.statistics.obs_rms if self.statistics and self.statistics.norm_obs else {}
        self.moments: dict[str, Any] = moments if isinstance(moments, dict) else {SINGLE: moments}

    @property
    def is_on_policy(self) -> bool:
        """Whether it is an A2C or a PPO."""
        return self.algorithm in ("A2C", "PPO")

    def refuse(self, cause: str) -> NoReturn:
        """For what no setting can carry over."""
        raise InputError(f"{self.path} {cause}. To bring the policy in, `record` it and clone it.")

    def _algorithm(self) -> str:
        data = self.data
        module = data["policy_class"].get("__module__", "")
        package, family, *_ = f"{module}..".split(".")
        if package != "stable_baselines3" or family not in _FAMILIES:
            self.refuse(
                f"holds a policy from {module}. Only the stock policies of A2C, PPO, DDPG, TD3, "
                "SAC and DQN convert"
            )
        if family == "common" and "clip_range" not in data:
            return "A2C"
        is_ddpg = family == "td3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0)
        has_one_critic = data.get("policy_kwargs", {}).get("n_critics") == 1
        return "DDPG" if is_ddpg and has_one_critic else _FAMILIES[family]

    def _image_nets(self) -> dict[str, Any]:
        policy = self.model.policy
        owner = getattr(policy, "actor", None) or getattr(policy, "q_net", policy)
        extractor = owner.features_extractor
        if not (kind := type(extractor)).__module__.startswith("stable_baselines3."):
            self.refuse(f"has a features extractor of its own, {kind.__name__}")
        parts = getattr(extractor, "extractors", {SINGLE: extractor})
        return {name: part for name, part in parts.items() if type(part).__name__ == "NatureCNN"}

    def _require_stock_layers(self) -> None:
        model, activation = self.model, self.model.policy.activation_fn
        is_stock = inspect.isclass(activation) and activation.__module__.startswith("torch.nn.")
        if not is_stock or list(activation().parameters()):
            self.refuse(
                f"has the activation {activation}, but only a class of torch.nn without weights "
                "converts"
            )
        clip = model.policy_kwargs.get("clip_mean", 2)
        if model.use_sde and clip != 2:
            self.refuse(f"has clip_mean={clip}, but gSDE's mean is always clipped at 2 here")
        for leaf in Layout(model.observation_space).spaces.values():
            if np.any(getattr(leaf, "start", 0)):
                self.refuse(f"observes {leaf}, whose start SB3 ignores")
        if isinstance(space := model.action_space, spaces.Box) and space.dtype.kind != "f":
            self.refuse(f"acts in {space} with fractions, which are rounded here")

    def _statistics(self, file: str | os.PathLike[str] | None) -> Any:
        used, says_none = self._used_vecnormalize(), str(file).lower() == "none" and bool(file)
        if file and not says_none:
            if used is False:
                raise InputError(
                    f"--vecnormalize: {self.path} was trained without VecNormalize. Leave it out."
                )
            return _load_statistics(user_path(file))
        if used:
            raise InputError(
                f"--vecnormalize: {self.path} was trained under VecNormalize, and acts wrongly "
                "without its statistics. Give the file that env.save() wrote."
            )
        if used is None and not says_none and self.model._last_original_obs is not None:
            raise InputError(
                f"--vecnormalize: {self.path} does not show whether it was trained under "
                "VecNormalize. If it was, give the file that env.save() wrote. If not, pass "
                '--vecnormalize none (vecnormalize="none" in Python).'
            )
        return None

    def _used_vecnormalize(self) -> bool | None:
        """What the model's last observations prove, or None.

        On-policy, `_last_original_obs` is set only under VecNormalize. Off-policy it is the raw
        form of `_last_obs` under VecNormalize, and otherwise the observation before it.
        """
        last, original = self.model._last_obs, self.model._last_original_obs
        if self.is_on_policy and original is not None:
            return True
        if last is None:  # it has not learned since it was made or loaded
            return None
        if original is None:
            return False
        pairs = [(last[k], original[k]) for k in last] if isinstance(last, dict) else []
        for new, old in pairs or [(last, original)]:
            # Standardizing gives float32, and meets a raw value only at 0 or at its clip.
            shared = np.intersect1d(new, old)
            is_raw = new.dtype != np.float32 or (shared != shared.round(2)).any()
            if is_raw and new.shape == old.shape and (new != old).any():
                return False
        return None


def _load_statistics(path: Path) -> Any:
    try:
        found = pickle.loads(path.read_bytes())
    except Exception as error:
        raise InputError(f"--vecnormalize: cannot load {path}: {summary(error)}") from error
    if not isinstance(found, sb3("common.vec_env").VecNormalize):
        raise InputError(f"--vecnormalize: {path} holds a {type(found).__name__}, no VecNormalize.")
    found.training = False
    return found
