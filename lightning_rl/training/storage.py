"""Lightning's plug-in points for files: checkpoints and TensorBoard."""

import shutil
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from lightning_rl.runs.chunks import folder_beside


class AtomicCheckpointIO(CheckpointIO):
    """Every checkpoint, a stock `ModelCheckpoint`'s too, is written whole or not at all."""

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        # A run goes on from its own step count, not from the loops' progress.
        write_checkpoint({k: v for k, v in checkpoint.items() if k != "loops"}, Path(path))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> Checkpoint:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
        shutil.rmtree(folder_beside(Path(path)), ignore_errors=True)


class RunFolderLogger(TensorBoardLogger):
    """Writes TensorBoard's events straight into a run's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False, flush_secs=10)

    @property
    def log_dir(self) -> str:
        return str(self.save_dir)

    def save(self) -> None:
        """There is no `hparams.yaml` to write, since `config.yaml` holds the settings."""

    def flush(self) -> None:
        """Wait until every event is in the file."""
        if self._experiment is not None:
            self._experiment.flush()
