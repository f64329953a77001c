"""Writes that leave either the old file or the new one, whenever the process dies."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lightning_rl.errors import RunError

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a refused write into an error that names `path`."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__  # torch.save hides the OSError behind its own
        if cause is None:
            raise
        raise RunError(
            f"Cannot write {path}: {cause.strerror or cause}. What was saved before is intact. "
            "Free some space or fix the folder's permissions, then run the command again."
        ) from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a sibling file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync_folder(path.parent)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Replace a UTF-8 text file atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def sync_folder(folder: Path) -> None:
    """Make a rename durable. Windows and some network file systems cannot, and need not."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
