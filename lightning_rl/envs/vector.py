"""Any Gymnasium vector environment, seen through one convention.

An episode that ends is reset in the same step, and its true final observation comes beside the
first one of the next. Observations are fresh arrays, stacked, checked, and carry the action mask.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from lightning_rl.envs.conformance import check_action_space
from lightning_rl.envs.in_process import InProcess
from lightning_rl.envs.member import MASK_KEY, Member, flat_mask
from lightning_rl.envs.recipe import Recipe
from lightning_rl.envs.spaces import MASK, Layout, Leaves, action_choices
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.envs.workers import Workers
from lightning_rl.errors import InputError, RunError
from lightning_rl.limits import Need, require_memory

# The least that one more environment takes: in Python alone, with a simulator, and in a worker.
_ENV_BYTES, _SIMULATOR_BYTES, _WORKER_BYTES = 2_000, 500_000, 20_000_000


class Step(NamedTuple):
    """One call of the vector. Arrays are `[env, ...]`."""

    obs: Leaves
    reward: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    finals: dict[int, Leaves]
    """The last observation of each episode that ended, by environment."""
    info: dict[str, Any]
    skipped: np.ndarray | None
    """Environments that spent this call on a reset, and ignored their action."""


def info_values(info: dict[str, Any], key: str) -> dict[int, float]:
    """The values of one `info` key, by environment, from the step that was taken."""
    values: dict[int, float] = {}
    for part in (info, info.get("final_info", {})):
        if key in part:
            present = part.get(f"_{key}", np.ones(len(part[key]), bool))
            values.update({int(i): float(np.mean(part[key][i])) for i in np.flatnonzero(present)})
    return values


class Environments:
    """A vector of environments made from a recipe, or the user's own."""

    def __init__(
        self,
        recipe: Recipe,
        count: int = 1,
        workers: bool = False,
        timeout: float | None = None,
        resume_env: str | None = None,
        log_info: Sequence[str] = (),
        single_episode: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self.recipe = recipe
        native = recipe.is_native and not single_episode
        if native:
            _require_room(recipe, count)
        self.first = recipe.build_native(count) if native else recipe.build(render_mode)
        self.came_as_vector = isinstance(self.first, VectorEnv)
        self._resume_env = resume_env
        self.vector: VectorEnv
        if isinstance(self.first, VectorEnv):
            self.vector = self.first
            _require_room(recipe, self.first.num_envs, self.first.single_observation_space)
        else:
            options = (resume_env, tuple(log_info), single_episode)
            member = Member(self.first, 0, *options)
            _require_room(recipe, count, member.observation_space, workers)
            makers = [functools.partial(_member, recipe, i, options) for i in range(count)]
            if workers:
                member.close()
            self.vector = (
                Workers(makers, timeout) if workers else InProcess([lambda: member, *makers[1:]])
            )
        self.count = self.vector.num_envs
        self.action_space = self.vector.single_action_space
        check_action_space(self.action_space)
        single = self.vector.single_observation_space
        self._layout = Layout(single)
        self._depth = recipe.frame_stack
        self.observation_space = batch_space(single, self._depth) if self._depth > 1 else single
        self._floats = [n for n, leaf in self._layout.spaces.items() if leaf.dtype.kind == "f"]
        choices = action_choices(self.action_space)
        self._mask_size, self._mask_starts = sum(choices), np.cumsum([0, *choices[:-1]])
        inner = self.vector.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or self.vector.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # Other vectors may ignore a reset mask, and restart every episode.
        self._resets_by_mask = self._mode is AutoresetMode.DISABLED or (
            type(self.vector) is SyncVectorEnv
            or (type(self.vector) is AsyncVectorEnv and self.vector.shared_memory)
        )
        self._mask_method = self.came_as_vector and self._mask_size > 0 and _has_masks(self.vector)
        self._resetting: np.ndarray | None = None
        self.masked = False
        self.obs: Leaves = {}

    def spec(self, **normalizations: bool) -> EnvSpec:
        """The spaces. Whether there are masks is known after the first reset."""
        return EnvSpec(
            self.observation_space,
            self.action_space,
            self.masked,
            preprocessing=self.recipe.preprocessing(),
            **normalizations,
        )

    def reset(self, seed: int, at: int = 0) -> Leaves:
        """Start every environment anew, with seeds that count up from `seed`."""
        observation, info = self.vector.reset(seed=seed)
        self.masked = self._mask_method or (self._mask_size > 0 and MASK_KEY in info)
        self._resetting = None
        frames = self._frames(observation, info, at)
        self._check_masks(frames, at)
        self.obs = {
            name: frame
            if name == MASK or self._depth == 1
            else frame[:, None].repeat(self._depth, 1)
            for name, frame in frames.items()
        }
        return self.obs

    def step(self, actions: np.ndarray, at: int) -> Step:
        """Step every environment. `at` is the step count that errors give."""
        observation, reward, terminated, truncated, info = self.vector.step(actions)
        if self.came_as_vector:
            reward, info = np.array(reward, np.float64), copy.deepcopy(info)
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        if not _is_finite(reward):
            raise _not_finite(reward, "the reward", at)
        frames = self._frames(observation, info, at)
        skipped, self._resetting = self._resetting, None
        done = terminated | truncated
        finals: dict[int, Leaves] = {}
        if skipped is not None or any(done.tolist()):
            frames, finals = self._end_episodes(frames, done, info, at)
            if skipped is not None:  # such a call becomes an episode of its own, never learned from
                done, terminated = done | skipped, terminated | skipped
                finals.update({int(i): _row(frames, i) for i in np.flatnonzero(skipped)})
        if self.masked:
            self._check_masks(frames, at)
        if self._depth > 1:
            frames, finals = self._stacked(frames, finals)
        self.obs = frames
        return Step(frames, reward, terminated, done, finals, info, skipped)

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress."""
        own: Any = self.vector
        if not self.came_as_vector:
            episodes = list(own.call("save_episode"))
        else:
            episodes = [own.state_dict()] if hasattr(own, "state_dict") else []
        return {"obs": self.obs, "resetting": self._resetting, "episodes": episodes}

    def restore(self, state: dict[str, Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        own: Any = self.vector
        if self.recipe.is_native:
            return "ale-py's native vector cannot save its games"
        if self.came_as_vector:
            if self._resume_env == "reset" or not hasattr(own, "load_state_dict"):
                return "a VectorEnv is restored only through its own state_dict()"
            if len(state["episodes"]) != 1:
                return "the checkpoint holds no state_dict of this VectorEnv"
            own.load_state_dict(state["episodes"][0])
        else:
            if len(state["episodes"]) != self.count:
                return "the checkpoint holds no state of these environments"
            own.set_attr("saved_episode", state["episodes"])
            if reason := next(filter(None, own.call("restore_episode")), None):
                return str(reason)
        self.obs, self._resetting = state["obs"], state["resetting"]
        return None

    def close(self) -> None:
        """Close what was built here. An instance that the user gave stays open."""
        if not self.recipe.is_instance:
            self.vector.close()
        elif not self.came_as_vector:
            self.vector.closed = True

    def _frames(self, observation: Any, info: dict[str, Any], at: int) -> Leaves:
        frames = self._layout.split(observation)
        for name in self._floats:
            if not _is_finite(frames[name]):
                raise _not_finite(frames[name], f"the observation {name!r}", at)
        if self.masked:
            frames[MASK] = self._masks(info, ask=self._mask_method)
        return frames

    def _masks(self, info: dict[str, Any], ask: bool = False) -> np.ndarray:
        """Where an environment reports no mask, every action is legal."""
        masks = np.ones((self.count, self._mask_size), bool)
        given = _ask_masks(self.vector) if ask else info.get(MASK_KEY, ())
        for index, mask in enumerate(given):
            if ask or info.get(f"_{MASK_KEY}", masks[:, 0])[index]:
                masks[index] = flat_mask(mask, self._mask_size) if self.came_as_vector else mask
        return masks

    def _check_masks(self, frames: Leaves, at: int) -> None:
        if MASK in frames:
            legal = np.logical_or.reduceat(frames[MASK], self._mask_starts, axis=1).all(1)
            if not legal.all():
                raise RunError(
                    f"The action mask of environment {legal.argmin()} allows no action at step "
                    f"{at}. Leave at least one action legal, or end the episode."
                )

    def _end_episodes(
        self, frames: Leaves, done: np.ndarray, info: dict[str, Any], at: int
    ) -> tuple[Leaves, dict[int, Leaves]]:
        ended = np.flatnonzero(done).tolist()
        if self._mode is AutoresetMode.SAME_STEP:
            finals = {index: self._layout.split(info["final_obs"][index]) for index in ended}
            masks = self._masks(info.get("final_info", {})) if self.masked else None
            for index, final in finals.items():
                for name in self._floats:
                    if not _is_finite(final[name]):
                        raise _not_finite(final[name][None], f"the observation {name!r}", at, index)
                if masks is not None:
                    final[MASK] = masks[index]
        else:
            finals = {index: _row(frames, index) for index in ended}
            if ended and self._resets_by_mask:
                fresh = self._frames(*self.vector.reset(options={"reset_mask": done.copy()}), at)
                for name, frame in frames.items():
                    frame[done] = fresh[name][done]
            elif ended:
                self._resetting = done
                if self.masked:
                    frames[MASK][done] = True
        for final in finals.values():
            if self.masked and not final[MASK].any():  # usual where a game is over
                final[MASK] = ~final[MASK]
        return frames, finals

    def _stacked(
        self, frames: Leaves, finals: dict[int, Leaves]
    ) -> tuple[Leaves, dict[int, Leaves]]:
        """The newest frame comes last. A new episode repeats its first frame."""
        for name in self._layout.spaces:
            older, newest = self.obs[name][:, 1:], frames[name]
            frames[name] = np.concatenate([older, newest[:, None]], 1)
            for index, final in finals.items():
                final[name] = np.concatenate([older[index], final[name][None]])
                frames[name][index] = newest[index]
        return frames, finals


def _require_room(
    recipe: Recipe, count: int, space: gym.Space[Any] | None = None, workers: bool = False
) -> None:
    """Refuse more environments or stacked frames than fit, before they are made."""
    leaves: Any = () if space is None else Layout(space).spaces.values()
    # A batched space has two arrays of bounds, and the observations are a third.
    frame = 3 * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    own = _SIMULATOR_BYTES if recipe.is_mujoco or recipe.atari else _ENV_BYTES
    each, depth = frame + (_WORKER_BYTES if workers else own), recipe.frame_stack
    stacks = (depth - 1) * frame * (2 * count + 2) // 3  # old and new, and the bounds of one
    what = f"running {count:,} environment(s) with {depth:,} frame(s) in an observation"
    setting = "data.frame_stack" if depth > count and stacks > count * each else "data.num_envs"
    require_memory([Need(setting, what, count * each + stacks)])


def _member(recipe: Recipe, index: int, options: tuple[Any, ...]) -> gym.Env[Any, Any]:
    env = recipe.build()
    if isinstance(env, VectorEnv):
        raise InputError("data.env: must return the same kind of environment on every call.")
    return Member(env, index, *options)


def _row(frames: Leaves, index: Any) -> Leaves:
    return {name: np.array(frame[index]) for name, frame in frames.items()}


def _has_masks(vector: Any) -> bool:
    inner = vector.unwrapped
    listed = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    return hasattr(inner, "action_masks") or (
        listed and all(inner.call("has_wrapper_attr", "action_masks"))
    )


def _ask_masks(vector: Any) -> Any:
    inner = vector.unwrapped
    return inner.action_masks() if hasattr(inner, "action_masks") else inner.call("action_masks")


def _is_finite(values: np.ndarray) -> bool:
    quickly = values.size <= 64 and math.isfinite(sum(values.ravel().tolist()))
    return quickly or bool(np.isfinite(values).all())


def _not_finite(values: np.ndarray, what: str, at: int, offset: int = 0) -> RunError:
    rows = values.reshape(len(values), -1)
    index, entry = np.argwhere(~np.isfinite(rows))[0]
    return RunError(
        f"Environment {index + offset} returned {rows[index, entry]} in {what} at step {at}. "
        "Fix the environment, then resume from the last checkpoint."
    )
