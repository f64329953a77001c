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

from lightning_rl.data.replay.columns import Array, Field, frame_fields, step_fields
from lightning_rl.data.replay.finals import FinalObservations
from lightning_rl.data.rollout import Experience, Rollout
from lightning_rl.envs.spaces import MASK
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import RunError
from lightning_rl.limits import usable_memory

_MAX_AGE = 2**15 - 2


class Storage:
    """The last `size` steps of `envs` environments, in tensors that are allocated once.

    Attributes:
        frames: `[row, env, ...]` for each leaf of the observation.
        columns: `age`, `action`, `reward` and `terminated`, each `[row, env, ...]`. `age` is 0 at
            the start of an episode, and counts its steps up to 32,766.
        valid: `[row, env]`, false for a step spent on an autoreset. It is a NumPy array, because
            samplers draw on the host.
        first: The oldest row.
        head: The open row, which follows the newest.
    """

    def __init__(self, spec: EnvSpec, envs: int, size: int, device: torch.device) -> None:
        self.envs, self.depth, self.device = envs, spec.frame_stack, device
        self.on_host = device.type == "cpu"
        self.capacity = max(1, size // envs)
        self.length = self.capacity + self.depth  # with the oldest stack's frames and the open row
        self.slot_count = self.length * envs
        self.first = self.head = 0
        self.has_skips = False
        fields = frame_fields(spec)
        self.stacked = {name for name in fields if self.depth > 1 and name != MASK}
        self.frames = {name: self.new_column(field) for name, field in fields.items()}
        self.columns = {name: self.new_column(field) for name, field in step_fields(spec).items()}
        self.valid = np.zeros((self.length, envs), bool)
        self.finals = FinalObservations(
            fields, self.capacity * envs, self.slot_count, device, self._require_room
        )
        self._step_bytes = self.bytes_per_step(spec)

    @staticmethod
    def bytes_per_step(spec: EnvSpec) -> int:
        """The memory that one step takes, with its share of the final observations."""
        frames = frame_fields(spec)
        fields = [*frames.values(), *step_fields(spec).values(), Field(np.bool_)]
        return sum(field.nbytes for field in fields) + FinalObservations.bytes_per_step(frames)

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

    def array(self, values: Tensor | np.ndarray) -> Array:
        """`values` where the storage lies: a NumPy array on the host, and a tensor on a GPU."""
        if not self.on_host:
            return torch.as_tensor(values, device=self.device)
        return _on_host(values)

    def shifted(self, slots: Array, steps: Array | int) -> Array:
        """The slots that lie `steps` later in the same environments."""
        return (slots + steps * self.envs) % self.slot_count

    def add(self, experience: Rollout | Experience) -> None:
        """Append steps. If all their episodes start anew, those in progress are truncated."""
        # Episode ends and skipped steps are the only values that a GPU sends to the host.
        start, valid = _on_host(experience.start), _on_host(experience.valid)
        row, columns = self.head, self.columns
        frames = {name: self.array(x) for name, x in self._newest_frames(experience.obs).items()}
        if row == 0 or all(start[0].tolist()):
            self._restart(frames)
        age = _ages(self._open_age(), start[1:])
        self.write(columns["age"], row + 1, age)
        for name, x in frames.items():
            self.write(self.frames[name], row + 1, x[1:])
        self.write(columns["action"], row, experience.action)
        self.write(columns["reward"], row, experience.reward)
        self.write(columns["terminated"], row, experience.terminated)
        self.write(self.valid, row, valid)
        self.has_skips |= bool(np.count_nonzero(valid) < valid.size)
        self.head += len(valid)
        self.first = max(self.first, self.head - self.capacity)
        if len(ends := start[1:].ravel().nonzero()[0]):
            self._keep_finals(row + 1, ends, self._newest_frames(experience.final_obs))

    def write(self, column: Array, row: int, values: Array) -> None:
        """Write `[time, env, ...]` from `row` on, around the ring."""
        if isinstance(column, Tensor):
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

    def _open_age(self) -> np.ndarray:
        age = self.array(self.columns["age"])[self.head % self.length]
        return age if isinstance(age, np.ndarray) else np.asarray(age.cpu())

    def _restart(self, frames: dict[str, Array]) -> None:
        """Put first observations into the open row, whose own become final ones."""
        if len(cut := self._open_age().nonzero()[0]):
            place = self.head % self.length
            open_row = {name: column[place : place + 1] for name, column in self.frames.items()}
            self._keep_finals(self.head, cut, open_row)
            self.columns["age"][place] = 0
        for name, x in frames.items():
            self.write(self.frames[name], self.head, x[:1])

    def _keep_finals(self, row: int, ends: np.ndarray, frames: dict[str, Array]) -> None:
        """`ends` are flat indices into `frames`, which are `[time, env, ...]` from `row` on."""
        places = np.divmod(ends, self.envs)
        finals = {name: torch.as_tensor(x[places]) for name, x in frames.items()}
        steps = row * self.envs + ends
        self.finals.add(steps // self.envs, steps % self.slot_count, finals, self.first)

    def _newest_frames(self, obs: dict[str, Array]) -> dict[str, Array]:
        return {name: x[:, :, -1] if name in self.stacked else x for name, x in obs.items()}

    def _require_room(self, more: int) -> None:
        """Stop the run, before the system does, if short episodes outgrow the memory."""
        if self.device.type != "cpu":
            return  # a GPU is chosen only if it has room for episodes of any length
        room = usable_memory() + len(self.rows) * self.envs * self._step_bytes
        if self.capacity * self.envs * self._step_bytes + more > room:
            raise RunError(
                "model.buffer_size: the episodes are so short that their final observations no "
                "longer fit in memory. The last checkpoint is intact. Resume with a buffer_size of "
                f"{room // (self._step_bytes + self.finals.entry_bytes):_}, which fits episodes of "
                "any length."
            )


def _on_host(values: Tensor | np.ndarray) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def _ages(age: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The ages of the `[time, env]` observations that follow those whose ages are `age`."""
    ages: np.ndarray = age + np.arange(1, len(start) + 1)[:, None]
    if np.count_nonzero(start):
        ages -= np.maximum.accumulate(ages * start)
    return np.minimum(ages, _MAX_AGE).astype(np.int16)
