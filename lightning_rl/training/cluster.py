"""Which processes a launcher has started for this run, and how Slurm requeues it."""

import os
import signal
import subprocess
from typing import Any

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LightningEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from lightning_rl.errors import InputError, notice
from lightning_rl.training.lightning_patches.slurm import AnyTaskCount

_SPECIAL_STEPS = 2**32 - 16  # Slurm numbers the batch, extern and interactive steps above this


def slurm_job() -> str | None:
    """This process's Slurm job, if it is in one."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def slurm_restarts() -> int:
    """How often the job has been requeued."""
    return _number("SLURM_RESTART_COUNT") or 0


class Requeuing:
    """The signal that asks a Slurm job to save and queue again. A `SLURMEnvironment` can set it."""

    def __init__(self, plugin: Any = None) -> None:
        self.signal = getattr(plugin, "requeue_signal", getattr(signal, "SIGUSR1", None))
        self._enabled = getattr(plugin, "auto_requeue", True)

    def after(self, number: int) -> None:
        """Requeue the job if `number` is the signal for it."""
        if number == self.signal and self._enabled and (job := slurm_job()):
            try:
                subprocess.run(["scontrol", "requeue", job], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                notice(f"The run is saved, but Slurm job {job} was not requeued: {error}")


class SrunStep(AnyTaskCount):
    """The tasks of one `srun`. Lightning reads the whole job's, which a batch script has too."""

    @staticmethod
    def detect() -> bool:
        step = _number("SLURM_STEP_ID", "SLURM_STEPID")
        return step is not None and step < _SPECIAL_STEPS and SLURMEnvironment.detect()

    @property
    def nodes(self) -> int:
        """How many machines the step runs on."""
        return _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1

    @property
    def main_address(self) -> str:
        names = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
        first = self.resolve_root_node_address(names) if self.nodes > 1 else "127.0.0.1"
        return os.environ.get("MASTER_ADDR", first)

    @property
    def main_port(self) -> int:
        job, step = _number("SLURM_JOB_ID") or 0, _number("SLURM_STEP_ID", "SLURM_STEPID") or 0
        return _number("MASTER_PORT") or 15_000 + (job + 101 * step) % 10_000

    def world_size(self) -> int:
        return _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        tasks, nodes = self.world_size(), self.nodes
        if (num_devices * num_nodes, num_nodes) != (tasks, nodes):
            raise InputError(
                f"trainer.devices: is {num_devices} on {num_nodes} node(s), but srun has started "
                f"{tasks} tasks on {nodes}. Set trainer.num_nodes: {nodes} and trainer.devices: "
                "auto, and give every node the same number of tasks."
            )


def choose_cluster(given: ClusterEnvironment | None) -> ClusterEnvironment:
    """The user's cluster environment, or that of the launcher which started this process."""
    if given is not None and type(given) is not SLURMEnvironment:
        return given
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if SrunStep.detect() and (step := SrunStep()).world_size() > 1:
        return step
    launchers = (kind() for kind in (LSFEnvironment, MPIEnvironment) if kind.detect())
    return next(launchers, None) or LightningEnvironment()


def processes_per_node(cluster: ClusterEnvironment, num_nodes: int) -> int:
    """How many processes the launcher has started on this machine."""
    if isinstance(cluster, SrunStep):
        return -(-cluster.world_size() // cluster.nodes)
    if isinstance(cluster, LSFEnvironment | MPIEnvironment):
        return max(1, cluster.world_size() // num_nodes)
    return 1 if isinstance(cluster, KubeflowEnvironment) else _number("LOCAL_WORLD_SIZE") or 1


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdigit()), None)
