"""One call of `fit`: from settings to a claimed folder and a running loop."""

import contextlib
import functools
import zlib
from pathlib import Path
from typing import Any

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.restoring import load_team, restore_weights
from lightning_rl.config.comparison import learning_changes
from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.data.data_module import Earlier
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.optim.cuda_graph import CudaGraphs
from lightning_rl.storage.atomic import writing
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint
from lightning_rl.storage.size_guard import sized_by
from lightning_rl.training import hardware, output_paths, unsupported_parts
from lightning_rl.training.checkpoint_io import RunFolderLogger
from lightning_rl.training.feasibility import (
    OpenedData,
    check_feasible,
    open_data,
    require_one_rank,
)
from lightning_rl.training.ineffective_settings import unused_settings
from lightning_rl.training.inherited_settings import (
    take_fine_tuning,
    take_preprocessing,
    take_run_settings,
)
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.lightning_patches.callbacks import corrected
from lightning_rl.training.lightning_patches.loggers import open_loggers
from lightning_rl.training.logs.run_logger import RunLogger
from lightning_rl.training.model_runtime import ModelRuntime
from lightning_rl.training.random_streams import seed_streams
from lightning_rl.training.resuming import (
    Resume,
)
from lightning_rl.training.run_lock import Claim
from lightning_rl.training.saving import Saver
from lightning_rl.training.trainer_base import TrainerBase
from lightning_rl.training.warm_start import WarmStart
from lightning_rl.transfers import is_host

_ROUTES = {
    "default": "",
    "onednn": " with large products in oneDNN",
    "bfloat16": " with large products in bfloat16",
}


