"""Putting one environment back in the middle of its episode."""

import copy
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from lightning_rl.envs.attributes import Attribute, Request, answer, may_restore
from lightning_rl.envs.chain import innermost
from lightning_rl.envs.spaces import Layout

MAX_REPLAYED_ACTIONS = 200_000
"""Bounds the memory and the resume time of an episode that never ends."""

_SIMULATORS: tuple[str, ...] = (
    "gymnasium.envs.",
    "ale_py.",
    "pettingzoo.",
    "mpe2.",
    "shimmy.openspiel",
)
_SIMULATORS += ("lightning_rl.envs.examples.kuhn_poker",)


class CannotRestoreError(Exception):
    """The episode cannot be continued, for the reason given."""


class Restorer:
    """For an environment that can only start a new episode."""

    def __init__(self, env: gym.Env[Any, Any], reason: str = "") -> None:
        self.env = env
        self.reason = reason
        self._wrappers = _layers(env)[:-1]

    def before_reset(self, seed: int | None) -> None:
        """Note what is needed to repeat the coming reset."""

    def before_step(self, action: Any) -> None:
        """Note what is needed to repeat the coming step."""

    def before_set(self, name: str, value: Any) -> None:
        """Note what is needed to repeat the coming change of an attribute."""

    def save(self, observation: Any) -> dict[str, Any]:
        """The state, given the current observation."""
        return {"method": "reset", "wrappers": _saved(self._wrappers)}

    def restore(self, state: dict[str, Any]) -> Any:
        """Return to the saved state and give its observation."""
        for wrapper in self._wrappers:
            if isinstance(wrapper, gym.wrappers.RecordVideo):
                # The launch's own reset began a clip that would replace the run's first video.
                wrapper.recording, wrapper.recorded_frames = False, []
        try:
            return self._continue(state)
        finally:  # a new episode, too, needs what wrappers carry between episodes
            if "wrappers" in state:
                _load(self._wrappers, state["wrappers"])

    def _continue(self, state: dict[str, Any]) -> Any:
        raise CannotRestoreError(self.reason)


class OwnState(Restorer):
    """Through the environment's `state_dict`, and the plain attributes of the wrappers above it."""

    def save(self, observation: Any) -> dict[str, Any]:
        generator = _generator_state(self.env)
        return {"method": "state_dict", "layers": _saved(_layers(self.env)), "generator": generator}

    def _continue(self, state: dict[str, Any]) -> Any:
        if state["method"] != "state_dict":
            raise CannotRestoreError("the checkpoint holds no state_dict of this environment")
        _set_generator_state(self.env, state["generator"])
        _load(_layers(self.env), state["layers"])
        return None


