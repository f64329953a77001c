"""Sparing the start of a run what it does not need."""

import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def collector_paused(freeze: bool = False) -> Iterator[None]:
    """Importing and tracing make millions of objects that stay. Python would keep visiting them.

    `freeze` keeps it from all that exist afterwards, for good. That suits only our own process.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
        if freeze:
            gc.freeze()
    finally:
        if was_on:
            gc.enable()


def import_torchmetrics() -> None:
    """Import it before Lightning does, without the second that `scipy.signal` takes.

    It imports that only to add an alias for an audio package.
    """
    has_use = importlib.util.find_spec("srmrpy") or not importlib.util.find_spec("scipy")
    if has_use or {"torchmetrics", "scipy.signal"} & sys.modules.keys():
        return
    names = vars(importlib.import_module("scipy"))
    names["signal"] = sys.modules["scipy.signal"] = stand_in = ModuleType("scipy.signal")
    vars(stand_in)["hamming"] = None
    try:
        with collector_paused():
            importlib.import_module("torchmetrics")
    finally:
        del names["signal"], sys.modules["scipy.signal"]
