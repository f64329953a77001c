"""What a model runs with during one launch: its collector, player, updater and feed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.clock import Clock
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.data.streams import DatasetStream, TransitionStream
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.evaluation import stream_seed
from lightning_rl.experience.exploration import ActionNoise, HeldNoise, PeriodicNoise
from lightning_rl.experience.reward_scaling import RewardScaler
from lightning_rl.optim.schedules import Schedule
from lightning_rl.optim.step import GradientStep
from lightning_rl.optim.updater import Updater
from lightning_rl.policy.player import Player
from lightning_rl.training.ranks import Ranks
from lightning_rl.transfers import Traffic

_WORTH_A_COPY = 32
"""Vector steps between updates from which acting on a host copy of a GPU's weights is faster."""


class ModelRuntime:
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
        self.model, feed = model, model.feed
        traffic = Traffic.between(model.device, data.tensors)
        model.clock, model.ranks = clock, ranks
        for module, name in self._carried().values():
            setattr(module, name, None)
        feed.start(data.envs)
        copies_weights = model.steps_per_rollout >= _WORTH_A_COPY and traffic.has_arrays
        model.player = Player(model.policy, copies_weights)
        model.rng = np.random.default_rng(stream_seed("exploration", seed, ranks.rank))
        self.collector: Collector | None = None
        if data.envs is None:
            data.stream = DatasetStream(feed.draw, clock, epoch_steps)
        else:
            self.collector = model.collector = Collector(
                data.envs, model.player, model.behavior, ranks.count, clock
            )
            model.collector.checks_actions = traffic.waits_for_actions
            model.collector.acts_ahead = traffic.waits_for_actions and feed.acts_ahead
            data.stream = TransitionStream(
                model.collector, model.steps_per_rollout, epoch_steps, data.curriculum
            )
        schedules = [module for module in model.modules() if isinstance(module, Schedule)]
        for schedule in (*schedules, *data.curriculum.schedules.values()):
            schedule.horizon = horizon
        rates = {role: model.optimizer_factory.rate(role) for role in ("actor", "critic")}
        steps = _gradient_steps(model, ranks.count, scaler)
        model.updater = Updater(steps, rates, schedules, traffic.defers_reads, model.critic_warmup)

    def state_dict(self, replay_folder: Path) -> dict[str, Any]:
        """What this rank needs to go on exactly, besides weights, optimizers and episodes."""
        model = self.model
        return {
            **model.progress_state(replay_folder),
            "rng": model.rng.bit_generator.state,
            "updater": model.updater.state_dict(),
            "carried": {key: getattr(*place) for key, place in self._carried().items()},
            **model.feed.state_dict(replay_folder),
        }

    def load_state_dict(self, state: dict[str, Any], replay_folder: Path) -> None:
        """Undo `state_dict`."""
        model = self.model
        model.rng.bit_generator.state = state["rng"]
        model.updater.load_state_dict(state["updater"])
        for key, (module, name) in self._carried().items():
            setattr(module, name, state["carried"].get(key))
        model.feed.load_state_dict(state, replay_folder)
        model.load_progress_state(state, replay_folder)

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