class ActionReplay(Restorer):
    """By repeating the reset and the actions since. Pickling a simulator loses its state."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._emulator = getattr(env.unwrapped, "ale", None)
        self._origin: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._changes: list[tuple[int, str, Any, Any]] = []
        self._remembering = [wrapper for wrapper in self._wrappers if _may_remember(wrapper)]

    def before_reset(self, seed: int | None) -> None:
        self._actions, self._changes = [], []
        self._origin = {"seed": seed}
        if self._remembering:
            self._origin["wrappers"] = _saved(self._remembering)
        if seed is None:
            self._origin["generator"] = _generator_state(self.env)
            if self._emulator is not None:
                self._origin["emulator"] = self._emulator.cloneState(include_rng=True).serialize()

    def before_step(self, action: Any) -> None:
        if len(self._actions) <= MAX_REPLAYED_ACTIONS:
            self._actions.append(action)

    def before_set(self, name: str, value: Any) -> None:
        change = (len(self._actions), name, Attribute(self.env, name).get(), value)
        if len(self._actions) <= MAX_REPLAYED_ACTIONS and is_plain(change):
            self._changes.append(copy.deepcopy(change))

    def save(self, observation: Any) -> dict[str, Any]:
        if len(self._actions) > MAX_REPLAYED_ACTIONS:
            return super().save(observation)
        return {
            **super().save(observation),
            "method": "replay",
            "origin": self._origin,
            "actions": np.array(self._actions),
            "changes": list(self._changes),
            "observation": Layout(self.env.observation_space).split(observation),
        }

    def _continue(self, state: dict[str, Any]) -> Any:
        if state["method"] != "replay":
            raise CannotRestoreError("the checkpoint does not hold the episode's actions")
        origin = state["origin"]
        if "generator" in origin:
            _set_generator_state(self.env, origin["generator"])
        if "emulator" in origin and self._emulator is not None:
            from ale_py import ALEState

            self._emulator.restoreState(ALEState(origin["emulator"]))
        if "wrappers" in origin:
            _load(self._remembering, origin["wrappers"])
        changes = state.get("changes", [])
        observation = self._repeat(origin["seed"], state["actions"], deque(changes))
        leaves = Layout(self.env.observation_space).split(observation)
        if not all(np.array_equal(leaves[k], saved) for k, saved in state["observation"].items()):
            raise CannotRestoreError("replaying its actions led to another observation")
        self._origin, self._actions, self._changes = origin, list(state["actions"]), list(changes)
        return observation

    def _repeat(self, seed: int | None, actions: Any, changes: deque[Any]) -> Any:
        """Attributes go back to their values at the reset, and change where they did."""
        for _, name, before, _ in reversed(changes):
            answer(self.env, Request("restore", name, (before,)))
        try:
            observation, _ = self.env.reset(seed=seed)
            for index, action in enumerate(actions):
                while changes and changes[0][0] == index:
                    _, name, _, value = changes.popleft()
                    answer(self.env, Request("restore", name, (value,)))
                observation, _, terminated, truncated, _ = self.env.step(action.copy())
                if terminated or truncated:
                    raise CannotRestoreError("replaying its actions ended the episode early")
        finally:
            for _, name, _, value in changes:
                answer(self.env, Request("restore", name, (value,)))
        return observation


def choose_restorer(env: gym.Env[Any, Any], resume_env: str | None) -> Restorer:
    """Replay is the default only for known simulators, because it would move a real robot."""
    if resume_env == "reset":
        return Restorer(env, "data.resume_env is reset")
    if saves_itself(env.unwrapped):
        return OwnState(env)
    if type(innermost(env)).__module__.startswith(_SIMULATORS) or resume_env == "replay":
        return ActionReplay(env)
    return Restorer(
        env,
        "the environment has no state_dict(). Add state_dict() and load_state_dict(), or set "
        "data.resume_env: replay if it is a deterministic simulator",
    )


def _generator_state(env: gym.Env[Any, Any]) -> Any:
    """Older code, and dm_control, keep a `RandomState` where Gymnasium has a `Generator`."""
    rng: Any = env.unwrapped.np_random
    is_older = isinstance(rng, np.random.RandomState)
    return rng.get_state(legacy=False) if is_older else rng.bit_generator.state


def _set_generator_state(env: gym.Env[Any, Any], state: Any) -> None:
    rng: Any = env.unwrapped.np_random
    if isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    else:
        rng.bit_generator.state = state


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _may_remember(wrapper: Any) -> bool:
    """False for those that a reset is known to clear, which spares each reset a copy of them."""
    stock = (gym.wrappers.TimeLimit, gym.wrappers.AtariPreprocessing)
    return type(wrapper) not in stock and not type(wrapper).__module__.startswith("lightning_rl.")


def _saved(layers: list[Any]) -> list[Any]:
    return copy.deepcopy(
        [x.state_dict() if saves_itself(x) else _plain_attributes(x) for x in layers]
    )


def _load(layers: list[Any], states: list[Any]) -> None:
    if len(layers) != len(states):
        raise CannotRestoreError("its wrappers have changed")
    for layer, saved in zip(reversed(layers), reversed(states), strict=True):
        if saves_itself(layer):
            layer.load_state_dict(saved)
            continue
        for name, value in saved.items():
            if isinstance(getattr(layer, name, None), RunningMeanStd):
                vars(getattr(layer, name)).update(value)
            elif name in vars(layer) and may_restore(layer, name, value):
                setattr(layer, name, value)


def saves_itself(layer: Any) -> bool:
    """Whether an environment or a wrapper has `state_dict` and `load_state_dict` of its own."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _plain_attributes(layer: Any) -> dict[str, Any]:
    """Counters, buffers and running statistics, such as a time limit's elapsed steps."""
    return {
        name: vars(value) if isinstance(value, RunningMeanStd) else value
        for name, value in vars(layer).items()
        if isinstance(value, RunningMeanStd) or is_plain(value)
    }


def is_plain(value: Any) -> bool:
    """Whether a value is only numbers, text and arrays, in lists and dicts."""
    if type(value) in (list, tuple, deque):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, (*value, *value.values())))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)
