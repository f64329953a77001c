"""The two kinds of failure, and the notices that are not failures."""

import importlib.util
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


def exit_refused(error: SystemExit) -> RunError:
    """The user's code has called `sys.exit`. With a status of 0, that would pass for success."""
    return RunError(f"sys.exit() was called before the work was done: {summary(error)}")


def require(module: str, purpose: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say whether it is missing or broken, and what to do."""
    top = module.partition(".")[0]
    package = package or top
    try:
        return importlib.import_module(module)
    except Exception as error:  # a build for another NumPy raises more than ImportError
        if isinstance(error, ModuleNotFoundError) and importlib.util.find_spec(top) is None:
            problem = (
                f'is not installed. In a clone of lightning_rl, run: pip install ".[{extra}]" '
                f'(or anywhere: pip install "{package}")'
            )
        else:
            problem = (
                f"is installed but fails to import: {summary(error)}. "
                f'Try: pip install --upgrade "{package}"'
            )
        raise InputError(f"{purpose} needs {package}, which {problem}") from error
