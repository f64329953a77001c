"""The whole way from one step's raw observation to the environment's action, as one module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.deploy.rescalings import Rescalings
from lightning_rl.envs.spaces import MASK, Layout, describe
from lightning_rl.policy.policy import Policy

_MASK, _STARTED = "action_mask", "state_started"


class Deployed(nn.Module):
    """The deterministic policy, with its frame stack and its rescaling wrappers.

    Attributes:
        inputs: The names of `forward`'s arguments: the observation, the mask, and the state.
        outputs: The names of its results: the action, and the next state.
        outside: The wrappers that it cannot hold, innermost first, or None if they are unknown.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.rescalings = policy, Rescalings(policy.spec)
        self.outside, self.depth = self.rescalings.outside, policy.spec.frame_stack
        self.takes_mask = policy.spec.masked and policy.observed_mask is None
        self.leaves = Layout(policy.spec.actor_space).leaves
        self.parts = Layout(policy.action_space).leaves
        self._stacks = {x.name: f"state_frames{f'.{x.name}' * bool(x.path)}" for x in self.leaves}
        padding = policy.spec.padding
        self._padding = padding and {name: torch.tensor(x).float() for name, x in padding.items()}
        self.states = list(self.blank_state(1))
        actions = [f"action.{part.name}" if part.path else "action" for part in self.parts]
        self.outputs = [*actions, *(f"next_{name}" for name in self.states)]
        extras = [*[_MASK] * self.takes_mask, *self.states]
        taken = {*extras, *self.outputs}
        self.inputs = [f"obs.{x.name}" if x.name in taken else x.name for x in self.leaves] + extras

    def blank_state(self, count: int) -> dict[str, Tensor]:
        """The zeros that start an episode, under their names as inputs."""
        state: dict[str, Tensor] = {}
        if memory := self.policy.memory:
            parts = memory.parts(torch.zeros(count, memory.state_size))
            state |= {f"state_{name}": x.contiguous() for name, x in parts.items()}
        if self.depth > 1:
            for leaf in self.leaves:
                state[self._stacks[leaf.name]] = torch.zeros(count, self.depth - 1, *leaf.shape[1:])
            state[_STARTED] = torch.zeros(count, 1)
        return state

    def batch_axis(self, name: str) -> int:
        """The free axis of an input."""
        if name not in self.states:
            return 0
        one, two = (self.blank_state(count)[name].shape for count in (1, 2))
        return int(np.argmax(np.not_equal(one, two)))

    def describe(self) -> dict[str, Any]:
        """What a user of the file must know besides its inputs and outputs."""
        own = {f"{side}_space": describe(x) for side, x in self.rescalings.spaces.items()}
        return {**own, "wrappers": self.outside}

    def forward(self, *inputs: Tensor) -> Any:
        policy, memory = self.policy, self.policy.memory
        obs = {leaf.name: x for leaf, x in zip(self.leaves, inputs, strict=False)}
        obs = {name: self.rescalings.of("observation", x) for name, x in obs.items()}
        state = dict(zip(self.states, inputs[len(inputs) - len(self.states) :], strict=True))
        if self.depth > 1:
            obs = {name: self._stacked(name, x, state) for name, x in obs.items()}
            state[_STARTED] = torch.ones_like(state[_STARTED])
        if self.takes_mask:
            obs[MASK] = inputs[len(self.leaves)]
        elif policy.observed_mask is not None:
            obs[MASK] = policy.observed_mask.read(obs)
        if memory is None:
            unscaled = policy.act(obs)[0]
        else:
            own = [name for name in state if name not in (_STARTED, *self._stacks.values())]
            unscaled, after = policy.act(obs, memory.joined([state[name] for name in own]))
            state |= dict(zip(own, memory.parts(after).values(), strict=True))
        action = self.rescalings.of("action", policy.actions.to_env(unscaled))
        outputs = (*(part.find(action) for part in self.parts), *state.values())
        return outputs if len(outputs) > 1 else outputs[0]

    def _stacked(self, name: str, frame: Tensor, state: dict[str, Tensor]) -> Tensor:
        """A leaf's stack, with `frame` as the newest. Its part of `state` moves on."""
        newest, earlier = frame[:, None].float(), state[self._stacks[name]]
        started = (state[_STARTED] > 0).reshape(-1, *[1] * (earlier.ndim - 1))
        earlier = torch.where(started, earlier, self._padding[name] if self._padding else newest)
        stack = torch.cat([earlier, newest], 1)
        state[self._stacks[name]] = stack[:, 1:]
        return stack.to(frame.dtype)
