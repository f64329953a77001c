"""One replay for every off-policy algorithm.

Row `t` holds one call of the vector environment: the newest frame of each observation, and what
followed. Stacks, next observations and n-step returns are put together when sampling, so each
frame is stored once. Only the last observation of an episode has no row; it is kept aside, under
the row that starts the next episode. A row never changes once the next one exists.
"""

from typing import Any, NamedTuple

import numpy as np

from lightning_rl.data.finals import FinalObservations
from lightning_rl.data.priorities import Priorities
from lightning_rl.data.rollout import Rollout
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.errors import InputError, RunError
from lightning_rl.functional import n_step_returns
from lightning_rl.limits import usable_memory

_MAX_AGE = 2**15 - 2


class Sample(NamedTuple):
    """Raw transitions, `[batch, ...]`. `discount` is 0 after termination."""

    obs: Leaves
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    next_obs: Leaves
    weight: np.ndarray | None
    slots: np.ndarray


class Replay:
    """The last `size` transitions, in arrays `[row, env, ...]` that are allocated once.

    Args:
        size: The capacity, in steps.
        obs: A batch of observations, one for each environment.
        action: A batch of actions.
        depth: How many frames one observation stacks.
        alpha: The exponent of priorities, or None to sample uniformly.
    """

    def __init__(
        self, size: int, obs: Leaves, action: np.ndarray, depth: int = 1, alpha: float | None = None
    ) -> None:
        self.envs, self.depth = len(action), depth
        self.capacity = max(1, size // self.envs)
        self.length = self.capacity + depth  # with the oldest stack's frames, and the open row
        self.first = self.head = 0
        self._stacked = [name for name in obs if depth > 1 and name != MASK]
        self.frames = {name: self._column(x) for name, x in self._newest(obs, 1).items()}
        self.age = self._column(np.zeros(self.envs, np.int16))
        self.action = self._column(action)
        self.reward = self._column(np.zeros(self.envs, np.float32))
        self.terminated = self._column(np.zeros(self.envs, bool))
        self.valid = self._column(np.zeros(self.envs, bool))
        self.finals = FinalObservations(self.frames, self.capacity * self.envs, self._require_room)
        self.priorities = None if alpha is None else Priorities(self.length * self.envs, alpha)
        self.has_skips = False
        self._step_bytes = self.bytes_per_step(obs, action, depth, alpha is not None)

    def __len__(self) -> int:
        return (self.head - self.first) * self.envs

    @staticmethod
    def bytes_per_step(obs: Leaves, action: np.ndarray, depth: int, prioritized: bool) -> int:
        """The memory that one transition takes, with its share of the final observations."""
        frames = sum(x[0].nbytes // (1 if name == MASK else depth) for name, x in obs.items())
        rest = action[0].nbytes + 8 + prioritized * Priorities.BYTES_PER_SLOT
        return int(frames + FinalObservations.bytes_per_step(frames) + rest)

    def add(self, rollout: Rollout) -> None:
        """Append a rollout. If it starts all its episodes anew, those in progress are cut."""
        frames = self._newest(rollout.obs, 2)
        if self.head == 0 or all(rollout.start[0].tolist()):
            self._restart({name: x[0] for name, x in frames.items()})
        if not rollout.valid.all():
            self.has_skips = True
        for t in range(len(rollout.reward)):
            row, following = self.head % self.length, (self.head + 1) % self.length
            self.action[row], self.reward[row] = rollout.action[t], rollout.reward[t]
            self.terminated[row], self.valid[row] = rollout.terminated[t], rollout.valid[t]
            self.age[following] = np.minimum(self.age[row] + 1, _MAX_AGE) * ~rollout.start[t + 1]
            for name, x in frames.items():
                self.frames[name][following] = x[t + 1]
            self.head += 1
            if self.priorities is not None:
                self.priorities.assign(self.slots(row), self.priorities.highest * self.valid[row])
            if self.head - self.first > self.capacity:
                if self.priorities is not None:
                    self.priorities.assign(self.slots(self.first % self.length), 0.0)
                self.first += 1
        if rollout.finals:
            times, envs = np.nonzero(rollout.done)
            finals = self._newest(rollout.final_observations(rollout.done), 1)
            self.finals.add(self.head - len(rollout.reward) + times + 1, envs, finals, self.first)

    def sample(
        self, size: int, gamma: float, steps: int, beta: float, rng: np.random.Generator
    ) -> Sample:
        """Draw transitions, with returns over up to `steps` steps."""
        weight = None
        if self.priorities is not None:
            slots, weight = self.priorities.sample(size, beta, rng)
            rows = self.first + (slots // self.envs - self.first) % self.length
            return self.gather(rows, slots % self.envs, gamma, steps)._replace(weight=weight)
        picks = rng.integers(self.first * self.envs, self.head * self.envs, size)
        while self.has_skips and not (valid := self.valid.flat[picks % self.valid.size]).all():
            if not self.valid[np.arange(self.first, self.head)[-2:] % self.length].any():
                raise InputError("model.buffer_size: is too small to hold a transition. Raise it.")
            picks[~valid] = rng.integers(
                self.first * self.envs, self.head * self.envs, (~valid).sum()
            )
        return self.gather(*np.divmod(picks, self.envs), gamma, steps)

    def gather(self, rows: np.ndarray, envs: np.ndarray, gamma: float, steps: int) -> Sample:
        """The transitions that start at the given rows, counted from the first ever added."""
        slots = rows % self.length * self.envs + envs
        if steps == 1:
            last = rows
            reward = self._take(self.reward, slots)
            discount = np.float32(gamma) * ~self._take(self.terminated, slots)
        else:
            window = rows[:, None] + np.arange(steps)
            places = (window % self.length, envs[:, None])
            ends = self.age[(window + 1) % self.length, envs[:, None]] == 0
            reward, discount, position = n_step_returns(
                self.reward[places],
                self.terminated[places],
                ends | (window + 1 >= self.head),
                gamma,
            )
            last = rows + position
            reward, discount = reward.astype(np.float32), discount.astype(np.float32)
        last_slots = last % self.length * self.envs + envs
        next_slots = (last_slots + self.envs) % self.age.size
        next_obs = self._observations(next_slots, self._take(self.age, last_slots) + 1)
        ended = (self._take(self.age, next_slots) == 0).nonzero()[0]
        if len(ended):
            for name, x in self.finals.at(next_slots[ended]).items():
                next_obs[name][(ended, -1) if name in self._stacked else ended] = x
        obs = self._observations(slots, self._take(self.age, slots))
        return Sample(obs, self._take(self.action, slots), reward, discount, next_obs, None, slots)

    def slots(self, row: int) -> np.ndarray:
        """The flat indices of one row of the arrays."""
        return np.arange(row * self.envs, (row + 1) * self.envs)

    def _observations(self, slots: np.ndarray, age: np.ndarray) -> Leaves:
        """Stacks reach `age` rows back at most, and repeat their episode's first frame."""
        stacks = slots
        if self._stacked:
            back = np.minimum(np.arange(self.depth - 1, -1, -1), age[:, None])
            stacks = (slots[:, None] - back * self.envs) % self.age.size
        return {
            name: self._take(column, stacks if name in self._stacked else slots)
            for name, column in self.frames.items()
        }

    def _restart(self, frames: Leaves) -> None:
        row = self.head % self.length
        if len(cut := self.age[row].nonzero()[0]):
            finals = {name: column[row, cut] for name, column in self.frames.items()}
            self.finals.add(np.full(len(cut), self.head), cut, finals, self.first)
        self.age[row] = 0
        for name, x in frames.items():
            self.frames[name][row] = x

    def _require_room(self, more: int) -> None:
        """Stop the run, before the system does, if short episodes outgrow the memory."""
        room = usable_memory() + len(self) * self._step_bytes
        if self.capacity * self.envs * self._step_bytes + more > room:
            raise RunError(
                "model.buffer_size: the episodes are so short that their final observations no "
                "longer fit in memory. The last checkpoint is intact. Resume with a buffer_size of "
                f"{room // (self._step_bytes + self.finals.entry_bytes):_}, which fits episodes of "
                "any length."
            )

    def _newest(self, obs: Leaves, axis: int) -> Leaves:
        if not self._stacked:
            return obs
        last: Any = (*[slice(None)] * axis, -1)
        return {name: x[last] if name in self._stacked else x for name, x in obs.items()}

    def _column(self, row: np.ndarray) -> np.ndarray:
        return np.zeros((self.length, *row.shape), row.dtype)

    @staticmethod
    def _take(column: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return column.reshape(-1, *column.shape[2:]).take(slots, 0)
