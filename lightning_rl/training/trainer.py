"""Lightning's Trainer, in environment steps, with a run folder and exact resume."""

import contextlib
import os
import signal
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import lightning.pytorch as pl
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch.callbacks import Callback, Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_rl import __version__
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.algorithms.restoring import restore_weights
from lightning_rl.clock import Clock
from lightning_rl.config.sb3_inputs import refuse_sb3_object
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.errors import InputError, exit_refused, first_line
from lightning_rl.process_state import left_as_found
from lightning_rl.replay.buffer import free_dropped_replays
from lightning_rl.storage.atomic import full_disk_explained
from lightning_rl.storage.checkpoint import SECTION, locate, read_checkpoint
from lightning_rl.storage.chunks import folder_beside
from lightning_rl.storage.run_folder import BEST, FORMAT, LAST, local_folder
from lightning_rl.training import options, unsupported_parts
from lightning_rl.training.checkpoint_io import AtomicCheckpointIO
from lightning_rl.training.cluster import Requeuing, slurm_job
from lightning_rl.training.feasibility import require_one_rank
from lightning_rl.training.hardware import using_threads
from lightning_rl.training.inherited_settings import take_model_settings, take_preprocessing
from lightning_rl.training.launch import Launch
from lightning_rl.training.lightning_patches import loops
from lightning_rl.training.lightning_patches.callbacks import use_averaged_weights
from lightning_rl.training.logs.best_metric import Monitor
from lightning_rl.training.logs.progress_bar import StepBar
from lightning_rl.training.logs.run_logger import RunLogger
from lightning_rl.training.output_paths import is_inside
from lightning_rl.training.ranks import Ranks, lost_ranks_explained
from lightning_rl.training.signals import Interrupted, Signals, exit_for
from lightning_rl.training.silenced_advice import quiet_lightning
from lightning_rl.validation import Bounds, Count, Number, Whole, checked, validated

PathLike = str | os.PathLike[str]


