"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise for a folder named `~x`."""
    return Path(os.path.expanduser(text))
