"""Stepping environments with a policy, and recording what happens."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.envs.atari import LIFE_LOST
from lightning_rl.envs.member import SUCCESS_KEY
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.vector import Environments, Step, info_values
from lightning_rl.policy.player import Player

Behavior = Callable[[Leaves, np.ndarray], np.ndarray]
"""Chooses actions from observations, and from which of them start an episode."""


class Episode(NamedTuple):
    """A finished episode. Its reward is raw."""

    step: int
    reward: float
    length: int
    success: float | None


@dataclass
class Rollout:
    """Consecutive steps of every environment: one batch of the training loop.

    Attributes:
        obs: Raw leaves, `[time + 1, env, ...]`. After an episode ends, the next one's first.
        start: `[time + 1, env]`, true where `obs` is the first of an episode.
        action: `[time, env, size]`, as the network gives it, before scaling.
        reward: `[time, env]`, not normalized, and clipped only on Atari.
        terminated: `[time, env]`, true where no value follows. A time limit is not such an end.
        valid: `[time, env]`, false for a call that a next-step autoreset spent on resetting.
        finals: The true last observation of each episode that ended, by `(time, env)`.
        states: `[time, env, 2, layer, size]`, the LSTM state from which each action was chosen.
        episodes: Those that finished.
        info: The values seen of each key in `data.log_info`.
    """

    obs: Leaves
    start: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    finals: dict[tuple[int, int], Leaves] = field(default_factory=dict)
    states: np.ndarray | None = None
    episodes: list[Episode] = field(default_factory=list)
    info: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def done(self) -> np.ndarray:
        """`[time, env]`, true where the episode ended, for either reason."""
        return self.start[1:]

    def final_observations(self, where: np.ndarray) -> Leaves:
        """`finals` as a batch, for the episode ends that a `[time, env]` mask picks."""
        finals = [self.finals[t, env] for t, env in np.argwhere(where).tolist()]
        return {name: np.array([final[name] for final in finals]) for name in self.obs}


class Collector:
    """Holds the episodes in progress, and the count of steps over all environments and ranks."""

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
    ) -> None:
        self.envs, self.player, self.behavior = envs, player, behavior
        self.steps = 0
        self.steps_per_call = envs.count * ranks
        self._log_info = log_info
        self._clips_reward = bool(envs.recipe.atari and envs.recipe.atari["clip_reward"])
        self._forget_episodes()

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
            self.steps += self.steps_per_call
            steps.append(step := envs.step(to_env(actions[-1]), self.steps))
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
                    rollout, t, step, self.steps - (calls - 1 - t) * self.steps_per_call
                )
        if self._clips_reward:
            rollout.reward = np.sign(rollout.reward)
        if states:
            rollout.states = np.stack(states).transpose(0, 3, 1, 2, 4)
            rollout.states[rollout.start[:-1]] = 0
        return rollout

    def restart(self, seed: int) -> None:
        """Drop the episodes in progress, and start new ones."""
        self.envs.reset(seed, self.steps)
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
