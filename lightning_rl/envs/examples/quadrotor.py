"""A tensor environment: any number of planar quadrotors, on any device."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

GRAVITY = 9.81
SECONDS = 0.04
"""The length of a step."""

_START = (1.0, 1.0, 0.5, 0.5, 0.5, 0.5)
_WALL, _GOAL = 2.0, 0.2
_TURN = 20.0  # rad/s^2 for each unit by which the rotors' commands differ
_DRAG, _ANGULAR_DRAG = 0.5, 3.0


class Quadrotor(VectorEnv[Tensor, Tensor, Tensor]):
    """Fly to the origin and hover there, by the thrust of a left and a right rotor.

    An action of 0 holds the craft's weight, and -1 stops a rotor. The reward is up to 1 for a step,
    and falls with the distance. An episode ends 2 m from the origin, or after `max_steps`. It is a
    success if it ends within 0.2 m.

    Args:
        num_envs: How many fly at once.
        device: Where the tensors lie.
        max_steps: The time limit.

    Attributes:
        state: `[env, 6]`: x, height and tilt, and then the speed of each.
    """

    def __init__(self, num_envs: int, device: str = "cpu", max_steps: int = 100) -> None:
        self.num_envs, self.max_steps = num_envs, max_steps
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (7,))
        self.single_action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(device)
        self.spread = torch.tensor(_START, device=device)
        self.state = torch.zeros(num_envs, 6, device=device)
        self.age = torch.zeros(num_envs, dtype=torch.long, device=device)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.age = self._starts(), torch.zeros_like(self.age)
        return self._observe(), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        left, right = actions.unbind(1)
        position, speed = self.state.split(3, 1)
        tilt, lift = position[:, 2], GRAVITY * (1 + (left + right) / 2)
        acceleration = [
            -lift * tilt.sin() - _DRAG * speed[:, 0],
            lift * tilt.cos() - GRAVITY - _DRAG * speed[:, 1],
            _TURN * (right - left) - _ANGULAR_DRAG * speed[:, 2],
        ]
        speed = speed + SECONDS * torch.stack(acceleration, 1)
        self.state, self.age = torch.cat([position + SECONDS * speed, speed], 1), self.age + 1
        distance = self.state[:, :2].norm(dim=1)
        terminated, truncated = distance > _WALL, self.age >= self.max_steps
        info = {"final_obs": self._observe(), "distance": distance, "is_success": distance < _GOAL}
        # Every row gets a new start, and `where` keeps those that need one: the host never asks.
        done = terminated | truncated
        self.state = torch.where(done[:, None], self._starts(), self.state)
        self.age = self.age.masked_fill(done, 0)
        return self._observe(), (-2 * distance).exp(), terminated, truncated, info

    def state_dict(self) -> dict[str, Tensor]:
        """With this, a resume is exact, and an evaluation leaves training's episodes alone."""
        return {"state": self.state, "age": self.age, "generator": self.generator.get_state()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        """Undo `state_dict`. A checkpoint's tensors come on the CPU."""
        self.state, self.age = saved["state"].to(self.state), saved["age"].to(self.age)
        self.generator.set_state(saved["generator"])

    def _starts(self) -> Tensor:
        return self.spread * torch.empty_like(self.state).uniform_(-1, 1, generator=self.generator)

    def _observe(self) -> Tensor:
        place, tilt, speed = self.state.split([2, 1, 3], 1)
        return torch.cat([place, tilt.sin(), tilt.cos(), speed], 1)
