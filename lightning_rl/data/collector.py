"""Stepping environments with a policy, and recording what happens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_rl.clock import Clock
from lightning_rl.data.rollout import Episode, Rollout
from lightning_rl.envs.atari import LIFE_LOST
from lightning_rl.envs.member import SUCCESS_KEY
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.vector import Environments, Step, info_values
from lightning_rl.policy.player import Player

Behavior = Callable[[Leaves, np.ndarray], np.ndarray]
"""Chooses actions from observations, and from which of them start an episode."""


class Collector:
    """Holds the episodes in progress, and advances the clock as it steps them."""

    _start: np.ndarray
    _returns: np.ndarray
    _calls: int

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
        self.steps_per_call = envs.count * ranks
        self._log_info = log_info
        self._clips_reward = bool(envs.recipe.atari and envs.recipe.atari["clip_reward"])
        self._forget_episodes()

    @property
    def steps(self) -> int:
        """The clock's count."""
        return self.clock.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.clock.steps = steps

    def collect(self, calls: int) -> Rollout:
        """Step every environment `calls` times."""
        envs, player = self.envs, self.player
        player.refresh()
        to_env, memory = player.policy.actions.to_env, player.policy.memory
        observations, starts = [envs.obs], [self._start]
        actions, states, steps = [], [], []
        for _ in range(calls):
            if memory is not None:
                states.append(np.stack(player.state or memory.blank(envs.count)))
            actions.append(self.behavior(observations[-1], starts[-1]))
            self.clock.steps += self.steps_per_call
            steps.append(step := envs.step(to_env(actions[-1]), self.clock.steps))
            observations.append(step.obs)
            starts.append(step.done)
        self._start = starts[-1]
        rollout = Rollout(
            obs={name: np.array([obs[name] for obs in observations]) for name in envs.obs},
            start=np.array(starts),
            action=np.array(actions),
            reward=np.array([step.reward for step in steps]),
            terminated=np.array([step.terminated for step in steps]),
            valid=np.ones((calls, envs.count), bool),
        )
        for t, step in enumerate(steps):
            self._returns += step.reward
            self._calls += 1
            if step.info or step.finals:
                self._note_events(
                    rollout, t, step, self.clock.steps - (calls - 1 - t) * self.steps_per_call
                )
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

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress."""
        return {
            "envs": self.envs.state_dict(),
            "start": self._start,
            "returns": self._returns,
            "lengths": self._calls - self._began,
            "lstm": self.player.state,
        }

    def restore(self, state: dict[str, Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        if reason := self.envs.restore(state["envs"]):
            return reason
        self._start, self._returns = state["start"], state["returns"]
        self._calls, self._began = 0, -state["lengths"]
        self.player.state = state["lstm"]
        return None

    def _forget_episodes(self) -> None:
        self._start = np.ones(self.envs.count, bool)
        self._returns = np.zeros(self.envs.count)
        self._calls, self._began = 0, np.zeros(self.envs.count, np.int64)
        self.player.state = None

    def _note_events(self, rollout: Rollout, t: int, step: Step, count: int) -> None:
        if step.skipped is not None:
            rollout.valid[t] = ~step.skipped
        for index in info_values(step.info, LIFE_LOST):
            rollout.terminated[t, index] = True
        for key in self._log_info:
            values = info_values(step.info, key).items()
            rollout.info[key].extend(value for index, value in values if rollout.valid[t, index])
        successes = info_values(step.info, SUCCESS_KEY) if step.finals else {}
        for index, final in sorted(step.finals.items()):
            rollout.finals[t, index] = final
            if rollout.valid[t, index]:
                total, length = float(self._returns[index]), int(self._calls - self._began[index])
                rollout.episodes.append(Episode(count, total, length, successes.get(index)))
            self._returns[index], self._began[index] = 0.0, self._calls