class Launch(LaunchState):
    """One call of `fit`. Nothing is written until every check has passed."""

    def __init__(
        self,
        trainer: TrainerBase,
        model: Algorithm,
        run_logger: RunLogger,
        cleanup: contextlib.ExitStack,
    ) -> None:
        super().__init__(trainer, model, cleanup)
        self.run_logger, self.saver = run_logger, Saver(self, run_logger)
        self.claim = Claim(self, self.saver, run_logger)

    def prepare(self, ckpt_path: Any, init_from: Any, trusted: bool) -> bool:
        """Check, build and claim the folder. False if the run is already finished."""
        trainer, model, ranks = self.trainer, self.model, self.trainer.ranks
        self._init_from = init_from or _own_weights(model, trainer.seed)
        output_paths.check_folders(trainer)
        origin = ranks.from_first(lambda: self.claim.find_origin(ckpt_path))
        self.in_place = origin.in_place
        with ranks.refusing_together():
            checkpoint = origin.checkpoint and read_checkpoint(origin.checkpoint)
            if checkpoint and origin.checkpoint:
                take_run_settings(trainer, model, checkpoint[SECTION], origin.checkpoint, trusted)
                self.horizon = checkpoint[SECTION]["horizon"]
                earlier = checkpoint[SECTION]["settings"].get("init_from")
                self._init_from = init_from or earlier
                self.resume = Resume.check(origin, checkpoint, self.given_settings())
            elif init_from is not None and not PLACEHOLDER.fullmatch(str(init_from)):
                take_fine_tuning(model, self.data, init_from, trainer.max_steps)
                model.trainer = trainer  # a constructor forgets it
        self.earlier_best = ranks.from_first(self.claim.check_history)
        if checkpoint and origin.checkpoint and self.claim.is_finished(origin):
            restore_weights(model, checkpoint, origin.checkpoint)  # for a script that goes on
            return False
        if origin.finished:
            self.say(f"The run in {origin.folder} is already finished. It kept no checkpoint.")
            return False
        self.data.game.trust(trusted)
        with ranks.refusing_together():
            if self.resume is not None:
                self.resume.refuse_standstill(model.drivers(), trainer.max_steps)
            opened = self._open_and_build(checkpoint, origin.checkpoint, init_from)
        steps = model.steps_per_rollout * opened.envs * ranks.count
        self.batch_steps = 1 if self.data.envs is None else steps
        self.epoch_steps = self.whole_batches(trainer.eval_interval)
        self._choose_hardware(opened.envs)
        with ranks.refusing_together():
            device = trainer.strategy.root_device
            model.feed.open(self.data.envs, opened.source, device, trainer.is_global_zero)
            if self.resume is not None:
                checksum = model.feed.dataset.checksum if model.feed.dataset else None
                self.resume.refuse_other_steps(checksum, origin.requested)
        self._compare_ranks()
        trainer.run_dir, self.run_id = ranks.from_first(lambda: self.claim.take(origin))
        self.run_logger.begin(self)
        trainer.limit_val_batches = 1.0 if self.data.eval_envs is not None else 0
        if trainer.logs_to_run_dir:
            trainer.loggers = [RunFolderLogger(trainer.run_dir)]
        return True

    def _open_and_build(self, checkpoint: Any, path: Path | None, init_from: Any) -> OpenedData:
        """Make the networks, check them against the data, and give them their first weights."""
        trainer, model, rank = self.trainer, self.model, self.trainer.ranks.rank
        warm_start = earlier = None
        if checkpoint and path:
            earlier = Earlier(EnvSpec.rebuild(checkpoint[SECTION]["policy"]["spec"]), "ckpt_path")
            if checkpoint[SECTION].get("inherits"):
                model.inherit(checkpoint[SECTION]["policy"], path)
        elif init_from is not None:
            warm_start = WarmStart(init_from, model)
            earlier = Earlier(warm_start.spec, "init_from")
            take_preprocessing(self.data, warm_start.spec.preprocessing)
        elif self._init_from is not None:
            take_preprocessing(self.data, model.policy.spec.preprocessing)
        self.cleanup.callback(self.data.close)
        seed_streams(trainer.seed + rank)
        opened = open_data(model, self.data, trainer.seed, rank, trainer.num_devices, earlier)
        envs = self.data.envs
        seed_streams(trainer.seed)
        # An orthogonal matrix's rounding depends on the threads.
        with hardware.using_threads(1), sized_by(path):
            model.ensure_built(opened.spec)
            model.ensure_team(opened.further)
        if opened.spec.seats is not None:
            require_one_rank(trainer.world_size)
        model.untouched_seed = None if self._init_from or checkpoint else trainer.seed
        check_feasible(model, opened, trainer.num_devices)
        if envs is not None and envs.roster is None:
            envs.use_observed_mask(model.policy.spec.mask_in_obs)
        self.monitor = trainer.monitor.for_run(self.data, model.held_out_tags)
        unsupported_parts.check_callbacks(trainer.callbacks, model)
        if checkpoint and path:
            load_team(model, checkpoint, path)
        for message in warm_start.apply() if warm_start else ():
            self.say(message)
        return opened

    def open_parts(self) -> None:
        """Fit Lightning's callbacks, loggers and profiler to this run, before any of them runs."""
        trainer = self.trainer
        output_paths.check_folders(trainer)
        for message in (
            *unsupported_parts.check_callbacks(trainer.callbacks, self.model),
            output_paths.settle(trainer),
        ):
            if message:
                self.say(message)
        for callback in trainer.callbacks:
            self.cleanup.enter_context(corrected(callback, self))
        if self.folder is not None:
            with writing("the files of trainer.logger"):
                open_loggers(self, self.folder)

    def start(self) -> None:
        """Connect the learner and restore its progress. Lightning has restored the rest."""
        trainer, model = self.trainer, self.model
        model.untouched_seed = None
        run = (trainer.clock, trainer.ranks, trainer.seed, self.horizon, self.epoch_steps)
        self.saver.runtime = ModelRuntime(model, self.data, *run, trainer.scaler)
        for warning in (*unused_settings(model, self.data), *hardware.detours(self)):
            self.say(warning)
        if self.resume is None and PLACEHOLDER.fullmatch(str(self._init_from)):
            self.say(
                "This is a new run from the weights that the model already has, and any replay "
                "starts empty. For a run from the seed alone, make a new model. To go on with the "
                "earlier run, give fit its folder as ckpt_path."
            )
        self.started = True
        if self.resume is not None:
            self.saver.restore(self.resume)
        for member in model.team if self._compile else ():
            self._take_fast_path(member)
        supply = "a step for each update"
        if (envs := self.data.envs) is not None:
            place = f"{envs.workers} worker(s)" if envs.workers else "process"
            place = f"tensors on {envs.tensors.device}" if envs.tensors else place
            supply = f"{envs.count} environment(s) in {place}"
        for member in model.team:
            if seats := member.policy.spec.seats:
                agents = ", ".join(seats["agents"][:6]) + ", ..." * (len(seats["agents"]) > 6)
                self.say(f"The policy {seats['policy']} plays {agents}.")
        self.say(
            f"{type(model).__name__} on {self.env_name()}: {model.device.type}"
            + self._device_reason
            + (f" x {trainer.world_size}" if trainer.world_size > 1 else "")
            + f", {self.threads} thread(s), {supply}, "
            + ("compiled" if model.updater.fast_path.compiled else "eager")
            + " update"
            + _ROUTES[
                model.updater.fast_path.route if model.updater.fast_path.compiled else "default"
            ]
            + f". {f'Resuming at step {model.steps:,} in' if self.resume else 'Writing to'} "
            + f"{trainer.run_dir}"
        )
        if self.resume and self.resume.progress["route"] != self.route and self._compile:
            self.say("Its products now take another route, so it rounds differently from here.")
        for key, (old, new) in self.resume.changes.items() if self.resume else ():
            self.say(f"{key} changes from {old!r} to {new!r}.")

    def _take_fast_path(self, model: Algorithm) -> None:
        trainer, weights = self.trainer, [*model.parameters(), *model.buffers()]
        graphed = not is_host(model.device) and trainer.world_size == 1
        model.updater.compile(weights, graphed, trainer.ranks.all, self._obstacle)
        path = model.updater.fast_path
        path.say, path.route = self.say, self.route
        if not graphed:
            path.direct = hardware.direct_calls(trainer, model)
        if graphed and path.compiled and model.policy.spec.seats is None:  # a game's rows vary
            model.player.capture = functools.partial(CudaGraphs, name="Acting")
        if trainer.world_size == 1:  # ranks can agree to stop only between batches
            path.while_compiling = trainer.signals.interrupting

    def _compare_ranks(self) -> None:
        first, *others = self.trainer.ranks.gather(self.given_settings())
        changes = {key for other in others for key in learning_changes(first, other)}
        for key in sorted(changes - {"data.env_kwargs"}):  # which may name each rank's device
            raise InputError(
                f"{key}: differs between processes that train one agent together. For separate "
                "runs, set trainer.devices: 1."
            )

    def _choose_hardware(self, envs: int) -> None:
        """A resume keeps the earlier choices, which affect rounding, unless the user overrules."""
        trainer, model, resume = self.trainer, self.model, self.resume
        self._device_reason = hardware.choose_device(
            trainer, model, envs, resume, self.data.tensors
        )
        device = trainer.strategy.root_device
        threads = hardware.choose_threads(model, envs, device, trainer.num_devices)
        updates = model.feed.planned_updates(
            trainer.max_steps, self.batch_steps, trainer.world_size
        )
        wanted = updates >= hardware.WORTH_COMPILING
        if resume is not None:
            threads = min(resume.progress["threads"], hardware.usable_cores())
            earlier = resume.section["settings"]["trainer"]
            longer = trainer.max_steps > earlier.get("max_steps", 0)
            wanted = resume.progress["compiled"] or (wanted and longer)
        self.threads = trainer.threads or threads
        self._compile = wanted if trainer.compile == "auto" else trainer.compile
        self.route = hardware.choose_route(trainer, resume)
        self._obstacle = hardware.compile_obstacle(trainer, model)
        hardware.keep_freed_memory()
        self.cleanup.enter_context(hardware.using_threads(self.threads))


def _own_weights(model: Algorithm, seed: int) -> str | None:
    """What `init_from` records for a model with weights that the seed does not give."""
    if not hasattr(model, "policy") or model.untouched_seed == seed:
        return None
    checksum = 0
    for weight in model.parameters():
        checksum = zlib.crc32(weight.detach().float().numpy(force=True).tobytes(), checksum)
    return f"<python object weights {checksum:08x}>"
