"""Several processes: the strategy that starts them, and the little that they exchange."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_rl.errors import InputError, RunError, first_line
from lightning_rl.training.cluster import SrunStep

T = TypeVar("T")


class GradientAveraging(DDPStrategy):
    """Broadcasts the first weights, and leaves gradients to the gradient step.

    `DistributedDataParallel` expects one backward pass through one forward call, and an update
    makes several.
    """

    def configure_ddp(self) -> None:
        assert self.model is not None
        for tensor in self.model.state_dict().values():
            dist.broadcast(tensor, 0)

    def setup_distributed(self) -> None:
        """On one machine, listen on loopback alone."""
        cluster: Any = self.cluster_environment
        is_local = self.num_nodes == 1 and type(cluster) in (LightningEnvironment, SrunStep)
        if dist.is_initialized() or not is_local:
            return super().setup_distributed()
        self.set_world_ranks()
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        address, leads = (cluster.main_address, cluster.main_port), self.global_rank == 0
        listener = socket.create_server(address).detach() if leads else None
        store = dist.TCPStore(*address, self.world_size, leads, master_listen_fd=listener)
        backend = self._get_process_group_backend()
        dist.init_process_group(
            backend,
            store=store,
            rank=self.global_rank,
            world_size=self.world_size,
            timeout=self._timeout,
        )
        return super().setup_distributed()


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
