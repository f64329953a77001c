"""Keeping the steps of an evaluation's episodes."""

from typing import Any, NamedTuple

import numpy as np

from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Layout, Leaves, nest
from lightning_rl.envs.step import Step
from lightning_rl.transfers import download


class Trajectory(NamedTuple):
    """One episode, in the environment's own units, and nested like its spaces.

    Attributes:
        observations: `[steps + 1, ...]`, single frames from the first to the final one.
        actions: `[steps, ...]`.
        rewards: `[steps]`.
        terminated: Whether it ended for another reason than a limit on its length.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool


class Tape:
    """The steps of one episode in each environment."""

    def __init__(self, envs: Environments) -> None:
        self._envs, self._stacked = envs, envs.env_config.frame_stack > 1
        self._parts = Layout(envs.action_space).leaves
        self._obs: list[Leaves] = []
        self._actions: list[Leaves] = []
        self._rewards: list[np.ndarray] = []
        self._terminated: list[np.ndarray] = []

    def add(self, obs: Leaves, action: Any, step: Step) -> None:
        """Note one step of them all."""
        if not self._obs:
            self._obs.append(self._frames(obs))
        following = self._frames(step.obs)
        if step.any_ended:
            done = download(step.done)
            for name, x in self._frames(step.final_obs).items():
                following[name][done] = x[done]
        self._obs.append(following)
        self._actions.append({p.name: download(p.find(action)).copy() for p in self._parts})
        self._rewards.append(download(step.reward).astype(np.float64))
        self._terminated.append(download(step.terminated).copy())

    def trajectory(self, env: int, length: int) -> Trajectory:
        """One environment's episode."""
        obs, action, *rest = self.leaves(env, length)
        spaces = (self._envs.vector.observation_space, self._envs.action_space)
        return Trajectory._make(
            [*map(nest, spaces, (iter(obs.values()), iter(action.values()))), *rest]
        )

    def leaves(self, env: int, length: int) -> tuple[Leaves, Leaves, np.ndarray, bool]:
        """The same by leaf, with any action masks among the observations."""
        obs, action = (
            {name: np.stack([row[name][env] for row in rows]) for name in rows[0]}
            for rows in (self._obs[: length + 1], self._actions[:length])
        )
        reward = np.array([row[env] for row in self._rewards[:length]])
        return obs, action, reward, bool(self._terminated[length - 1][env])

    def _frames(self, obs: Leaves) -> Leaves:
        return {
            name: download(x[:, -1] if self._stacked and name != MASK else x).copy()
            for name, x in obs.items()
        }
