"""From `model.memory` to a module."""

import inspect
from typing import Any

import torch
from torch import Tensor

from lightning_rl.config.imports import component
from lightning_rl.errors import InputError, first_line
from lightning_rl.networks.memory import Memory, OwnMemory
from lightning_rl.networks.modes import evaluating
from lightning_rl.validation import checked

SETTING = "model.memory"
_CONTRACT = (
    "It is built as Memory({0}, **init_args), has a state_size, and maps [batch, {0}] inputs and a "
    "[batch, state_size] state to [batch, outputs] and the next state."
)


def checked_memory(setting: Any) -> tuple[Any, dict[str, Any]]:
    """The class and its arguments. Those of a bundled memory are complete and in bounds."""
    create, arguments = component(SETTING, setting, "lightning_rl")
    if _is_bundled(create):
        _, *declared = inspect.signature(create).parameters.values()
        for one in declared:
            name, value = f"{SETTING}.init_args.{one.name}", arguments.get(one.name, one.default)
            arguments[one.name] = checked(name, value, one.annotation)
    elif getattr(create, "__module__", "").startswith("lightning_rl."):
        raise InputError(
            f"{SETTING}: {create.__name__} is no memory. Use GRU, LSTM, Transformer or Window."
        )
    return create, arguments


def memory_sizes(setting: Any, inputs: int) -> tuple[int, int, int]:
    """`Memory.sizes`, as far as they are known before a user's own module is built."""
    create, arguments = checked_memory(setting)
    sizes: tuple[int, int, int] = (create if _is_bundled(create) else Memory).sizes(
        inputs, **arguments
    )
    return sizes


def make_memory(setting: Any, inputs: int) -> tuple[Memory, int]:
    """A new memory that has been tried on one step, and its number of outputs."""
    create, arguments = checked_memory(setting)
    contract = "" if _is_bundled(create) else f" {_CONTRACT.format(inputs)}"
    try:
        made = create(inputs, **arguments)
        memory = made if isinstance(made, Memory) else OwnMemory(made)
        with torch.no_grad(), evaluating(memory):
            output, state = memory(torch.zeros(3, inputs), torch.zeros(3, memory.state_size))
    except Exception as error:
        raise InputError(f"{SETTING}: {first_line(error).rstrip('.')}.{contract}") from error
    got = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (output, state)]
    if got[1] != (3, memory.state_size) or len(got[0]) != 2 or got[0][0] != 3:
        raise InputError(
            f"{SETTING}: for a batch of 3 it returned {got[0]} and {got[1]}.{contract}"
        )
    return memory, output.shape[1]


def _is_bundled(create: Any) -> bool:
    is_ours = getattr(create, "__module__", "").startswith("lightning_rl.")
    return is_ours and isinstance(create, type) and issubclass(create, Memory)
