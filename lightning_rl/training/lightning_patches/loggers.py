"""Loggers get the run's settings, and go on with one version or tracker run over all launches.

A stock logger takes its folder, version and run only in its constructor, and keeps them privately.
"""

import csv
import io
import math
import re
import sys
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter

from lightning_rl.config.plain_values import Settings, dotted
from lightning_rl.errors import notice
from lightning_rl.storage.run_folder import RunFolder
from lightning_rl.text import open_text
from lightning_rl.training.checkpoint_io import RunFolderLogger
from lightning_rl.training.launch_state import LaunchState

OWNER = "run_id.txt"
"""The file in a logger's version folder that says which run writes there."""

_started_here: set[str] = set()  # W&B runs, which stay open after `fit`


def open_loggers(launch: LaunchState, folder: RunFolder) -> None:
    """Open each logger where this run left it, and give it the settings. Only rank 0 calls it."""
    settings = launch.settings()
    # The loggers' own arguments can hold a key or a password, which other services must not see.
    settings["trainer"] = {k: v for k, v in settings["trainer"].items() if k != "logger"}
    settings = {**launch.model.hparams_initial, **settings}
    for logger in launch.trainer.loggers:
        if isinstance(logger, RunFolderLogger):
            logger.write_settings(settings)
        elif isinstance(logger, MLFlowLogger):
            _open_tracker(logger, launch, folder)
            _log_to_mlflow(logger, settings)
        else:
            if isinstance(logger, WandbLogger):
                _open_tracker(logger, launch, folder)
            elif isinstance(logger, CSVLogger | TensorBoardLogger):
                _open_version(logger, launch)
            logger.log_hyperparams(settings)
        logger.log_graph(launch.model)
        logger.save()


def move_logger(logger: CSVLogger | TensorBoardLogger, folder: str) -> None:
    """Give a logger that has written nothing yet another folder."""
    vars(logger).update(_root_dir=folder, _save_dir=folder, _fs=get_filesystem(folder))


def _open_version(logger: Any, launch: LaunchState) -> None:
    """No stored value names the version. It is the folder that names this run."""
    files, root = get_filesystem(logger.root_dir), logger.root_dir

    def path(version: int | str, name: str = "") -> str:
        return f"{root}/{version if isinstance(version, str) else f'version_{version}'}/{name}"

    def owner(version: int | str) -> str | None:
        found = files.isfile(path(version, OWNER))
        return files.cat_file(path(version, OWNER)).decode(errors="replace") if found else None

    given, unused = logger._version, logger._get_next_version()
    own = next((n for n in reversed(range(unused)) if owner(n) == launch.run_id), None)
    if given is None:
        version = unused if own is None else own
    elif owner(given) == launch.run_id or not (
        owner(given) or (launch.resume and files.exists(path(given)))
    ):
        version = given
    elif own is None and owner(given) is None and (launch.in_place or logger._experiment):
        version = given  # from before versions named their run, or just opened by the user
    else:
        version = unused if own is None else own
        launch.say(f"{path(given)} holds another run's logs. This run's go into {path(version)}")
    if version != given:
        logger._version, logger._experiment = version, None
    if isinstance(logger, CSVLogger) and (launch.resume or owner(version) == launch.run_id):
        last_step = launch.first_step if owner(version) == launch.run_id else math.inf
        logger._experiment = _ContinuedTable(logger.log_dir, last_step)
    _ = logger.experiment
    files.pipe_file(path(version, OWNER), launch.run_id.encode())
    if files.isfile(stale := f"{logger.log_dir}/hparams.yaml"):
        files.rm_file(stale)  # TensorBoardLogger writes it only where there is none


class _ContinuedTable(ExperimentWriter):
    """Keeps the rows of `metrics.csv` up to a step. The stock writer deletes the file."""

    def __init__(self, log_dir: str, step: float) -> None:
        super().__init__(log_dir)
        path, files = self.metrics_file_path, get_filesystem(log_dir)
        if not files.isfile(path):
            return
        reader = csv.DictReader(open_text(files.cat_file(path)))
        if "step" not in (reader.fieldnames or ()):
            files.mv(path, kept := f"{log_dir}/metrics.{files.ukey(path)[:6]}.csv")
            notice(f"{path} was saved in another form, so it starts again. Its rows are in {kept}.")
            return
        self.metrics_keys = sorted(reader.fieldnames or ())
        writer = csv.DictWriter(text := io.StringIO(), self.metrics_keys, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row for row in reader if not _is_past(row["step"], step))
        files.pipe_file(f"{path}.partial", text.getvalue().encode())
        files.mv(f"{path}.partial", path)

    def _check_log_dir_exists(self) -> None:
        pass


def _is_past(cell: str | None, step: float) -> bool:
    return not cell or (cell.isdigit() and int(cell) > step)  # a kill can cut the last row short


def _open_tracker(logger: Any, launch: LaunchState, folder: RunFolder) -> None:
    """`run.json` holds each tracker's id as the user gave it, and as it was used."""
    kind = "wandb" if isinstance(logger, WandbLogger) else "mlflow"
    given = logger.version if kind == "wandb" else logger._run_id
    own, parents = _tracker_ids(folder.record(), kind), _tracker_ids(launch.parent_record, kind)
    chosen = given
    if own and given in (None, *own):
        given, chosen = own
    elif given is not None and given in parents:
        launch.say(f"{type(logger).__name__} starts a new run, since {given} is the parent's.")
        chosen = None
    used = (_open_wandb if kind == "wandb" else _open_mlflow)(logger, chosen)
    folder.update_record(**{kind: [given, used]})


def _tracker_ids(record: dict[str, Any], kind: str) -> list[Any]:
    """An id becomes part of a path, so a stored one must be a plain name."""
    match record.get(kind):
        case [given, str(used)] if re.fullmatch(r"\w[\w.=+,@ -]*", used):
            return [given, used]
    return []


def _open_wandb(logger: Any, run_id: str | None) -> str:
    current = getattr(sys.modules.get("wandb"), "run", None)  # Lightning would log into this one
    if getattr(logger._experiment, "id", None) in _started_here:
        logger._experiment = None
    if current is not None and current.id in _started_here:
        if current.id == run_id:
            logger._experiment = current
        else:
            current.finish()
            current = None
    logger._id = logger._wandb_init["id"] = run_id
    if logger._experiment is None and current is None:
        _started_here.add(logger.experiment.id)
    return str(logger.experiment.id)


def _open_mlflow(logger: Any, run_id: str | None) -> str:
    from mlflow.exceptions import MlflowException

    if run_id is not None:
        try:
            logger._mlflow_client.update_run(run_id, status="RUNNING")
        except MlflowException as error:
            if run_id == logger._run_id or error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run_id = None  # the run's folder has moved to another tracking store
    logger._run_id, logger._initialized = run_id, False
    return str(logger.run_id)


def _log_to_mlflow(logger: Any, settings: Settings) -> None:
    """MLflow refuses to change a parameter, so a later launch's value becomes a tag."""
    values = {
        re.sub(r"[^\w/. -]", "_", key): str(value)[:250] for key, value in dotted(settings).items()
    }
    run = logger.experiment.get_run(logger.run_id).data
    logger.log_hyperparams({key: value for key, value in values.items() if key not in run.params})
    for key, value in values.items():
        if run.tags.get(f"now/{key}", run.params.get(key, value)) != value:
            logger.experiment.set_tag(logger.run_id, f"now/{key}", value)
