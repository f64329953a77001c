"""The two kinds of failure, and the notices that are not failures."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType


class InputError(ValueError):
    """A setting, file or environment that cannot be used. The command line exits with 2."""


class RunError(RuntimeError):
    """A run that had started cannot go on. The command line exits with 1."""


def notice(message: str) -> None:
    """Tell the user something in one line, without tearing a progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


def first_line(error: BaseException) -> str:
    """The first line of an exception's text, or its type when it has no text."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def summary(error: BaseException) -> str:
    """An exception in the user's code, in one line: its type, its text and where it was raised."""
    text = f"{type(error).__name__}: {first_line(error)}".partition(" was raised from")[0]
    frames = traceback.extract_tb(error.__traceback__)
    if (
        not frames
        or "importlib" in frames[-1].filename
        or Path(frames[-1].filename).is_relative_to(Path(__file__).parent)
    ):
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})"


def missing_extra(purpose: str, package: str, extra: str) -> InputError:
    """The error for an optional dependency that is not installed."""
    return InputError(
        f"{purpose} needs {package}, which is not installed. "
        f'In a clone of lightning_rl, run: pip install ".[{extra}]" '
        f'(or anywhere: pip install "{package}")'
    )


def require(module: str, purpose: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, package or module.partition(".")[0], extra) from error
