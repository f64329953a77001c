"""Single environments that step together as a `Vector`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.backends.single_env import SingleEnv
from lightning_rl.envs.backends.step_buffers import StepBuffers
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.step import Step


class EnvGroup:
    """Environments that write into one set of buffers. A subclass says where they run."""

    def __init__(self, buffers: StepBuffers) -> None:
        self.buffers, self.count = buffers, buffers.count
        self.observation_space, self.action_space = buffers.observation_space, buffers.action_space
        self.resetting: np.ndarray | None = None

    def call(self, method: str, *columns: Sequence[Any] | np.ndarray) -> list[Any]:
        """Call a method of each `SingleEnv`, with that environment's entry of each column."""
        raise NotImplementedError

    def reset(self, seed: int) -> Leaves:
        """Start every environment anew, with seeds that count up from `seed`."""
        masked = self.call("reset", range(seed, seed + self.count))
        return self.buffers.first_obs(any(masked))

    def step(self, actions: np.ndarray) -> Step:
        """Step every environment."""
        raise NotImplementedError

    def ask(self, request: Request, only_first: bool) -> list[Any]:
        """Each environment's answer, or that of the first alone."""
        asked = 1 if only_first else self.count
        return self.call("ask", [request] * asked + [None] * (self.count - asked))[:asked]

    def save(self) -> list[Any]:
        """The state of each episode in progress."""
        return self.call("save")

    def restore(self, episodes: list[Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        if len(episodes) != self.count:
            return "the checkpoint holds no state of these environments"
        return next(filter(None, self.call("restore", episodes)), None)

    def close(self) -> None:
        """Close every environment."""
        self.call("close")


class InProcess(EnvGroup):
    """Environments that step one after the other in the trainer's own process."""

    def __init__(self, buffers: StepBuffers, envs: Sequence[SingleEnv]) -> None:
        super().__init__(buffers)
        self._envs = envs

    def call(self, method: str, *columns: Sequence[Any] | np.ndarray) -> list[Any]:
        return [getattr(env, method)(*row) for env, *row in zip(self._envs, *columns, strict=True)]

    def step(self, actions: np.ndarray) -> Step:
        actions = self.buffers.as_array(actions)
        for index, env in enumerate(self._envs):  # `call` would add a tenth to a CartPole step
            env.step(actions[index])
        return self.buffers.take()
