"""One policy's transitions, in a lane for each agent of each game.

A lane's time is its agent's own: a transition runs from a move to that agent's next turn, or to
its end, with all the reward in between.
"""

from typing import Any

import numpy as np

from lightning_rl.envs.spaces import Leaves
from lightning_rl.experience.rollout import Rollout
from lightning_rl.transfers import blank_rows

LONGEST = 1_000
"""The moves after which an unfinished episode goes to a replay, as if a time limit had cut it."""


class Lanes:
    """Its arrays are those of a `Rollout`. Each lane is filled up to its own `count`.

    Args:
        obs: Valid observations, one for each lane.
        action: Likewise.
        length: The most steps in a rollout, or None to give whole episodes, as a replay needs.

    Attributes:
        waiting: True where the move at `count` has been made, and its outcome is not yet known.
    """

    def __init__(self, obs: Leaves, action: np.ndarray, length: int | None) -> None:
        self._blank, self._whole, self.length = (obs, action), length is None, length or LONGEST
        self.count, self.waiting = np.zeros(len(action), np.int64), np.zeros(len(action), bool)
        self._episodes: list[list[Any]] = []
        self._renew()

    def arrive(self, lanes: np.ndarray, obs: Leaves) -> None:
        """It is these agents' turn, and they see `obs`."""
        self.count[lanes] += (moved := self.waiting[lanes])
        at = self.count[lanes]
        self.start[at, lanes] &= ~moved
        self.waiting[lanes] = False
        for name, x in obs.items():
            self.obs[name][at, lanes] = x
        for lane in lanes[at == LONGEST].tolist() if self._whole else ():
            following = {name: x[LONGEST, lane] for name, x in self.obs.items()}
            self._close(lane, following, False)
            for name, x in following.items():
                self.obs[name][0, lane] = x

    def move(self, lanes: np.ndarray, action: np.ndarray) -> None:
        """They have acted."""
        at = self.count[lanes]
        self.action[at, lanes], self.reward[at, lanes], self.waiting[lanes] = action, 0, True

    def pay(self, reward: np.ndarray) -> None:
        """Add each lane's reward to its latest move."""
        self.reward[self.count, np.arange(len(reward))] += reward * self.waiting

    def end(self, lanes: np.ndarray, obs: Leaves, terminated: np.ndarray) -> None:
        """These agents, which are all `waiting`, are out."""
        at = self.count[lanes]
        self.count[lanes], self.waiting[lanes] = at + 1, False
        if self._whole:
            for i, lane in enumerate(lanes.tolist()):
                self._close(lane, {name: x[i] for name, x in obs.items()}, terminated[i])
            return
        self.terminated[at, lanes] = terminated
        for name, x in obs.items():
            self.final_obs[name][at, lanes] = x

    def take(self, game_steps: int, state: np.ndarray | None) -> Rollout:
        """The finished transitions. `state` is the memory's before each lane's first."""
        return self._end_to_end(game_steps) if self._whole else self._padded(game_steps, state)

    def state_dict(self) -> dict[str, Any]:
        """What is unfinished, after `take`."""
        used = self.count.max() + 1
        columns = [x[:used].copy() for x in self._columns()]
        return {"columns": columns, "count": self.count, "waiting": self.waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self.count, self.waiting = state["count"], state["waiting"]
        for column, saved in zip(self._columns(), state["columns"], strict=True):
            column[: len(saved)] = saved

    def _columns(self) -> list[np.ndarray]:
        return [self.start, self.action, self.reward, *self.obs.values()]

    def _renew(self) -> None:
        (obs, action), size = self._blank, self.length + 1
        self.obs, self.final_obs = (
            {n: blank_rows(x, size) for n, x in obs.items()} for _ in range(2)
        )
        for name in () if self._whole else obs:  # what pads a lane must be a valid observation
            self.obs[name][:] = obs[name]
        self.action, self.reward = blank_rows(action, size), np.zeros((size, len(action)))
        self.start, self.terminated = (
            np.ones_like(self.reward, bool),
            np.ones_like(self.reward, bool),
        )

    def _padded(self, game_steps: int, state: np.ndarray | None) -> Rollout:
        """A lane that ends early ends as at a time limit, so its last step has the right value."""
        count, lanes, old = self.count, np.arange(len(self.count)), self._columns()
        obs, final_obs, start, terminated = self.obs, self.final_obs, self.start, self.terminated
        action, reward = self.action, self.reward
        self._renew()
        for new, column in zip(self._columns(), old, strict=True):
            new[0] = column[count, lanes]
        self.count, valid = np.zeros_like(count), np.arange(self.length)[:, None] < count
        cut = lanes[(count > 0) & (count < self.length) & ~start[count, lanes]]
        terminated = np.where(start[1:], terminated[:-1], False) | ~valid
        start[count[cut], cut] = True
        for name, x in obs.items():
            final_obs[name][count[cut] - 1, cut] = x[count[cut], cut]
        final_obs = {name: x[:-1] for name, x in final_obs.items()}
        steps = (obs, start, action[:-1], reward[:-1] * valid, terminated, valid, final_obs, state)
        return Rollout(*steps, game_steps=game_steps)

    def _close(self, lane: int, final: Leaves, terminated: bool) -> None:
        steps = slice(self.count[lane])
        obs = {name: x[steps, lane].copy() for name, x in self.obs.items()}
        numbers = (self.action[steps, lane].copy(), self.reward[steps, lane].copy())
        self._episodes.append(
            [obs, *numbers, {n: np.copy(x) for n, x in final.items()}, terminated]
        )
        self.count[lane] = 0

    def _end_to_end(self, game_steps: int) -> Rollout:
        """The finished episodes, as the steps of one environment."""
        (blank, no_action), episodes, self._episodes = self._blank, self._episodes, []
        ends = np.cumsum([len(one[2]) for one in episodes], dtype=np.int64)
        obs = {
            n: np.concatenate([*(one[0][n] for one in episodes), x[:1]])[:, None]
            for n, x in blank.items()
        }
        action = np.concatenate([no_action[:0], *(one[1] for one in episodes)])[:, None]
        reward = np.concatenate([np.zeros(0), *(one[2] for one in episodes)])[:, None]
        start, terminated = np.zeros((len(reward) + 1, 1), bool), np.zeros(reward.shape, bool)
        start[0], start[ends], terminated[ends - 1, 0] = True, True, [one[4] for one in episodes]
        final_obs = {name: np.zeros_like(x[1:]) for name, x in obs.items()}
        for end, one in zip(ends, episodes, strict=True):
            for name, x in one[3].items():
                final_obs[name][end - 1, 0] = x
        steps = (obs, start, action, reward, terminated, np.ones_like(terminated), final_obs)
        return Rollout(*steps, game_steps=game_steps)
