"""The steps of a replay, in a ring of named columns.

A *row* is one step of the vector environment, numbered from the first ever added. It holds the
newest frame of each observation, and what followed. A *slot* is the flat index of one
environment's step in the ring. The row `head` is open: it has an observation and no action yet.
The final observation of an episode has no row, and is kept aside under the slot that starts the
next episode. A row never changes once the next one exists, so it is saved only once.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.spaces import MASK
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import RunError
from lightning_rl.experience.rollout import Rollout
from lightning_rl.limits import usable_memory
from lightning_rl.replay.columns import Field, frame_fields, step_fields
from lightning_rl.replay.finals import DenseFinals, FinalObservations
from lightning_rl.transfers import Array, Place

_MAX_AGE = 2**15 - 2


class Storage:
    """The last `size` steps of `envs` environments, in tensors that are allocated once.

    Attributes:
        frames: `[row, env, ...]` for each leaf of the observation.
        columns: `age`, `action`, `reward` and `terminated`, each `[row, env, ...]`. `age` is 0 at
            the start of an episode, and counts its steps up to 32,766.
        valid: `[row, env]`, false for a step spent on an autoreset. It is a NumPy array, because
            samplers draw on the host.
        prices: `[cost]`, with which a sample's rewards are charged for the column `cost`, or None.
        first: The oldest row.
        head: The open row, which follows the newest.
        newest: The place of the newest row in the ring, as a tensor.
        oldest: That of the oldest.
    """

    def __init__(
        self, spec: EnvSpec, envs: int, size: int, place: Place, prices: Tensor | None = None
    ) -> None:
        self.envs, self.depth, self.place = envs, spec.frame_stack, place
        self.device, self.array = place.device, place.array
        self.capacity = max(1, size // envs)
        self.length = self.capacity + self.depth  # with the oldest stack's frames and the open row
        self.slot_count = self.length * envs
        self.first = self.head = 0
        self.has_skips = False
        fields = frame_fields(spec)
        self.stacked = {name for name in fields if self.depth > 1 and name != MASK}
        self.padding = {name: self.array(x) for name, x in (spec.padding or {}).items()}
        self.frames = {name: self.new_column(field) for name, field in fields.items()}
        self.columns = {name: self.new_column(field) for name, field in step_fields(spec).items()}
        self.prices = prices
        if prices is not None:
            self.columns["cost"] = self.new_column(Field(np.float32, (len(prices),)))
        self.valid = np.zeros((self.length, envs), bool)
        self.newest, self.oldest = (Field(np.int64).zeros((), self.device) for _ in range(2))
        self.finals: FinalObservations | DenseFinals
        if place.in_numpy:
            sizes = (self.capacity * envs, self.slot_count)
            self.finals = FinalObservations(fields, *sizes, self._require_room)
        else:
            self.finals = DenseFinals({n: self.new_column(field) for n, field in fields.items()})
        self.step_bytes = self.bytes_per_step(spec)

    @staticmethod
    def bytes_per_step(spec: EnvSpec, dense: bool = False) -> int:
        """The memory that one step takes, with its share of final observations, or one whole."""
        frames = frame_fields(spec)
        fields = [*frames.values(), *step_fields(spec).values(), Field(np.bool_)]
        frame = sum(field.nbytes for field in frames.values())
        finals = frame if dense else FinalObservations.bytes_per_step(frames)
        return sum(field.nbytes for field in fields) + finals

    @property
    def rows(self) -> range:
        """The rows that can be sampled, oldest first."""
        return range(self.first, self.head)

    def new_column(self, field: Field) -> Tensor:
        """Zeros, `[row, env, ...]`, on the storage's device."""
        return field.zeros((self.length, self.envs), self.device)

    def slots(self, rows: range) -> np.ndarray:
        """The slots of consecutive rows, by row and then by environment."""
        return np.arange(rows.start * self.envs, rows.stop * self.envs) % self.slot_count

    def shifted(self, slots: Array, steps: Array | int) -> Array:
        """The slots that lie `steps` later in the same environments."""
        return (slots + steps * self.envs) % self.slot_count

    def add(self, rollout: Rollout) -> None:
        """Append steps. If all their episodes start anew, those in progress are truncated."""
        row, columns, valid = self.head, self.columns, rollout.valid
        anew = row == 0 or rollout.starts_anew
        steps = rollout.steps if self.place.in_numpy else rollout.to(self.device)
        frames, ended = self._newest_frames(steps.obs), self.array(steps.start)[1:]
        if anew:
            self._restart(frames)
        self.write(columns["age"], row + 1, self._ages(ended))
        for name, x in frames.items():
            self.write(self.frames[name], row + 1, x[1:])
        self.write(columns["action"], row, steps.action)
        self.write(columns["reward"], row, steps.reward)
        self.write(columns["terminated"], row, steps.terminated)
        if self.prices is not None:
            self.write(columns["cost"], row, torch.as_tensor(steps.cost).nan_to_num())
        self.write(self.valid, row, valid)
        self.has_skips |= bool(np.count_nonzero(valid) < valid.size)
        self.move_head(row + len(valid))
        self._keep_finals(row + 1, ended, steps.final_obs)

    def move_head(self, row: int) -> None:
        """Make `row` the open one."""
        self.head, self.first = row, max(self.first, row - self.capacity)
        self.place.fill(self.oldest, self.first % self.length)
        self.place.fill(self.newest, (row - 1) % self.length)

    def write(self, column: Array, row: int, values: Array) -> None:
        """Write `[time, env, ...]` from `row` on, around the ring."""
        if column is not self.valid:
            column, values = self.array(column), self.array(values)
        place, count = row % self.length, values.shape[0]
        if count <= (fitting := self.length - place):
            column[place : place + count] = values
        elif (overwritten := count - self.length) > 0:
            self.write(column, row + overwritten, values[overwritten:])
        else:
            column[place:], column[: count - fitting] = values[:fitting], values[fitting:]

    def clear(self) -> None:
        """Forget every step."""
        self.first = self.head = 0
        self.has_skips = False
        self.finals.clear()

    def _open_age(self) -> Array:
        return self.array(self.columns["age"])[self.head % self.length]

    def _ages(self, start: Array) -> Array:
        """The ages of the `[time, env]` observations that follow the open row's."""
        ages = self._open_age() + self.place.arange(1, len(start) + 1)[:, None]
        return (ages - self.place.running_max(ages * start)).clip(None, _MAX_AGE)

    def _restart(self, frames: dict[str, Array]) -> None:
        """Put first observations into the open row, whose own become final ones."""
        place, age = self.head % self.length, self._open_age()
        if isinstance(self.finals, DenseFinals):
            for name, column in self.finals.columns.items():
                cut = (age != 0).view(-1, *[1] * (column.ndim - 2))
                column[place] = torch.where(cut, self.frames[name][place], column[place])
        else:
            open_row = {name: x.numpy()[place : place + 1] for name, x in self.frames.items()}
            self._add_finals(self.head, age.nonzero()[0], open_row)
        age *= 0
        for name, x in frames.items():
            self.write(self.frames[name], self.head, x[:1])

    def _keep_finals(self, row: int, ended: Array, final_obs: dict[str, Array]) -> None:
        """`ended` and `final_obs` are `[time, env, ...]`, from `row` on."""
        if isinstance(self.finals, DenseFinals):
            for name, x in self._newest_frames(final_obs).items():
                self.write(self.finals.columns[name], row, x)
        elif len(ends := ended.ravel().nonzero()[0]):
            self._add_finals(row, ends, self._newest_frames(final_obs))

    def _add_finals(self, row: int, ends: np.ndarray, frames: dict[str, Array]) -> None:
        """`ends` are flat indices into `frames`, which are `[time, env, ...]` from `row` on."""
        places = np.divmod(ends, self.envs)
        finals = {name: torch.as_tensor(x[places]) for name, x in frames.items()}
        steps = row * self.envs + ends
        self.finals.add(steps // self.envs, steps % self.slot_count, finals, self.first)

    def _newest_frames(self, obs: dict[str, Array]) -> dict[str, Array]:
        return {n: self.array(x[:, :, -1] if n in self.stacked else x) for n, x in obs.items()}

    def _require_room(self, more: int) -> None:
        """Stop the run, before the system does, if short episodes outgrow the memory."""
        assert isinstance(self.finals, FinalObservations)
        room = usable_memory() + len(self.rows) * self.envs * self.step_bytes
        if self.capacity * self.envs * self.step_bytes + more > room:
            raise RunError(
                "model.buffer_size: the episodes are so short that their final observations no "
                "longer fit in memory. The last checkpoint is intact. Resume with a buffer_size of "
                f"{room // (self.step_bytes + self.finals.entry_bytes):_}, which fits episodes of "
                "any length."
            )
