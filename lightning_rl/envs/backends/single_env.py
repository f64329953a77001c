"""The adapter for one Gymnasium environment."""

import copy
import traceback
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.attributes import Request, answer
from lightning_rl.envs.backends.action_rows import TakesRows
from lightning_rl.envs.backends.float32_check import Resolution
from lightning_rl.envs.backends.restoring import CannotRestoreError, choose_restorer
from lightning_rl.envs.backends.returned_values import (
    MisfitError,
    info_number,
    one_number,
    success_in,
)
from lightning_rl.envs.backends.step_buffers import StepBuffers
from lightning_rl.envs.masks import MASK_KEY, flat_mask, in_order
from lightning_rl.envs.spaces import MASK, Leaf
from lightning_rl.envs.step import LIFE_LOST, SpacesChanged
from lightning_rl.errors import InputError, RunError


class SingleEnv:
    """Steps one environment, checks what it returns, and writes that into its row of the buffers.

    Args:
        env: With all its wrappers.
        index: Its row.
        buffers: Those of its group.
        resume_env: As in `data.resume_env`.
        single_episode: Rest after an episode until the next `reset`, so that evaluation spends
            nothing on the environments that finish first.
        watched: Refuse an observation whose changes float32 loses.
    """

    def __init__(
        self,
        env: Any,
        index: int,
        buffers: StepBuffers,
        resume_env: str | None,
        single_episode: bool,
        watched: bool,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise InputError("data.env: must return the same kind of environment on every call.")
        for name in ("observation_space", "action_space"):
            if (own := getattr(env, name)) != (shared := getattr(buffers, name)):
                raise InputError(
                    f"data.env: the {name} of environment {index} is {own}, but that of the first "
                    f"is {shared}. Give them all the same."
                )
        env = env if buffers.rows is None else TakesRows(env)
        self.env, self._index, self._buffers = env, index, buffers
        self._restorer = choose_restorer(env, "reset" if single_episode else resume_env)
        self._single_episode, self._resting = single_episode, False
        self._observation: Any = None
        self._obs, self._final_obs = (
            [(leaf, arrays[leaf.name][index, ...]) for leaf in buffers.layout.leaves]
            for arrays in (buffers.obs, buffers.final_obs)
        )
        self._mask, self._final_mask = buffers.obs[MASK][index], buffers.final_obs[MASK][index]
        asks = self._mask.size and env.has_wrapper_attr("action_masks")
        self._action_masks = env.get_wrapper_attr("action_masks") if asks else None
        self._masked = False
        self._resolution = Resolution(buffers.layout.leaves if watched else ())
        self._bare, self._actions = env.unwrapped, env.unwrapped.action_space
        self._as_built = copy.deepcopy(self._spaces())

    def reset(self, seed: int | None) -> bool:
        """Start an episode, and say whether the environment reported its legal actions."""
        self._resting = False
        self._restorer.before_reset(seed)
        try:
            self._observation, info = self.env.reset(seed=seed, options=None)
            if seed is not None or self._bare.action_space is not self._actions:
                self._require_same_spaces()
            self._write(self._obs)
            return self._write_mask(self._mask, info)
        except (Exception, SystemExit) as error:
            raise self._explained("reset", error) from error

    def step(self, action: Any) -> None:
        """Take one step, and start the next episode if this one ends."""
        buffers, index = self._buffers, self._index
        if self._resting:
            buffers.reward[index] = 0.0
            return
        self._restorer.before_step(action)
        try:
            own = action.copy() if isinstance(action, np.ndarray) else action  # it may be rewritten
            self._observation, reward, terminated, truncated, info = self.env.step(own)
            buffers.reward[index] = (
                reward if type(reward) is float else one_number(reward, "reward")
            )
            if info or buffers.info:
                self._write_info(info or {})
            if (terminated is False and truncated is False) or not self._end(terminated, truncated):
                for leaf, row in self._obs:
                    row[...] = leaf.read(self._observation)
                if self._resolution.looks_left:
                    self._resolution.watch(self._observation)
                if info or self._masked:
                    self._write_mask(self._mask, info)
                return
            buffers.success[index] = success_in(info) if info else np.nan
            self._write(self._final_obs)
            self._write_mask(self._final_mask, info)
        except (Exception, SystemExit) as error:
            raise self._explained("step", error) from error
        if self._single_episode:
            self._resting = True
        else:
            self.reset(None)

    def ask(self, request: Request | None) -> Any:
        """Read, set or call an attribute. None leaves this environment out."""
        if request is not None and request.verb == "set":
            self._restorer.before_set(request.name, *request.args)
        return request and answer(self.env, request)

    def save(self) -> dict[str, Any]:
        """The state of the current episode."""
        return self._restorer.save(self._observation)

    def restore(self, episode: dict[str, Any]) -> str | None:
        """Continue a saved episode, or give the reason why that is not possible."""
        try:
            observation = self._restorer.restore(episode)
        except CannotRestoreError as error:
            return str(error)
        if observation is not None:
            self._observation = observation
        return None

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def _spaces(self) -> tuple[Any, ...]:
        """A wrapper keeps the spaces that it was built with, so those inside it count too."""
        inner = (_shapes(self._bare.action_space), _shapes(self._bare.observation_space))
        return self.env.action_space, *inner

    def _require_same_spaces(self) -> None:
        self._actions, observed = self._bare.action_space, self._bare.observation_space
        if self._spaces() != self._as_built:
            raise SpacesChanged(
                f"data.env: after a reset, environment {self._index} acts in {self._actions} and "
                f"observes {observed}, which are not the spaces that it had. Give every episode "
                "the same spaces, and use an action mask for the choices that one lacks."
            )

    def _end(self, terminated: Any, truncated: Any) -> bool:
        """Write the flags if one of them ends the episode, and say whether it does."""
        flags = (one_number(terminated, "terminated flag"), one_number(truncated, "truncated flag"))
        if ended := any(flags):
            self._buffers.ends[0, self._index], self._buffers.ends[1, self._index] = flags
        return ended

    def _write(self, rows: list[tuple[Leaf, np.ndarray]]) -> None:
        for leaf, row in rows:
            row[...] = leaf.read(self._observation)
        if self._resolution.looks_left:
            self._resolution.watch(self._observation)

    def _write_info(self, info: dict[str, Any]) -> None:
        if LIFE_LOST in info:
            self._buffers.ends[2, self._index] = True
        for key, values in self._buffers.info.items():
            values[self._index] = info_number(info.get(key), key)

    def _write_mask(self, row: np.ndarray, info: dict[str, Any] | None) -> bool:
        """Where the environment reports no mask, every action is legal."""
        if not row.size:
            return False
        mask = self._action_masks() if self._action_masks else (info or {}).get(MASK_KEY)
        mask = in_order(mask, self._buffers.action_space)
        row[...] = True if mask is None else flat_mask(mask, row.size)
        self._masked |= mask is not None
        return mask is not None

    def _explained(self, method: str, error: BaseException) -> Exception:
        if isinstance(error, MisfitError):
            return MisfitError(error.value, error.place, error.reason, self._index)
        if isinstance(error, InputError):
            return (SpacesChanged if type(error) is SpacesChanged else InputError)(*error.args)
        trace = "".join(traceback.format_exception(error)).rstrip()
        return RunError(f"Environment {self._index} raised in {method}():\n{trace}")


def _shapes(space: Any) -> Any:
    """All of a space but the bounds of its Boxes, and what only a wrapper can make sense of."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return {key: _shapes(part) for key, part in parts}
    choices = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
    return space if isinstance(space, choices) else (type(space), space.shape, space.dtype)
