"""Choosing the device, threads and compilation for a run."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterable, Iterator

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.utilities.model_helpers import is_overridden
from threadpoolctl import threadpool_limits

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.envs.backends.tensor_vector import TensorVector
from lightning_rl.machine import usable_cores
from lightning_rl.optim.direct_calls import DirectCalls
from lightning_rl.optim.products import Route, usable_routes
from lightning_rl.optim.stored_plans import StoredPlans
from lightning_rl.training.core_sharing import yielding_when_contended
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.lightning_patches.strategies import move
from lightning_rl.training.resuming import Resume
from lightning_rl.training.trainer_base import TrainerBase

WORTH_COMPILING = 10_000
"""Updates from which compiling saves more time than it takes."""

WORTH_A_GPU = 16_000_000
"""Products in an update's forward pass from which a GPU wins back its launches and copies.
Beside an H200, the CPU was faster at 11 million and 2.6 times slower at 54 million."""

_FEW_VECTOR_STEPS = 100
_PRODUCTS_PER_THREAD = 8_000_000
_GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


def choose_device(
    trainer: TrainerBase,
    model: Algorithm,
    envs: int,
    resume: Resume | None,
    tensors: TensorVector | None = None,
) -> str:
    """Let `auto` leave a GPU aside where the CPU is faster. Returns the reason, to print."""
    if trainer.optional_gpu is None:
        return ""
    if resume is not None:
        on_gpu = resume.progress["ranks"][0]["streams"]["cuda"] is not None
        reason = "as earlier in this run"
    elif tensors is not None and tensors.device.type == "cuda":
        on_gpu, reason = True, "where the environments are"
    elif model.policy.preprocessor.images:
        on_gpu, reason = True, "faster on images"
    else:
        on_gpu = _products(model, envs) >= WORTH_A_GPU
        reason = (
            "faster for an update this large"
            if on_gpu
            else "faster than a GPU for an update this small"
        )
    move(
        trainer.strategy,
        *(trainer.optional_gpu if on_gpu else (CPUAccelerator(), torch.device("cpu"))),
    )
    return f" ({reason})"


def detours(launch: LaunchState) -> Iterator[str]:
    """A notice for each thing that keeps this run from staying on its device."""
    model, data, tensors = launch.model, launch.data, launch.data.tensors
    yield from model.feed.detours()
    if tensors is None:
        return
    if tensors.device != model.device:
        yield (
            f"The environments are on {tensors.device} and the networks on {model.device}, so "
            "every step is copied between the two."
        )
    if data.restarts_episodes:
        yield (
            "Evaluation borrows the training environments. They have no state_dict(), so their "
            "episodes start anew after each evaluation, which therefore waits until each has ended."
        )
    vector_steps = launch.epoch_steps // model.collector.steps_per_vector_step
    if vector_steps < _FEW_VECTOR_STEPS and launch.epoch_steps * 2 < launch.trainer.max_steps:
        yield (
            f"Warning: trainer.val_check_interval is only {vector_steps} step(s) of each "
            "environment. Raise it, and trainer.log_every_n_steps, in step with data.num_envs."
        )


def _products(model: Algorithm, envs: int) -> int:
    rows = model.batch_size or model.steps_per_rollout * envs
    return rows * sum(p.numel() for p in model.parameters() if p.requires_grad)


def choose_route(trainer: TrainerBase, resume: Resume | None) -> Route:
    """The fastest that the precision allows. It affects rounding, so a resume keeps its own."""
    precision, usable = trainer.asked_precision, usable_routes()
    if trainer.strategy.root_device.type != "cpu" or precision not in ("auto", "32-true"):
        return "default"
    allowed = [route for route in usable if route != "bfloat16" or precision == "auto"]
    earlier = (
        resume.progress["route"] if resume and "trainer.precision" not in resume.changes else None
    )
    return earlier if earlier in allowed else allowed[-1]


def choose_threads(model: Algorithm, envs: int, device: torch.device, processes: int) -> int:
    """As many threads as an update can keep busy, within this process's share of the cores.

    The choice never depends on load or timing, because the count affects rounding.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    cores = int(limit) if limit.isdigit() else usable_cores() // processes
    if device.type != "cpu":
        return 1
    products = _products(model, envs)
    useful = 16 if model.policy.preprocessor.images else min(products // _PRODUCTS_PER_THREAD, 4)
    return max(1, min(cores, useful))


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set torch's threads. NumPy gets one: its products are tiny, and its pool would compete."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(1, "blas"), yielding_when_contended(count):
            yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Have glibc reuse an update's temporaries, instead of mapping and clearing them each time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)


def compile_obstacle(trainer: TrainerBase, model: Algorithm) -> str | None:
    """Why this run's update must take Lightning's own backward pass and optimizer step."""
    if trainer.detects_anomalies:
        return "detect_anomaly is on"
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        return "only CPUs and CUDA devices are compiled for"
    owners = [(model, LightningModule), *((callback, Callback) for callback in trainer.callbacks)]
    for owner, base in owners:
        for hook in _GRADIENT_HOOKS:
            if is_overridden(hook, owner, base):
                return f"{type(owner).__name__} defines {hook}"
    return None


def direct_calls(trainer: TrainerBase, model: Algorithm) -> DirectCalls | None:
    """A user's code may keep Python values that change, so the compiler checks each call of it."""

    def are_own(parts: Iterable[object], *packages: str) -> bool:
        return all(type(part).__module__.startswith(packages) for part in parts)

    if not are_own((*model.modules(), model.feed), "lightning_rl.", "torch.nn."):
        return None
    steps = model.updater.steps
    rules = [rule for step in steps for rule in step.rules]
    places = {id(x): place for place, x in enumerate(model.parameters())}
    groups = [(rule.settings, [places.get(id(x)) for x in rule.parameters]) for rule in rules]
    stored = StoredPlans(
        [*model.modules(), *steps, *rules],
        [*model.updater.fast_path.mutable, *(rule.lr for rule in rules)],
        [model.policy.describe(), repr(model), groups, model.updater.fast_path.route],
    )
    is_alone = are_own((*trainer.callbacks, trainer.datamodule), "lightning_rl.")
    return DirectCalls(is_alone, stored if is_alone and trainer.world_size == 1 else None)
