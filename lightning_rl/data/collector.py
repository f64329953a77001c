"""Stepping environments with a policy, and recording what happens."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_rl.clock import Clock
from lightning_rl.data.rollout import EpisodeTotals, Rollout
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.step import Step
from lightning_rl.envs.vector import Environments
from lightning_rl.optim.metrics import diverged
from lightning_rl.policy.player import Player
from lightning_rl.transfers import Array

Behavior = Callable[[Leaves, Array], Array]
"""Chooses actions from observations, and from which of them start an episode."""

_NO_ACTIONS = np.empty(0)


class Collector:
    """Holds the episodes in progress, and advances the clock as it steps them.

    Attributes:
        checks_actions: Stop at an action that is not finite, for a learner that reads its losses
            only later.
        acts_ahead: End each rollout by choosing the next one's first action. The environments then
            take that step while a GPU works on the updates in between.
    """

    checks_actions = acts_ahead = False
    _start: Array
    _returns: Array
    _chosen: Array | None
    _vector_steps: int

    def __init__(
        self,
        envs: Environments,
        player: Player,
        behavior: Behavior,
        ranks: int = 1,
        log_info: Sequence[str] = (),
        clock: Clock | None = None,
    ) -> None:
        self.envs, self.player, self.behavior = envs, player, behavior
        self.clock = clock or Clock()
        self.steps_per_vector_step = envs.count * ranks
        self._log_info = log_info
        self._clips_reward = bool(envs.env_config.atari and envs.env_config.atari["clip_reward"])
        self._forget_episodes()

    @property
    def steps(self) -> int:
        """The clock's count."""
        return self.clock.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.clock.steps = steps

    def collect(self, vector_steps: int) -> Rollout:
        """Step every environment `vector_steps` times."""
        envs, player, clock = self.envs, self.player, self.clock
        player.refresh()
        to_env, memory = player.policy.actions.to_env, player.policy.memory
        rollout = self._blank_rollout(vector_steps)
        actions, states = [], []
        for t in range(vector_steps):
            if memory is not None:
                states.append(np.stack(player.state or memory.blank(envs.count)))
            actions.append(action := self._choose() if self._chosen is None else self._chosen)
            self._chosen = None
            clock.steps += self.steps_per_vector_step
            step = envs.step(to_env(action), clock.steps)
            for name, x in step.obs.items():
                rollout.obs[name][t + 1] = x
            rollout.reward[t] = step.reward
            for key, values in step.info.items():
                rollout.logged[key][t] = values
            self._start = step.done
            self._returns += step.reward
            self._vector_steps += 1
            if step.any_ended:
                self._record_ends(rollout, t, step)
        if self.acts_ahead:
            self._chosen = self._choose()
        rollout.action = np.array(actions)
        if self._clips_reward:
            rollout.reward = np.sign(rollout.reward)
        if states:
            rollout.states = np.stack(states).transpose(0, 3, 1, 2, 4)
            rollout.states[rollout.start[:-1]] = 0
        return rollout

    def restart(self, seed: int) -> None:
        """Drop the episodes in progress, and start new ones."""
        self.envs.reset(seed, self.clock.steps)
        self._forget_episodes()

    @contextlib.contextmanager
    def lent(self, seed: int) -> Iterator[None]:
        """Let others use the environments. Then continue the episodes, or start new ones."""
        state = copy.deepcopy(self.envs.state_dict())
        yield
        if self.envs.restore(state):
            self.restart(seed)

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress."""
        return {
            "envs": self.envs.state_dict(),
            "start": self._start,
            "returns": self._returns,
            "lengths": self._vector_steps - self._began,
            "lstm": self.player.state,
            "chosen": self._chosen,
        }

    def restore(self, state: dict[str, Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        if reason := self.envs.restore(state["envs"]):
            return reason
        self._start, self._returns = state["start"], state["returns"]
        self._vector_steps, self._began = 0, -state["lengths"]
        self.player.state, self._chosen = state["lstm"], state.get("chosen")
        return None

    def _choose(self) -> Array:
        action = self.behavior(self.envs.obs, self._start)
        if self.checks_actions and not np.isfinite(action).all():
            raise diverged("The policy's action is not finite", self.clock.steps)
        return action

    def _forget_episodes(self) -> None:
        self._start = np.ones(self.envs.count, bool)
        self._returns = np.zeros(self.envs.count)
        self._vector_steps, self._began = 0, np.zeros(self.envs.count, np.int64)
        self.player.state = self._chosen = None

    def _blank_rollout(self, vector_steps: int) -> Rollout:
        """It holds the current observations, and says that no episode ends."""
        shape, obs = (vector_steps, self.envs.count), {}
        for name, x in self.envs.obs.items():
            obs[name] = np.empty((vector_steps + 1, *x.shape), x.dtype)
            obs[name][0] = x
        start = np.zeros((vector_steps + 1, self.envs.count), bool)
        start[0] = self._start
        terminated = np.zeros(shape, bool)
        logged = {key: np.empty(shape) for key in self._log_info}
        return Rollout(
            obs, start, _NO_ACTIONS, np.empty(shape), terminated, ~terminated, logged=logged
        )

    def _record_ends(self, rollout: Rollout, t: int, step: Step) -> None:
        done = step.done
        rollout.start[t + 1], rollout.valid[t] = done, step.valid
        rollout.terminated[t] = step.terminated | step.life_lost
        rows = done.nonzero()[0]
        for name, x in step.final_obs.items():
            rollout.final_obs[name][t][rows] = x.take(rows, 0)
        returns, lengths = self._returns.copy(), self._vector_steps - self._began
        totals = EpisodeTotals(self.clock.steps, done & step.valid, returns, lengths, step.success)
        rollout.totals.append(totals)
        self._returns[rows], self._began[rows] = 0.0, self._vector_steps
