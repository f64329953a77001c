"""Where a run computes: several processes, or one whose device is chosen late."""

import os
import socket
import sys
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_rl.training.cluster import SrunStep


class GradientAveraging(DDPStrategy):
    """Broadcasts the first weights, and leaves gradients to the gradient step.

    `DistributedDataParallel` expects one backward pass through one forward call, and an update
    makes several.
    """

    @classmethod
    def in_place_of(cls, stock: DDPStrategy) -> "GradientAveraging":
        """With a stock strategy's options. Its timeout has no public name."""
        return cls(process_group_backend=stock.process_group_backend, timeout=stock._timeout)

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
        backend = self.process_group_backend or dist.get_default_backend_for_device(
            self.root_device
        )
        dist.init_process_group(
            backend,
            store=store,
            rank=self.global_rank,
            world_size=self.world_size,
            timeout=self._timeout,
        )
        return super().setup_distributed()


def move(strategy: Any, accelerator: Accelerator, device: torch.device) -> None:
    """Change a single device, which Lightning fixes before the size of the model is known."""
    strategy.accelerator, strategy._root_device = accelerator, device
