"""What a model runs with during one launch: its collector, player, updater and feed."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.clock import Clock
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.data.streams import DatasetStream, TransitionStream
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.constraints import Constraints
from lightning_rl.experience.evaluation import stream_seed
from lightning_rl.experience.exploration import ActionNoise, HeldNoise, PeriodicNoise
from lightning_rl.experience.games.collector import GameCollector, Pupil
from lightning_rl.experience.reward_scaling import RewardScaler
from lightning_rl.optim.schedules import Schedule
from lightning_rl.optim.step import GradientStep
from lightning_rl.optim.updater import Updater
from lightning_rl.policy.player import Player
from lightning_rl.training.ranks import Ranks
from lightning_rl.transfers import Traffic

_CARRIERS = (Algorithm, RewardScaler, Constraints, ActionNoise, HeldNoise, PeriodicNoise)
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
        self.model, traffic = model, Traffic.between(model.device, data.tensors)
        self._further_optimizers: list[
            Optimizer
        ] = []  # of teammates. Lightning has the first policy's.
        for place, member in enumerate(model.team):
            member.to(model.device).trainer = model.trainer
            member.clock, member.ranks, member.place = clock, ranks, place
            for module, name in _carried(member).values():
                setattr(module, name, None)
            member.feed.start(data.envs)
            copies_weights = member.steps_per_rollout >= _WORTH_A_COPY and traffic.has_arrays
            member.player = Player(member.policy, copies_weights)
            member.rng = np.random.default_rng(stream_seed("exploration", seed, ranks.rank + place))
            schedules = [module for module in member.modules() if isinstance(module, Schedule)]
            for schedule in (*schedules, *data.curriculum.schedules.values()):
                schedule.horizon = horizon
            rates = {role: member.optimizer_factory.rate(role) for role in ("actor", "critic")}
            limits = (member.max_grad_norm, member.max_grad_value, ranks.count)
            steps = [
                GradientStep(optimizer, *limits, model.manual_backward, step, scaler)
                for optimizer, step in self._steps_of(member)
            ]
            member.updater = Updater(
                steps, rates, schedules, traffic.defers_reads, member.critic_warmup
            )
        self.collector: Collector | None = None
        if data.envs is None:
            data.stream = DatasetStream(model.feed.draw, clock, epoch_steps)
            return
        if data.envs.roster is None:
            model.collector = Collector(data.envs, model.player, model.behavior, ranks.count, clock)
            if model.constraints is not None:
                model.collector.cost_keys = [*model.constraints.limits]
                model.constraints.horizon = horizon
            model.collector.checks_actions = traffic.waits_for_actions
            model.collector.acts_ahead = traffic.waits_for_actions and model.feed.acts_ahead
        else:
            pupils, own_seed = list(map(_pupil, model.team)), stream_seed("opponents", seed)
            model.collector = GameCollector(data.envs, pupils, data.game, clock, own_seed)
        self.collector = model.collector
        data.stream = TransitionStream(
            model.collector, model.steps_per_rollout, epoch_steps, data.curriculum
        )

    def state_dict(self, replay_folder: Path) -> dict[str, Any]:
        """What this rank needs to go on exactly, besides weights, optimizers and episodes."""
        first, *others = (_state_of(member, replay_folder) for member in self.model.team)
        optimizers = [optimizer.state_dict() for optimizer in self._further_optimizers]
        return first | ({"teammates": others, "optimizers": optimizers} if others else {})

    def load_state_dict(self, state: dict[str, Any], replay_folder: Path) -> None:
        """Undo `state_dict`."""
        for optimizer, saved in zip(
            self._further_optimizers, state.get("optimizers", ()), strict=False
        ):
            optimizer.load_state_dict(saved)
        for model, own in zip(self.model.team, (state, *state.get("teammates", ())), strict=True):
            model.rng.bit_generator.state = own["rng"]
            model.updater.load_state_dict(own["updater"])
            for key, (module, name) in _carried(model).items():
                setattr(module, name, own["carried"].get(key))
            model.feed.load_state_dict(own, replay_folder)
            model.load_progress_state(own, replay_folder)

    def _steps_of(self, member: Algorithm) -> list[tuple[Optimizer, Callable[[], object]]]:
        """Each optimizer, with a step that goes through Lightning's precision plugin."""
        if member is self.model:
            return [(x.optimizer, x.step) for x in _listed(LightningModule.optimizers(member))]
        self._further_optimizers += (own := _listed(member.configure_optimizers()))
        step = self.model.trainer.strategy.optimizer_step
        return [(x, functools.partial(step, x, lambda: None)) for x in own]


def _pupil(model: Algorithm) -> Pupil:
    length = None if model.feed.stores else model.steps_per_rollout
    by_row = any(getattr(module, "by_row", False) for module in model.modules())
    return Pupil(model.player, model.behavior, length, by_row)


def _state_of(model: Algorithm, replay_folder: Path) -> dict[str, Any]:
    return {
        **model.progress_state(replay_folder),
        "rng": model.rng.bit_generator.state,
        "updater": model.updater.state_dict(),
        "carried": {key: getattr(*place) for key, place in _carried(model).items()},
        **model.feed.state_dict(replay_folder),
    }


def _carried(model: Algorithm) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{path}.{name}": (module, name)
        for path, module in model.named_modules()
        if isinstance(module, _CARRIERS)
        for name in module.carried
    }


def _listed(found: Any) -> list[Any]:
    return list(found) if isinstance(found, list | tuple) else [found]
