"""Refusing settings that cannot fit in memory, before that memory is touched."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_rl import machine
from lightning_rl.errors import InputError

_USABLE = 0.98  # the rest is for logs, saves and the compiler


class Need(NamedTuple):
    """Memory that one setting asks for. It is a lower bound, so that what fits is never refused.

    Attributes:
        setting: The setting to name.
        what: What the memory holds, such as "a minibatch of 256".
        size: In bytes.
        value: The setting's own, where `size` is proportional to it.
        advice: What to do, where no smaller `value` is known to fit.
        on_device: Whether it lies on the GPU, in a run that has one.
    """

    setting: str
    what: str
    size: int
    value: int | None = None
    advice: str = "Lower it."
    on_device: bool = False


def usable_memory(processes: int = 1) -> int:
    """The bytes that each of `processes` may still take."""
    return int(machine.available_memory() * _USABLE / processes)


def require_memory(needs: Sequence[Need], processes: int = 1, gpu_memory: int = 0) -> None:
    """Refuse needs that do not fit together, by the name of the largest."""
    room = usable_memory(processes)
    room += min(gpu_memory, sum(need.size for need in needs if need.on_device))
    total = sum(need.size for need in needs)
    if total <= room:
        return
    largest = max(needs, key=lambda need: need.size)
    left, advice = max(0, room - (total - largest.size)), largest.advice
    if largest.value and (fitting := largest.value * left // largest.size):
        advice = f"The largest {largest.setting.rpartition('.')[2]} that fits is {fitting:_}."
    shared = f" to each of {processes} processes" if processes > 1 else ""
    raise InputError(
        f"{largest.setting}: {largest.what} needs {_gigabytes(largest.size)} of memory, and "
        f"{_gigabytes(left)} are available for it{shared}. {advice}"
    )


def _gigabytes(size: int) -> str:
    return f"{size // 10**9:,}.{size // 10**8 % 10} GB"  # a float could overflow