class Trainer(loops.PatchedTrainer):
    """Trains an algorithm. Every count is in environment steps.

    Args:
        max_steps: The length of the run, rounded up to whole rollouts.
        val_check_interval: Steps between evaluations, rounded to whole rollouts. This is an epoch.
        checkpoint_interval: Steps between saves of `last.ckpt`. By default `val_check_interval`.
        log_every_n_steps: Steps between logged points.
        monitor: What chooses `best.ckpt`: a tag, or `{metric: eval/cost, mode: min}`. By default
            the highest `eval/mean_reward`, or `eval/rating` in self-play. Constraints come first.
        stop_reward: End once the mean of the last 100 training episodes reaches this.
        max_episodes: End after this many training episodes.
        max_time: Stop this launch, resumably, after `DD:HH:MM:SS`, a number of seconds, or
            `{hours: 2}`.
        compile: Run the update as one compiled graph. `auto` does so from 10,000 updates up.
        threads: Torch's CPU threads. By default as many as the update can use.
        seed: Of all random streams. By default that of `seed_everything`, or else 0.
        run_dir: The run's folder. By default a new one under `default_root_dir`.
        default_root_dir: Where new run folders go.
        accelerator: `cpu` or `cuda`. `auto` takes a GPU unless the CPU is faster for this update.
        devices: How many, or which. Each is one rank. `auto` is one.
        num_nodes: How many machines.
        strategy: `auto` or `ddp`.
        precision: `32-true`, `bf16-mixed`, or on a GPU `16-mixed`. `auto` is `32-true`, but
            computes a compiled update's large products in bfloat16 on a CPU that has it.
        logger: Lightning loggers. True is TensorBoard in the run's folder.
        callbacks: Lightning callbacks.
        plugins: Lightning plugins, such as a cluster environment.
        profiler: `simple`, `advanced`, or a Lightning profiler.
        max_epochs: End after this many evaluation intervals.
        min_epochs: Hold an early stop back for this many evaluation intervals.
        min_steps: Hold an early stop back until this step.
        enable_checkpointing: Write `last.ckpt` and `best.ckpt`.
        enable_progress_bar: Show progress.
        enable_model_summary: Print the networks' sizes.
        deterministic: Use torch's deterministic algorithms, which exact resume on a GPU needs.
        benchmark: Let cuDNN search for the fastest convolutions.
        detect_anomaly: Find the operation that gives NaN. It is slow.
    """

    @validated("trainer.")
    def __init__(
        self,
        *,
        max_steps: Count = 1_000_000,
        val_check_interval: int = 10_000,
        checkpoint_interval: Count | None = None,
        log_every_n_steps: Count = 1_000,
        monitor: str | dict[str, str] | None = None,
        stop_reward: Number | None = None,
        max_episodes: Count | None = None,
        max_time: float | str | dict[str, Any] | timedelta | None = None,
        compile: bool | Literal["auto"] = "auto",
        threads: Annotated[int, Bounds(ge=1, le=4096)] | None = None,
        seed: int | None = None,
        run_dir: PathLike | None = None,
        default_root_dir: str | Path = "checkpoints",
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: Count = 1,
        strategy: str | Strategy = "auto",
        precision: str | int | None = "32-true",
        logger: bool | Logger | list[Logger] | None = True,
        callbacks: list[Callback] | Callback | None = None,
        plugins: list[ClusterEnvironment | Precision] | ClusterEnvironment | None = None,
        profiler: str | Profiler | None = None,
        max_epochs: Count | None = None,
        min_epochs: Whole | None = None,
        min_steps: Whole | None = None,
        enable_checkpointing: bool = True,
        enable_progress_bar: bool = True,
        enable_model_summary: bool = False,
        deterministic: bool | Literal["warn"] | None = None,
        benchmark: bool | None = None,
        detect_anomaly: bool = False,
        **refused: Any,
    ) -> None:
        self._refuse_unknown("trainer", refused)
        self.compile, self.threads = compile, threads
        self.has_seed = seed is not None or "PL_GLOBAL_SEED" in os.environ
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.seed = checked("seed_everything", seed, options.Seed)
        self.run_dir = None if run_dir is None else local_folder("run_dir", run_dir)
        self.run_name = None
        self.saves = enable_checkpointing
        self.monitor = Monitor.from_setting(monitor)
        self.logs_to_run_dir = logger is True or logger is None
        self.detects_anomalies = detect_anomaly
        self.as_written, self.assigned, self.confined = {}, {}, []
        self.ranks, self.signals, self.run_logger = Ranks(), Signals(), RunLogger()
        self.clock = Clock()
        self.launch: Launch | None = None
        self._start: tuple[PathLike | None, bool] = (None, False)
        self._saving: tuple[Path, bool] = (Path(), False)
        given = unsupported_parts.checked("callbacks", callbacks)
        if not isinstance(profiler, str):
            unsupported_parts.checked("profiler", profiler)
        if enable_progress_bar and not any(isinstance(one, ProgressBar) for one in given):
            given = [*given, StepBar(self.run_logger)]
        if enable_model_summary and not any(isinstance(one, ModelSummary) for one in given):
            given = [*given, ModelSummary()]
        extensions = unsupported_parts.checked("plugins", plugins)
        holders = [*extensions, getattr(strategy, "cluster_environment", None)]
        self.requeuing = Requeuing(next((p for p in holders if hasattr(p, "auto_requeue")), None))
        own_precision = any(isinstance(plugin, Precision) for plugin in extensions)
        chosen: Any = None if own_precision else options.checked_precision(precision)
        self.picks_precision, chosen = chosen == "auto", "32-true" if chosen == "auto" else chosen
        try:
            with quiet_lightning():
                place = options.placement(
                    accelerator, strategy, devices, num_nodes, [*extensions, AtomicCheckpointIO()]
                )
                if chosen == "16-mixed" and place["accelerator"] == "cpu":
                    raise InputError(
                        "trainer.precision: 16-mixed needs a GPU. On a CPU use bf16-mixed."
                    )
                pl.Trainer.__init__(
                    self,
                    **place,
                    log_every_n_steps=log_every_n_steps,
                    precision=chosen,
                    logger=False
                    if self.logs_to_run_dir
                    else unsupported_parts.checked("logger", logger) or False,
                    callbacks=[self.run_logger, *given],
                    profiler=profiler or loops.NoProfiler(),
                    enable_checkpointing=self.saves
                    and any(isinstance(c, Checkpoint) for c in given),
                    enable_progress_bar=enable_progress_bar,
                    enable_model_summary=False,
                    deterministic=deterministic,
                    benchmark=benchmark,
                    detect_anomaly=detect_anomaly,
                    num_sanity_val_steps=0,
                    inference_mode=False,
                    use_distributed_sampler=False,
                    enable_autolog_hparams=False,
                )
        except InputError:
            raise
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise InputError(f"trainer: {first_line(error)}") from error
        left_open = (accelerator, strategy, devices, chosen) == ("auto", "auto", "auto", "32-true")
        self.optional_gpu = None
        if left_open and (place["accelerator"], place["strategy"]) == ("cuda", "auto"):
            self.optional_gpu = (self.accelerator, self.strategy.root_device)
        self.install_loops()
        self.max_steps, self.min_steps = max_steps, min_steps
        self.max_epochs, self.min_epochs = max_epochs, min_epochs
        self.max_episodes, self.stop_reward, self.max_time = max_episodes, stop_reward, max_time
        self.checkpoint_interval = checkpoint_interval
        self.default_root_dir = default_root_dir or "."
        self.eval_interval = options.steps_between_evaluations(val_check_interval)
        self.assigned.clear()

    def fit(  # type: ignore[override]
        self,
        model: Algorithm,
        datamodule: EnvDataModule,
        ckpt_path: PathLike | None = None,
        init_from: PathLike | None = None,
        trust_checkpoint: bool = False,
    ) -> None:
        """Train. After Ctrl-C or SIGTERM it saves, then raises KeyboardInterrupt or SystemExit.

        Args:
            model: An algorithm.
            datamodule: Its environments.
            ckpt_path: A run folder or checkpoint to resume: in place, or as a fork into `run_dir`.
                The seed and the settings that were left to default are then the run's own.
            init_from: A run folder or checkpoint whose weights and normalizers start a new run.
                From another algorithm, the run takes those that fit.
            trust_checkpoint: Import the code that such settings name.
        """
        for given in (model, ckpt_path, init_from):
            refuse_sb3_object(given)
        if not isinstance(model, Algorithm) or not isinstance(datamodule, EnvDataModule):
            raise InputError("fit() takes an algorithm, such as SAC(), and an EnvDataModule.")
        self._start, self.launch = (init_from, trust_checkpoint), None
        if not hasattr(model, "policy"):
            datamodule.give_back()
        free_dropped_replays()
        try:
            self._call(super().fit, model, datamodule=datamodule, ckpt_path=self._named(ckpt_path))
        except Interrupted:
            pass
        except InputError:
            if self.launch is not None:
                self.launch.claim.undo()  # only now, as Lightning closes the logs on its way out
            raise
        if self.launch is not None and self.launch.paused_by:
            if self.is_global_zero:
                self.requeuing.after(self.launch.paused_by)
            raise exit_for(self.launch.paused_by)

    def validate(  # type: ignore[override]
        self,
        model: Evaluator | None = None,
        datamodule: EnvDataModule | None = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = False,
    ) -> Any:
        """Score a model, on other episodes than those of the evaluations during `fit`."""
        model = model or self.lightning_module  # type: ignore[assignment]
        data = datamodule or getattr(self, "datamodule", None)
        refuse_sb3_object(model)
        if not isinstance(model, Evaluator) or not isinstance(data, EnvDataModule):
            raise InputError("validate() takes an algorithm and an EnvDataModule.")
        if not data.eval_episodes:
            raise InputError("data.eval_episodes: must be at least 1 to validate, got 0.")
        if ckpt_path is not None and isinstance(model, Algorithm):
            path = locate(self._named(ckpt_path))
            take_model_settings(model, (checkpoint := read_checkpoint(path))[SECTION], path, False)
            restore_weights(model, checkpoint, path)
        if not hasattr(model, "policy") and model.baseline is None:
            raise InputError(
                "ckpt_path: the model is untrained. Give a checkpoint or a run folder."
            )
        if model.baseline is None:
            take_preprocessing(data, model.policy.spec.preprocessing)
        self.limit_val_batches = 1.0
        return self._call(super().validate, model, datamodule=data, verbose=verbose)

    def save_checkpoint(
        self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Save atomically. Unless `weights_only`, replay goes into a folder beside the file."""
        launch = self.launch
        if self.interrupted and not (launch and launch.started and self.run_dir.exists()):
            return  # a callback that saves on an exception, in a launch that was refused
        path = local_folder("save_checkpoint()", filepath)
        if launch is not None and launch.started:
            self.run_logger.catch_up()
            launch.require_folder()
        whole = not weights_only and self.run_logger.learned_at == self.steps > 0
        self._saving = (path, whole)
        # Lightning puts averaged weights into a checkpoint only if it is whole.
        before = use_averaged_weights(self.callbacks, self.lightning_module, not whole)
        try:
            super().save_checkpoint(path, not whole, storage_options)
        finally:
            use_averaged_weights(self.callbacks, self.lightning_module, before)
        if whole and launch is not None:
            for member in launch.model.team:
                member.feed.after_save(folder_beside(path))

    def checkpoint_section(self) -> dict[str, Any]:
        """This package's part of the checkpoint that is being saved."""
        launch = self.launch
        if launch is None:
            raise InputError("save_checkpoint() needs a model that this Trainer has fitted.")
        section = {
            "format": FORMAT,
            "version": __version__,
            "steps": self.steps,
            "horizon": launch.horizon,
            "settings": launch.settings(),
            "policy": launch.model.policy.describe(),
        }
        if teammates := launch.model.teammates:
            section["teammates"] = [
                {"policy": one.policy.describe(), "weights": one.state_dict()} for one in teammates
            ]
        if launch.model.blueprint.inherited is not None:
            section["inherits"] = True
        path, whole = self._saving
        if not is_inside(path, self.run_dir):
            section["run_id"] = launch.run_id
        return {**section, "progress": launch.saver.progress(path)} if whole else section

    @property
    def is_log_due(self) -> bool:
        """Whether the latest batch completed a logging interval."""
        return self.launch is not None and self.launch.is_log_due

    def on_evaluation_step(self, finished: int) -> bool:
        """Called between the steps of an evaluation. True abandons it, for a signal or the time."""
        if self.state.fn == "fit" and self.launch is not None:
            return self.launch.stop_reason(in_evaluation=True) is not None
        if isinstance(bar := self.progress_bar_callback, StepBar):
            bar.on_episodes_played(finished)
        return False

    def abandon_evaluation(self) -> None:
        """Leave the loops. The evaluation is repeated when the run resumes."""
        assert self.launch is not None
        use_averaged_weights(self.callbacks, self.lightning_module, False)
        self.launch.pause_if_asked(in_evaluation=True)

    def _named(self, ckpt_path: Any) -> Any:
        files = {"best": BEST, "last": LAST}
        return self.run_dir / files[ckpt_path] if ckpt_path in files and self.run_dir else ckpt_path

    def _call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.signals = Signals()
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        try:
            with left_as_found(), quiet_lightning(), lost_ranks_explained(), full_disk_explained():
                return method(*args, **kwargs)
        except (MisconfigurationException, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping"):
                raise
            raise InputError(f"trainer.callbacks: {first_line(error)}") from error
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                # Lightning turns it into exit 1, and ignores Ctrl-C from then on.
                signal.signal(signal.SIGINT, on_ctrl_c)
                raise error.__context__ from None
            raise

    def around_run(self, model: pl.LightningModule, ckpt_path: Any, run: Any) -> Any:
        """Open the data, and for `fit` the run's folder, in every rank's process."""
        self.strategy.connect(model)
        self.strategy.setup_environment()
        self.ranks = Ranks(self.world_size, self.global_rank)
        # A task of srun that trains alone must log as rank 0.
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        data = self.datamodule
        with contextlib.ExitStack() as cleanup:
            if self.state.fn != "fit":
                assert isinstance(model, Evaluator)
                cleanup.callback(data.close)
                cleanup.enter_context(using_threads(self.threads or 1))
                for scenario in (None, *data.scenarios):
                    envs = data.open_evaluation(scenario)
                    if model.baseline is None:
                        envs.require_fit(model.policy.spec)
                    if envs.roster is None:
                        data.game.require_unused()
                    else:
                        require_one_rank(self.world_size)
                self.loggers = [] if self.logs_to_run_dir else self.loggers
                return run(model)
            self.clock = Clock()
            assert isinstance(model, Algorithm)
            launch = self.launch = Launch(self, model, self.run_logger, cleanup)
            self.hand_over(launch)
            try:
                if launch.prepare(ckpt_path, *self._start):
                    with self.signals.caught(self.requeuing.signal if slurm_job() else None):
                        run(model, launch.resume.path if launch.resume else None, True)
            except SystemExit as error:
                launch.claim.close(failure := exit_refused(error))
                raise failure from error
            except BaseException as error:
                launch.claim.close(error)
                raise
            launch.claim.close()
            self.state.status = pl.trainer.states.TrainerStatus.FINISHED
            return None
