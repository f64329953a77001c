"""Gymnasium's rescaling wrappers, as operations on tensors that export."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import RescaleObservation

from lightning_rl.envs.spaces import rebuild
from lightning_rl.envs.spec import EnvSpec


class Rescalings:
    """Those wrappers of a spec that no other separates from the policy.

    Attributes:
        steps: Those of the `observation` and of the `action`, in the order in which they apply.
        spaces: Of the `observation` and the `action` on the environment's side.
        outside: All other wrappers, innermost first, or None if the spec does not know them.
    """

    def __init__(self, spec: EnvSpec) -> None:
        frame = spec.observation_space
        frame = _one_frame(frame) if spec.frame_stack > 1 else frame
        self.spaces = {"observation": frame, "action": spec.action_space}
        self.steps: dict[str, list[Rescaling]] = {"observation": [], "action": []}
        outside: list[dict[str, Any]] = []
        for wrapper in reversed(spec.wrappers or ()):
            side = wrapper["changes"]
            is_behind_another = any(one["changes"] in (side, "anything") for one in outside)
            inner = rebuild(wrapper["space"]) if "space" in wrapper else None
            if inner is None or is_behind_another or np.dtype(inner.dtype).kind != "f":
                outside.insert(0, {key: wrapper[key] for key in ("name", "arguments", "changes")})
                continue
            self.steps[side].append(Rescaling(wrapper["name"], inner, self.spaces[side]))
            self.spaces[side] = inner
        self.steps["observation"].reverse()
        self.outside = None if spec.wrappers is None else outside

    def of(self, side: str, x: Any) -> Any:
        """Rescale a frame on its way to the policy, or an action on its way out."""
        for step in self.steps[side]:
            x = step(x)
        return x


class Rescaling:
    """One wrapper, between the spaces `inner` and `outer`. Arrays go through Gymnasium's code."""

    def __init__(self, name: str, inner: Any, outer: Any) -> None:
        env: gym.Env[Any, Any] = gym.Env()
        env.observation_space = env.action_space = inner
        self.clips = name == "ClipAction"
        if self.clips:
            self._in_numpy = gym.wrappers.ClipAction(env).func
            constants = (inner.low, inner.high)
        else:
            wrap = {"RescaleAction": gym.wrappers.RescaleAction}.get(name, RescaleObservation)
            self._in_numpy = wrap(env, outer.low, outer.high).func
            at_zero, at_one = (self._in_numpy(np.full(inner.shape, x)) for x in (0.0, 1.0))
            constants = (at_zero, at_one - at_zero)
        self._constants = [torch.tensor(x, dtype=torch.float32) for x in constants]

    def __call__(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return self._in_numpy(x)
        first, second = self._constants
        return torch.minimum(torch.maximum(x, first), second) if self.clips else first + second * x


def _one_frame(stacked: Any) -> spaces.Space[Any]:
    if isinstance(stacked, spaces.Dict):
        return spaces.Dict([(key, _one_frame(part)) for key, part in stacked.items()])
    if isinstance(stacked, spaces.Tuple):
        return spaces.Tuple(map(_one_frame, stacked.spaces))
    if isinstance(stacked, spaces.MultiDiscrete):  # as a stack of Discrete frames is
        return spaces.Discrete(stacked.nvec[0], start=stacked.start[0])
    return spaces.Box(stacked.low[0], stacked.high[0], stacked.shape[1:], stacked.dtype)
