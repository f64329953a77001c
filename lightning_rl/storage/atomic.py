"""Writes that leave either the old file or the new one, whenever the process dies."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from lightning_rl.errors import InputError, RunError

PARTIAL_SUFFIX = ".partial"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0)

T = TypeVar("T")


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a full disk or a refused write into an error that names `path`."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if (cause := _system_error(error)) is None:
            raise
        raise _cannot_write(path, cause) from error


@contextlib.contextmanager
def full_disk_explained() -> Iterator[None]:
    """The same for a full disk that code of others meets, such as a logger or a profiler."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if (cause := _system_error(error)) is None or cause.errno not in _FULL:
            raise
        raise _cannot_write(cause.filename or "the run's logs", cause) from error


def _system_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__context__  # torch.save and TensorBoard hide the OSError behind their own
    return error


def _cannot_write(path: Path | str, cause: OSError) -> RunError:
    return RunError(
        f"Cannot write {path}: {cause.strerror or cause}. What was saved before is intact. "
        "Free some space or fix the folder's permissions, then run the command again."
    )


def retried(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is read, and to read it while it is replaced."""
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(seconds)
    return action()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a sibling file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # a link would lead the write elsewhere
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            retried(lambda: partial.replace(path))
            sync_folder(path.parent)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Replace a UTF-8 text file atomically."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def sync_folder(folder: Path) -> None:
    """Make a rename durable. Windows and some network file systems cannot, and need not."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
