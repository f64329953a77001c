"""Joining a model to its environments, its optimizers and its replay, for one run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.offline import OfflineAlgorithm
from lightning_rl.algorithms.on_policy import OnPolicyAlgorithm
from lightning_rl.clock import Clock
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.data.streams import DatasetStream, TransitionStream
from lightning_rl.errors import notice
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.evaluation import stream_seed
from lightning_rl.experience.exploration import ActionNoise, HeldNoise, PeriodicNoise
from lightning_rl.experience.reward_scaling import RewardScaler
from lightning_rl.optim.schedules import Schedule
from lightning_rl.optim.step import GradientStep
from lightning_rl.optim.updater import Updater
from lightning_rl.policy.player import Player
from lightning_rl.replay import ReplayFiles
from lightning_rl.storage.chunks import MissingRowsError
from lightning_rl.training.ranks import Ranks
from lightning_rl.transfers import is_host

_WORTH_A_COPY = 32
"""Vector steps between updates from which acting on a host copy of a GPU's weights is faster."""


class Wiring:
    """Gives a model what it runs with, and saves and restores that between launches.

    The networks must be on their device, and Lightning must have made the optimizers.

    Args:
        model: The algorithm.
        data: Its open environments.
        clock: The trainer's.
        ranks: The run's processes.
        seed: The run's.
        horizon: The length of a schedule that gives none.
        epoch_steps: Steps between evaluations.
        scaler: That of 16-bit training, or None.
    """

    def __init__(
        self,
        model: Algorithm,
        data: EnvDataModule,
        clock: Clock,
        ranks: Ranks,
        seed: int,
        horizon: int,
        epoch_steps: int,
        scaler: Any,
    ) -> None:
        self.model, self.ranks = model, ranks
        if isinstance(model, OnPolicyAlgorithm):
            model.freeze_modes()
        on_gpu, has_tensors = not is_host(model.device), data.tensors is not None
        model.clock, model.ranks, model.defers_reads = clock, ranks, on_gpu or has_tensors
        copies_weights = model.steps_per_rollout >= _WORTH_A_COPY and not has_tensors
        model.player = Player(model.policy, copies_weights)
        model.rng = np.random.default_rng(stream_seed("exploration", seed, ranks.rank))
        self.collector: Collector | None = None
        if data.envs is None:
            assert isinstance(model, OfflineAlgorithm)
            data.stream = DatasetStream(model.draw, clock, epoch_steps)
        else:
            self.collector = model.collector = Collector(
                data.envs, model.player, model.behavior, ranks.count, clock
            )
            waits = on_gpu and not has_tensors  # for each action, which the host must have
            model.collector.checks_actions = waits
            model.collector.acts_ahead = waits and isinstance(model, OffPolicyAlgorithm)
            data.stream = TransitionStream(
                model.collector, model.steps_per_rollout, epoch_steps, data.curriculum
            )
        schedules = [module for module in model.modules() if isinstance(module, Schedule)]
        for schedule in (*schedules, *data.curriculum.schedules.values()):
            schedule.horizon = horizon
        rates = {role: model.rate(role) for role in ("actor", "critic")}
        steps = _gradient_steps(model, ranks.count, scaler)
        model.updater = Updater(steps, rates, schedules, model.defers_reads, model.critic_warmup)
        for module, name in self._carried().values():
            setattr(module, name, None)
        self._replay_files = None
        if model.dataset is not None:
            model.start_statistics(model.dataset)
        if isinstance(model, OffPolicyAlgorithm) and data.envs is not None:
            model.start_replay(data.envs)
            self._replay_files = ReplayFiles(model.replay, ranks.rank)
        model.connect()

    def state_dict(self, replay_folder: Path) -> dict[str, Any]:
        """What this rank needs to go on exactly, besides weights, optimizers and episodes."""
        model = self.model
        state: dict[str, Any] = {
            **model.progress_state(replay_folder),
            "rng": model.rng.bit_generator.state,
            "updater": model.updater.state_dict(),
            "carried": {key: getattr(*place) for key, place in self._carried().items()},
        }
        if model.dataset is not None:
            state["dataset"] = model.dataset.checksum
        if isinstance(model, OffPolicyAlgorithm) and self._replay_files is not None:
            state |= {"updates": model.updates, "warm_up_from": model.warm_up_from}
            if model.hindsight:
                state["goals_seen"] = model.goal_rules.seen
            state["replay"] = self._replay_files.save(replay_folder)
        return state

    def load_state_dict(self, state: dict[str, Any], replay_folder: Path) -> None:
        """Undo `state_dict`. Without its files, a replay starts empty, with a new warm-up."""
        model = self.model
        model.rng.bit_generator.state = state["rng"]
        model.updater.load_state_dict(state["updater"])
        for key, (module, name) in self._carried().items():
            setattr(module, name, state["carried"].get(key))
        if isinstance(model, OffPolicyAlgorithm):
            self._load_replay(model, state, replay_folder)
        model.load_progress_state(state, replay_folder)

    def _load_replay(
        self, model: OffPolicyAlgorithm, state: dict[str, Any], replay_folder: Path
    ) -> None:
        assert self._replay_files is not None
        model.updates, model.warm_up_from = state["updates"], state["warm_up_from"]
        if model.hindsight:
            model.goal_rules.seen = state.get("goals_seen", model.goal_rules.seen)
        problem = None
        try:
            self._replay_files.load(replay_folder, state["replay"])
        except MissingRowsError as error:
            problem = str(error)
        # Every rank must make the same updates, so all wait for one that lost its replay.
        if problem := next(filter(None, self.ranks.gather(problem)), None):
            model.warm_up_from = model.steps
            notice(
                f"Warning: the replay cannot be restored: {problem}. It fills again from here, "
                f"with a new warm-up of {model.learning_starts:,} steps."
            )

    def after_save(self, replay_folder: Path) -> None:
        """Delete the replay files that the checkpoint now in place does not list."""
        if self._replay_files is not None:
            self._replay_files.prune(replay_folder)

    def _carried(self) -> dict[str, tuple[nn.Module, str]]:
        return {
            f"{path}.{name}": (module, name)
            for path, module in self.model.named_modules()
            if isinstance(
                module, Algorithm | RewardScaler | ActionNoise | HeldNoise | PeriodicNoise
            )
            for name in module.carried
        }


def _gradient_steps(model: Algorithm, ranks: int, scaler: Any) -> Sequence[GradientStep]:
    wrappers: Any = LightningModule.optimizers(model)
    limits = (model.max_grad_norm, model.max_grad_value, ranks)
    return [
        GradientStep(wrapper.optimizer, *limits, model.manual_backward, wrapper.step, scaler)
        for wrapper in (wrappers if isinstance(wrappers, list) else [wrappers])
    ]
