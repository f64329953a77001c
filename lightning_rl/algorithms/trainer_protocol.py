"""What a model needs of the trainer that runs it."""

from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
from lightning.pytorch import Trainer

from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.errors import InputError

T = TypeVar("T")


class Peers(Protocol):
    """The ranks that train together."""

    count: int
    rank: int

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Add an array up over all ranks."""
        ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        ...


@runtime_checkable
class Host(Protocol):
    """What `lightning_rl.Trainer` offers beyond Lightning's own."""

    seed: int
    datamodule: EnvDataModule

    @property
    def ranks(self) -> Peers: ...

    def on_evaluation_step(self, finished: int) -> bool:
        """Called between the steps of an evaluation. True abandons it."""
        ...

    def abandon_evaluation(self) -> None:
        """Leave the loops, after an evaluation that was cut short."""
        ...

    def checkpoint_section(self) -> dict[str, Any]:
        """This package's part of the checkpoint that is being saved."""
        ...


def host_of(trainer: Trainer) -> Host:
    """Refuse Lightning's stock trainer."""
    if not isinstance(trainer, Host):
        raise InputError("Use lightning_rl.Trainer, which counts environment steps.")
    return trainer
