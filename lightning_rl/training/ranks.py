"""The little that several processes exchange."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_rl.errors import InputError, RunError, first_line

T = TypeVar("T")


class Ranks:
    """Exchanges small values on the CPU. With one process, each method returns at once."""

    def __init__(self, count: int = 1, rank: int = 0) -> None:
        self.count, self.rank = count, rank
        on_cpu = count == 1 or dist.get_backend() == "gloo"
        self._group = None if on_cpu else dist.new_group(backend="gloo")

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Add an array up over all ranks."""
        if self.count == 1:
            return values
        total = torch.tensor(values)
        dist.all_reduce(total, group=self._group)
        return total.numpy()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self._group)
        return values

    def all(self, value: bool) -> bool:
        """Whether the value is true on every rank."""
        return all(self.gather(value))

    def from_first(self, decide: Callable[[], T]) -> T:
        """Let rank 0 decide for all. Its refusal is raised everywhere."""
        with self.refusing_together():
            value: Any = decide() if self.rank == 0 else None
        first: T = self.gather(value)[0]
        return first

    @contextlib.contextmanager
    def refusing_together(self) -> Iterator[None]:
        """Raise any rank's `InputError` on every rank, so that none is left waiting."""
        try:
            yield
        except InputError as error:
            self.gather(str(error))
            raise
        if message := next(filter(None, self.gather("")), None):
            raise InputError(message)


@contextlib.contextmanager
def lost_ranks_explained() -> Iterator[None]:
    """Turn a broken connection into an error that says what happened."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if dist.is_initialized() and (isinstance(error, dist.DistError) or "gloo" in text.lower()):
            raise RunError(
                "Another rank failed or was killed. The last checkpoint is intact; run the same "
                f"command to resume. ({first_line(error)[-120:]})"
            ) from error
        raise
