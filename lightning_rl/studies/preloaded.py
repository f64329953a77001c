"""The process that cells are forked from imports this, and so does the work of their start."""

import contextlib
import importlib
import signal

import lightning_rl
from lightning_rl.config.arguments import default_arguments
from lightning_rl.config.plain_values import ALGORITHMS
from lightning_rl.quick_start import collector_paused

# It reports how the cells end, so a signal to all of a study's processes must not end it first.
signal.signal(signal.SIGTERM, signal.SIG_IGN)

with collector_paused(freeze=True):  # or each cell's collections would copy all of this memory
    for name in ("Trainer", "EnvDataModule", *ALGORITHMS):
        default_arguments(getattr(lightning_rl, name))
    for name in ("pydantic.type_adapter", "lightning_rl.training.command_line"):
        importlib.import_module(name)
    with contextlib.suppress(Exception):  # as in an ASCII locale; not every cell compiles
        importlib.import_module("torch._inductor.compile_fx")
