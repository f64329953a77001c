"""Lightning's trainer options, as they apply to reinforcement learning."""

import os
import re
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_rl import checks
from lightning_rl.errors import InputError
from lightning_rl.training.ranks import GradientAveraging


def placement(accelerator: Any, strategy: Any, devices: Any, num_nodes: int) -> dict[str, Any]:
    """One device unless more are asked for, by the user or by torchrun or Slurm."""
    if accelerator == "auto":  # Apple's MPS lacks the float64 that running statistics need
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if devices == "auto":
        launched = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE")
        devices = int(launched) if launched and launched.isdigit() else 1
    several = num_nodes > 1 or (
        devices not in (1, "1") and not (isinstance(devices, list) and len(devices) == 1)
    )
    if type(strategy) is DDPStrategy:
        backend, cluster = strategy.process_group_backend, strategy.cluster_environment
        strategy = GradientAveraging(
            cluster_environment=cluster, process_group_backend=backend, timeout=strategy._timeout
        )
    elif strategy in ("auto", "ddp"):
        strategy = GradientAveraging() if several else "auto"
    elif not isinstance(strategy, SingleDeviceStrategy | GradientAveraging):
        raise InputError(f"trainer.strategy: {strategy!r} cannot train an agent. Use auto or ddp.")
    return {
        "accelerator": accelerator,
        "strategy": strategy,
        "devices": devices,
        "num_nodes": num_nodes,
    }


def checked_precision(precision: Any) -> str:
    """Weights, returns and log-probabilities stay in float32."""
    aliases = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "None": "32-true"}
    name = aliases.get(str(precision), precision)
    return checks.choice("trainer.precision", name, ("32-true", "bf16-mixed", "16-mixed"))


def seconds_in(max_time: str | float | timedelta | dict[str, Any] | None) -> float | None:
    """`max_time` in any of Lightning's forms, as a clock without its days, or in seconds."""
    if isinstance(max_time, str) and re.fullmatch(r"\d+(:[0-5]?\d){1,2}", max_time):
        max_time = sum(int(part) * 60**n for n, part in enumerate(reversed(max_time.split(":"))))
    if max_time is None or isinstance(max_time, int | float):
        return checks.optional_positive("trainer.max_time", max_time)
    try:
        return Timer(max_time).time_remaining()
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(
            f"trainer.max_time: expected DD:HH:MM:SS, seconds or {{hours: 2}}, got {max_time!r}."
        ) from error
