"""Lightning's trainer options, as they apply to reinforcement learning."""

import functools
import re
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Annotated, Any

import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.accelerators import MPSAccelerator, XLAAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_rl.config.arguments import declared
from lightning_rl.errors import InputError, notice
from lightning_rl.training.cluster import choose_cluster, processes_per_node
from lightning_rl.training.lightning_patches.strategies import GradientAveraging
from lightning_rl.validation import Bounds, Count, Positive, checked, choice

Seed = Annotated[int, Bounds(ge=0, le=2**32 - 1)]


def placement(
    accelerator: Any, strategy: Any, devices: Any, num_nodes: int, plugins: list[Any]
) -> dict[str, Any]:
    """One device unless more are asked for, by the user or by a launcher such as srun."""
    clusters = [one for one in plugins if isinstance(one, ClusterEnvironment)]
    plugins = [one for one in plugins if one not in clusters[:1]]
    own = getattr(strategy, "cluster_environment", None)
    cluster = choose_cluster(own or next(iter(clusters), None))
    if devices == "auto":
        devices = processes_per_node(cluster, num_nodes)
        if devices == num_nodes == 1 and (count := _launched(cluster)) > 1:
            notice(
                f"Each of {count} processes trains alone. trainer.num_nodes: {count} joins them."
            )
    several = num_nodes > 1 or (
        devices not in (1, "1") and not (isinstance(devices, list) and len(devices) == 1)
    )
    if type(strategy) is DDPStrategy:
        strategy = GradientAveraging.in_place_of(strategy)
    elif strategy in ("auto", "ddp"):
        strategy = GradientAveraging() if several else "auto"
    elif not isinstance(strategy, SingleDeviceStrategy | GradientAveraging):
        raise InputError(f"trainer.strategy: {strategy!r} cannot train an agent. Use auto or ddp.")
    if getattr(strategy, "cluster_environment", None) is None:
        plugins.append(cluster)
    return {
        "accelerator": _checked_accelerator(accelerator, strategy),
        "strategy": strategy,
        "devices": devices,
        "num_nodes": num_nodes,
        "plugins": plugins,
    }


def _launched(cluster: ClusterEnvironment) -> int:
    try:
        return 1 if isinstance(cluster, LightningEnvironment) else cluster.world_size()
    except KeyError:  # no launcher has set the cluster's variables
        return 1


def _checked_accelerator(accelerator: Any, strategy: Any) -> Any:
    device = strategy.root_device.type if isinstance(strategy, SingleDeviceStrategy) else None
    if "mps" in (accelerator, device) or isinstance(accelerator, MPSAccelerator):
        raise InputError(
            "trainer.accelerator: mps lacks the float64 that running statistics need. Use cpu."
        )
    if accelerator in ("tpu", "xla") or device == "xla" or isinstance(accelerator, XLAAccelerator):
        raise InputError("trainer.accelerator: TPUs are not supported. Use cpu or cuda.")
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cuda" if accelerator == "gpu" else accelerator  # on a Mac, gpu would mean mps


def checked_precision(precision: Any) -> str:
    """Weights, returns and log-probabilities stay in float32."""
    aliases = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "None": "32-true"}
    name = aliases.get(str(precision), precision)
    return choice("trainer.precision", name, ("auto", "32-true", "bf16-mixed", "16-mixed"))


def seconds_in(name: str, value: Any) -> float | None:
    """A duration as `DD:HH:MM:SS` or its last fields, as `timedelta` takes it, or in seconds."""
    if value is None or isinstance(value, int | float):
        return checked(name, value, Positive | None)
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d\d?){0,3}(\.\d+)?", value.strip()):
        fields = zip(reversed(value.split(":")), (1, 60, 3600, 86400), strict=False)
        return checked(name, sum(float(field) * seconds for field, seconds in fields), Positive)
    try:
        duration = value if isinstance(value, timedelta) else timedelta(**value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name}: expected DD:HH:MM:SS, seconds or {{hours: 2}}, got {value!r}."
        ) from error
    return checked(name, duration.total_seconds(), Positive)


def steps_between_evaluations(value: Any) -> int:
    """Lightning reads a number up to 1 as a share of an epoch, which has no meaning here."""
    name = "trainer.val_check_interval"
    if isinstance(value, float) and value <= 1:
        raise InputError(f"{name}: counts steps, such as 10_000.")
    return checked(name, value, Count)


class Assignable:
    """A trainer's option that can also be assigned, as in `trainer.max_steps = 200`.

    Args:
        home: The dotted name of the attribute that holds the checked value.
        convert: Takes the option's name and its value, once that has the type that the trainer's
            constructor declares.
    """

    def __init__(self, home: str, convert: Callable[[str, Any], Any] = lambda _, x: x) -> None:
        self._home, self._convert = home, convert

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: object, owner: type) -> Any:
        return self if trainer is None else attrgetter(self._home)(trainer)

    def __set__(self, trainer: Any, value: Any) -> None:
        *path, name = self._home.split(".")
        holder = functools.reduce(getattr, path, trainer)
        setting = f"trainer.{self._name}"
        hint = declared(trainer.__class__, self._name).checked_as
        valid = value if hint is None else checked(setting, value, hint)
        setattr(holder, name, self._convert(setting, valid))
        vars(trainer)["assigned"][self._name] = value
