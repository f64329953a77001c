"""The adapter for an environment that comes as a Gymnasium `VectorEnv`."""

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from lightning_rl.envs.attributes import Request, answer, is_numeric
from lightning_rl.envs.backends.float32_check import Resolution
from lightning_rl.envs.backends.returned_values import MisfitError, info_number, is_tensor, numbers
from lightning_rl.envs.masks import MASK_KEY, flat_mask, in_order
from lightning_rl.envs.spaces import MASK, Layout, Leaves, action_choices
from lightning_rl.envs.step import LIFE_LOST, SUCCESS, SUCCESS_KEYS, Step
from lightning_rl.errors import InputError, first_line

Info = dict[str, Any] | Sequence[dict[str, Any]]
"""Gymnasium's dictionary of arrays and their masks, or one dictionary for each environment."""


FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's; ManiSkill's and earlier Gymnasium's


class ReturnsTensors(Exception):
    """The vector's observations are tensors, so it needs the adapter for those."""


class UserVector:
    """A `VectorEnv` in any autoreset mode, as a `Vector`.

    SuperSuit's vectors follow an older convention: their spaces are those of one environment,
    `info` is a list, and they reset in the same step, with a `terminal_observation`.
    """

    def __init__(
        self, vector: Any, log_info: Sequence[str], resume_env: str | None, watched: bool
    ) -> None:
        self._vector, self._log_info, self._resume_env = vector, log_info, resume_env
        self.count: int = vector.num_envs
        self._is_older = not hasattr(vector, "single_action_space")
        prefix = "" if self._is_older else "single_"
        self.observation_space: Space[Any] = getattr(vector, f"{prefix}observation_space")
        self.action_space: Space[Any] = getattr(vector, f"{prefix}action_space")
        self.resetting: Any = None
        self._layout = Layout(self.observation_space)
        inner = vector.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
        usual = AutoresetMode.SAME_STEP if self._is_older else AutoresetMode.NEXT_STEP
        self._mode, self._declares_mode = AutoresetMode(mode or usual), bool(mode)
        self._declares_mode |= self._is_older
        self._resolution = Resolution(self._layout.leaves if watched else ())
        # Other vectors may ignore a reset mask, and restart every episode.
        self._resets_by_mask = self._mode is AutoresetMode.DISABLED or (
            type(vector) is SyncVectorEnv
            or (type(vector) is AsyncVectorEnv and vector.shared_memory)
        )
        self._mask_size = sum(action_choices(self.action_space))
        self._action_masks = _mask_method(inner) if self._mask_size else None
        self._masked = False
        self._all, self._absent = np.ones(self.count, bool), np.full(self.count, np.nan)

    def reset(self, seed: int) -> Leaves:
        """Start every environment anew, with seeds that count up from `seed`."""
        observation, info = self._call(self._vector.reset, seed=seed)
        if is_tensor(self._layout.leaves[0].find(observation)) and not self._is_older:
            raise ReturnsTensors
        if isinstance(inner := self._vector.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            self._require_members_actions(inner)
        reported = self._mask_size > 0 and self._column(info, MASK_KEY) is not None
        self._masked = reported or self._action_masks is not None
        self.resetting = None
        return self._obs(observation, info)

    def _require_members_actions(self, inner: Any) -> None:
        for space in inner.get_attr("action_space"):
            if space != inner.single_action_space:
                raise InputError(
                    f"data.env: the vector's members act in {space} since their reset, but it "
                    f"was made for {inner.single_action_space}. Pass the function that builds one."
                )

    def _learn_mode(self, gives_final: bool) -> None:
        """At the first end of an episode, in a vector that does not say how it resets."""
        if not gives_final:
            raise InputError(
                "data.env: the VectorEnv does not say when it resets, and gives no "
                "info['final_obs']. Set its metadata['autoreset_mode'] to "
                "gymnasium.vector.AutoresetMode.SAME_STEP if the step that ends an episode returns "
                "the next one's first observation, or to NEXT_STEP if the following step does."
            )
        self._mode, self._declares_mode = AutoresetMode.SAME_STEP, True

    def _call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Gymnasium's vectors stack observations themselves, and fail there on one that misfits."""
        try:
            return method(*args, **kwargs)
        except (TypeError, ValueError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            if not any(frame.name.startswith("_concatenate") for frame in frames):
                raise
            reason = (
                f"Gymnasium cannot stack it into {self.observation_space} ({first_line(error)})"
            )
            raise MisfitError("a value", "an observation", reason) from error

    def step(self, actions: Any) -> Step:
        """Step every environment."""
        observation, reward, terminated, truncated, info = self._call(self._vector.step, actions)
        reward = self._row(reward, "reward", np.float64)
        terminated = self._row(terminated, "terminated flag", bool)
        truncated = self._row(truncated, "truncated flag", bool)
        obs = final_obs = self._obs(observation, info)
        ended = done = terminated | truncated
        logged = {key: self._numbers(info, key) for key in self._log_info}
        life_lost = self._numbers(info, LIFE_LOST) > 0
        valid, success = self._all, self._absent
        if self.resetting is not None:
            valid, terminated = ~self.resetting, terminated | self.resetting
            done, self.resetting = done | self.resetting, None
        if np.count_nonzero(ended):
            success = self._success(info, ended)
            if not self._declares_mode:
                self._learn_mode(any(self._column(info, key) for key in FINAL_KEYS))
            if self._mode is AutoresetMode.SAME_STEP:
                final_obs = self._final_obs(obs, info, ended)
            else:
                obs = self._after_reset(obs, ended)
        any_ended = bool(np.count_nonzero(done) or np.count_nonzero(life_lost))
        ends = (terminated, truncated, done, life_lost, valid, success)
        return Step(obs, reward, logged, final_obs, any_ended, *ends)

    def ask(self, request: Request, only_first: bool) -> list[Any]:
        """The answers of the members of Gymnasium's own vectors, or else that of the vector."""
        inner, (verb, name, args, kwargs) = self._vector.unwrapped, request
        if isinstance(inner, SyncVectorEnv):
            members = inner.envs[: 1 if only_first else None]
            if answer(members[0], Request("has", name)):
                return [answer(member, request) for member in members]
        elif isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
            if verb == "set" or (verb == "restore" and is_numeric(*args)):
                inner.set_attr(name, [args[0]] * self.count)
            if verb in ("get", "call"):  # Gymnasium reads an attribute by calling it
                return list(inner.call(name, *args, **(kwargs or {})))
            if verb == "map":
                return [[inner.call(name, *row)[0] for row in zip(*args, strict=True)]]
            return [True] * self.count
        return [answer(self._vector, request)]

    @property
    def can_restore(self) -> bool:
        """Whether its episodes can be continued from a saved state."""
        return self._resume_env != "reset" and hasattr(self._vector, "load_state_dict")

    def save(self) -> list[Any]:
        """The vector's own state, if it has one."""
        return [self._vector.state_dict()] if hasattr(self._vector, "state_dict") else []

    def restore(self, episodes: list[Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        if not self.can_restore:
            return "a VectorEnv is restored only through its own state_dict()"
        if len(episodes) != 1:
            return "the checkpoint holds no state_dict of this VectorEnv"
        self._vector.load_state_dict(episodes[0])
        return None

    def close(self) -> None:
        """Close the vector."""
        self._vector.close()

    def _row(self, value: Any, name: str, dtype: Any) -> np.ndarray:
        array = numbers(value, f"the {name}")
        if array.size != self.count:
            reason = f"it has shape {array.shape}, but there are {self.count} environments"
            raise MisfitError(array, f"the {name}", reason)
        return array.astype(dtype).reshape(self.count)

    def _obs(self, observation: Any, info: Info) -> Leaves:
        obs = {
            leaf.name: leaf.read_batch(leaf.find(observation), self.count)
            for leaf in self._layout.leaves
        }
        if self._resolution.looks_left:
            self._resolution.watch(observation)
        if self._action_masks is not None:
            obs[MASK] = self._masks((self._action_masks(), self._all))
        elif self._masked:
            obs[MASK] = self._masks(self._column(info, MASK_KEY))
        return obs

    def _masks(self, column: tuple[Any, np.ndarray] | None) -> np.ndarray:
        """Where an environment reports no mask, every action is legal."""
        masks = np.ones((self.count, self._mask_size), bool)
        if column is not None:
            given, present = column
            if _is_dense(given) and given.size == masks.size:
                masks[present] = given.reshape(masks.shape)[present]
            else:
                for env in np.flatnonzero(present).tolist():
                    own = in_order(_row_of(given, env), self.action_space)
                    masks[env] = flat_mask(own, self._mask_size, env)
        return masks

    def _final_obs(self, obs: Leaves, info: Info, ended: np.ndarray) -> Leaves:
        """The last observations of the episodes that the vector has already reset."""
        final_obs = {name: x.copy() for name, x in obs.items()}
        if self._masked:
            final_obs[MASK] = self._masks(self._column(final_info(info), MASK_KEY))
        keys = ["terminal_observation"] if self._is_older else FINAL_KEYS
        column = next(filter(None, (self._column(info, key) for key in keys)), None)
        if column is None and self._is_older:  # an agent is out, and the game goes on
            return final_obs
        if column is None:
            reason = "a VectorEnv that resets in the same step must give info['final_obs']"
            raise MisfitError("no final observation", "info", reason, int(ended.argmax()))
        given, present = column
        for leaf in self._layout.leaves:
            if _is_dense(given) or isinstance(given, dict):
                values = leaf.read_batch(leaf.find(given), self.count)
                final_obs[leaf.name][ended] = values[ended]
                continue
            for env in np.flatnonzero(ended & present).tolist():
                try:
                    final_obs[leaf.name][env] = leaf.read(given[env])
                except MisfitError as error:
                    error.env = env
                    raise
        return final_obs

    def _after_reset(self, last: Leaves, ended: np.ndarray) -> Leaves:
        """Reset the environments that ended, or note that the next step will."""
        obs = {name: x.copy() for name, x in last.items()}
        if self._resets_by_mask:
            first = self._obs(*self._vector.reset(options={"reset_mask": ended.copy()}))
            for name, x in obs.items():
                x[ended] = first[name][ended]
        else:
            self.resetting = ended
            if self._masked:
                obs[MASK][ended] = True
        return obs

    def _success(self, info: Info, ended: np.ndarray) -> np.ndarray:
        found = self._numbers(info, SUCCESS, ended)
        with contextlib.suppress(MisfitError):  # under the other name, text means something else
            found = np.where(np.isnan(found), self._numbers(info, SUCCESS_KEYS[1], ended), found)
        return found

    def _numbers(self, info: Info, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The values of one key from the step that was taken, with NaN where there are none."""
        values = self._absent
        for part in (info, final_info(info)):
            if (column := self._column(part, key)) is None:
                continue
            given, present = column
            if _is_dense(given):
                values = np.where(present, given.reshape(self.count, -1).mean(1), values)
            else:
                values = values.copy()
                for env in np.flatnonzero(present if rows is None else present & rows):
                    values[env] = info_number(given[env], key)
        return values

    def _column(self, info: Info, key: str) -> tuple[Any, np.ndarray] | None:
        """The values of one key by environment, and which of them are there."""
        if isinstance(info, dict):
            if info.get(key) is None:
                return None
            return info[key], np.asarray(info.get(f"_{key}", self._all), bool)
        given = [(one or {}).get(key) for one in info]
        present = np.array([value is not None for value in given])
        return (given, present) if present.any() else None


def final_info(info: Any) -> Any:
    """What a vector that resets in the same step reported for the step itself."""
    if isinstance(info, dict):
        return info.get("final_info", {})
    return [one.get("final_info") or {} for one in info]


def _row_of(values: Any, env: int) -> Any:
    """Gymnasium batches a dict in `info` as a dict of arrays."""
    if isinstance(values, dict):
        return {key: _row_of(part, env) for key, part in values.items()}
    return values[env]


def _is_dense(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def _mask_method(vector: Any) -> Any:
    if hasattr(vector, "action_masks"):
        return vector.action_masks
    listed = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
    if listed and all(vector.call("has_wrapper_attr", "action_masks")):
        return lambda: list(vector.call("action_masks"))
    return None
