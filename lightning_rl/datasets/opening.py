"""From the `data.dataset` setting to a source."""

import os

from lightning_rl.config.sb3_inputs import refuse_sb3_file
from lightning_rl.datasets.minari_files import MinariSource, local_dataset
from lightning_rl.datasets.npz_files import NpzSource
from lightning_rl.datasets.source import DatasetSource
from lightning_rl.errors import InputError
from lightning_rl.paths import user_path


def open_dataset(name: str | os.PathLike[str]) -> DatasetSource:
    """An `.npz` file, or a Minari dataset by its folder or its local id."""
    path = user_path(name)
    refuse_sb3_file(path)
    if path.suffix.lower() == ".npz" and path.is_file():
        source: DatasetSource = NpzSource(path)
    elif path.is_dir():
        source = MinariSource(path)
    elif not path.suffix and not path.is_absolute() and (kept := local_dataset(str(name))):
        source = MinariSource(kept)
    else:
        problem = "is no dataset" if path.exists() else "does not exist"
        raise InputError(
            f"data.dataset: {name} {problem}. Give an .npz file, the folder of a Minari dataset, "
            "or the id of one that `minari download` has fetched."
        )
    if not source.steps:
        raise source.refusal("holds no steps.")
    return source
