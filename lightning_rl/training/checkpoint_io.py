"""Lightning's plug-in points for files: checkpoints and TensorBoard."""

import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from lightning_rl.config.plain_values import dotted
from lightning_rl.storage.atomic import atomic_write, writing
from lightning_rl.storage.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from lightning_rl.storage.chunks import folder_beside
from lightning_rl.storage.run_folder import CONFIG_EVENTS, readable_name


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
        super().__init__(folder, name="", version="", default_hp_metric=False)
        self._writer: SummaryWriter | None = None

    @property
    def log_dir(self) -> str:
        return str(self.save_dir)

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        self._writer = self._writer or _DirectSummaryWriter(self.log_dir)
        return self._writer

    def write_settings(self, settings: dict[str, Any]) -> None:
        """TensorBoard shows the first settings that it finds, so each launch replaces them."""
        values = {
            key: value if isinstance(value, int | float) else readable_name(str(value))
            for key, value in dotted(settings).items()
        }
        _, session, _ = hparams(values, {})
        event = Event(wall_time=time.time(), summary=session)
        with atomic_write(Path(self.log_dir, CONFIG_EVENTS)) as file:
            RecordWriter(file).write(event.SerializeToString())

    def save(self) -> None:
        """Events are written at once, and `config.yaml` takes the place of `hparams.yaml`."""


class _DirectSummaryWriter(SummaryWriter):
    """The stock writer's thread prints a traceback on a full disk, and takes only UTF-8 paths."""

    file_writer: Any
    all_writers: Any

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _EventFile(Path(self.log_dir))
            self.all_writers = {self.log_dir: self.file_writer}
        return self.file_writer


class _EventFile(FileWriter):
    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(2)}"
        self.add_event(Event(file_version="brain.Event:2"))

    def get_logdir(self) -> str:
        return os.fspath(self._path.parent)

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time, event.step = walltime or time.time(), int(step or 0)
        with writing(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
