"""The outermost wrapper of each environment in a vector."""

import copy
import traceback
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.atari import LIFE_LOST
from lightning_rl.envs.conformance import check_action_space, check_observation
from lightning_rl.envs.restoring import CannotRestoreError, choose_restorer
from lightning_rl.envs.spaces import Layout, action_choices
from lightning_rl.errors import InputError, RunError

MASK_KEY = "action_mask"
SUCCESS_KEY = "is_success"


def flat_mask(mask: Any, size: int) -> np.ndarray:
    """Legal actions as one row of booleans, from an array or from one array for each part."""
    parts = mask if isinstance(mask, tuple | list) else [mask]
    flat = np.concatenate([np.ravel(part) for part in parts]).astype(bool)
    if flat.size != size:
        raise InputError(
            f"data.env: the action mask has {flat.size} entries, but the action space needs "
            f"{size}: one for each value of each part of the action."
        )
    return flat


class Member(gym.Wrapper[Any, Any, Any, Any]):
    """Guards arrays against rewriting, trims `info`, and saves and restores the episode.

    With `single_episode`, the environment rests after an episode until a reset with a seed, so
    that evaluation spends nothing on those that finish first.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        index: int,
        resume_env: str | None,
        log_info: Sequence[str],
        single_episode: bool,
    ) -> None:
        super().__init__(env)
        Layout(env.observation_space)
        check_action_space(env.action_space)
        self.saved_episode: dict[str, Any] = {}
        self._index = index
        self._restorer = choose_restorer(env, "reset" if single_episode else resume_env)
        self._single_episode = single_episode
        self._resting = False
        self._stepped = False
        self._observation: Any = None
        self._mask_size = sum(action_choices(env.action_space))
        self._keys = (*log_info, SUCCESS_KEY, LIFE_LOST)
        masks = self._mask_size and env.has_wrapper_attr("action_masks")
        self._masks = env.get_wrapper_attr("action_masks") if masks else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._resting = self._single_episode and seed is None
        if self._resting:
            return self._observation, {}
        self._restorer.before_reset(seed)
        try:
            self._observation, info = self.env.reset(seed=seed, options=options)
        except InputError:
            raise
        except Exception as error:
            raise self._failure("reset", error) from error
        if not self._stepped:
            check_observation(self._observation, self.observation_space, "reset")
        return self._observation, self._kept(info, ())

    def step(self, action: Any) -> Any:
        if self._resting:
            return self._observation, 0.0, False, False, {}
        self._restorer.before_step(action)
        try:
            own = action.copy() if isinstance(action, np.ndarray) else action
            observation, reward, terminated, truncated, info = self.env.step(own)
        except InputError:
            raise
        except Exception as error:
            raise self._failure("step", error) from error
        if not self._stepped:
            check_observation(observation, self.observation_space, "step")
            self._stepped = True
        if terminated or truncated:
            observation = copy.deepcopy(observation)  # the coming reset may rewrite it
        self._observation = observation
        if isinstance(reward, np.ndarray):
            reward = reward.item()
        return observation, reward, bool(terminated), bool(truncated), self._kept(info, self._keys)

    def save_episode(self) -> dict[str, Any]:
        """The state of the current episode."""
        return self._restorer.save(self._observation)

    def restore_episode(self) -> str | None:
        """Return to `saved_episode`, or give the reason why that is not possible."""
        try:
            observation = self._restorer.restore(self.saved_episode)
        except CannotRestoreError as error:
            return str(error)
        if observation is not None:
            self._observation = observation
        return None

    def _kept(self, info: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key in keys if info else ():
            if key in info:
                try:
                    kept[key] = float(np.mean(info[key]))
                except (TypeError, ValueError) as error:
                    raise InputError(
                        f"data.log_info: info[{key!r}] must be a number, got {info[key]!r}."
                    ) from error
        if self._masks is not None:
            kept[MASK_KEY] = flat_mask(self._masks(), self._mask_size)
        elif self._mask_size and MASK_KEY in info:
            kept[MASK_KEY] = flat_mask(info[MASK_KEY], self._mask_size)
        return kept

    def _failure(self, method: str, error: Exception) -> RunError:
        trace = "".join(traceback.format_exception(error)).rstrip()
        return RunError(f"Environment {self._index} raised in {method}():\n{trace}")
