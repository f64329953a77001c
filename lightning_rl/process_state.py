"""What belongs to the caller's process: its random generators, its variables and its imports."""

import contextlib
import os
import random
import sys
import types
from collections.abc import Iterator
from pathlib import Path

_SAFE_PATH, _OURS = "PYTHONSAFEPATH", "lightning_rl"
_TRACKERS = ("WANDB_", "MLFLOW_")
"""Their runs stay open after `fit`, and find their services by such variables."""


@contextlib.contextmanager
def left_as_found() -> Iterator[None]:
    """Put the global generators and the environment variables back after the block."""
    import numpy as np
    import torch

    python, numpy, variables = random.getstate(), np.random.get_state(), dict(os.environ)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if not torch.distributed.is_initialized():  # ranks know each other by them, for good
            for name in os.environ.keys() - variables.keys():
                if not name.startswith(_TRACKERS):
                    del os.environ[name]
            os.environ.update({k: v for k, v in variables.items() if os.environ.get(k) != v})


def runs_from_working_folder() -> bool:
    """Whether this package was found in the working folder, as in a clone."""
    return Path(__file__).resolve().parents[1] == Path.cwd().resolve()


def forget_working_folder() -> None:
    """Undo what `python -m` does. The folder may be a stranger's run, with a `tabulate.py`."""
    if not (sys.flags.safe_path or runs_from_working_folder()) and sys.path[0] == os.getcwd():
        del sys.path[0]


@contextlib.contextmanager
def safe_path_for_children() -> Iterator[None]:
    """A Python that starts in this block imports nothing from the working folder by itself."""
    sets = _SAFE_PATH not in os.environ and not runs_from_working_folder()
    if sets:
        os.environ[_SAFE_PATH] = _OURS
    try:
        yield
    finally:
        if sets:
            del os.environ[_SAFE_PATH]


def forget_safe_path() -> None:
    """In such a child: a script that its environment starts must find its own neighbours."""
    if os.environ.get(_SAFE_PATH) == _OURS:
        del os.environ[_SAFE_PATH]


@contextlib.contextmanager
def main_hidden() -> Iterator[None]:
    """Keep multiprocessing's children from running the user's script."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
