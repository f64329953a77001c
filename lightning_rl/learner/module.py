"""What Lightning, the trainer and a checkpoint need of every algorithm."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.algorithms.footprint import Footprint, require_room
from lightning_rl.algorithms.trainer_protocol import Peers, host_of
from lightning_rl.clock import Clock
from lightning_rl.config.arguments import RemembersArguments, default_arguments
from lightning_rl.config.imports import ComponentLike, name_of
from lightning_rl.config.instantiation import revived
from lightning_rl.config.trust import distrusting, vouch_for_names_in
from lightning_rl.envs.matching import require_fit, require_same_inputs
from lightning_rl.envs.spec import SCALING, EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.collector import Collector
from lightning_rl.networks.choice import NetworkChoice
from lightning_rl.networks.target import Target
from lightning_rl.optim.optimizers import OptimizerFactory
from lightning_rl.optim.updater import Updater
from lightning_rl.policy.design import PolicyDesign, built_like
from lightning_rl.policy.loading import load_weights, named_again
from lightning_rl.policy.player import Player
from lightning_rl.policy.policy import Policy
from lightning_rl.storage.checkpoint import SECTION, Checkpoint, locate, read_checkpoint
from lightning_rl.storage.size_guard import sized_by


class Learner(RemembersArguments, Evaluator):
    """A LightningModule that learns from rollouts. The trainer sets its attributes for each run.

    Attributes:
        clock: The run's step count.
        rng: For exploration and for sampling batches.
        ranks: All the processes of the run.
        player: Acts with the policy.
        collector: Steps the environments.
        updater: Runs each update, eagerly or compiled, and keeps its metrics.
        defers_reads: Whether the loop stays on the device, and the host reads only when it must.
            That is so on a GPU, and with a tensor environment anywhere.
        steps_per_rollout: How many vector steps one batch of the training loop holds.
        inherited: Describes the policy that this one goes on from, and is built like.
        inherited_changes: The settings that this overrules, with the values that count.
    """

    compiles: ClassVar[bool] = True
    carried: ClassVar[tuple[str, ...]] = ()
    """Attributes outside `state_dict` that pass between rollouts. They start as None."""

    rng: np.random.Generator
    ranks: Peers
    player: Player
    collector: Collector
    steps_per_rollout: int
    footprint: Footprint
    defers_reads = False

    def __init__(self, optimizer: ComponentLike) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.optimizer_factory = OptimizerFactory(optimizer)
        self.clock, self.updater = Clock(), Updater()
        self.inherited: dict[str, Any] | None = None
        self.inherited_changes: dict[str, Any] = {}
        self._inherited_from: Path | None = None

    @property
    def steps(self) -> int:
        """Steps so far, over all environments and ranks."""
        return self.clock.steps

    def build(self, spec: EnvSpec) -> None:
        """Create `self.policy` and the other networks. It is called once."""
        raise NotImplementedError

    def inherit(self, description: dict[str, Any], path: Path) -> None:
        """Have the policy built like the one in `path`, unless it has been built already."""
        if not hasattr(self, "policy"):
            self.inherited, self._inherited_from = description, path

    def build_policy(
        self, spec: EnvSpec, design: PolicyDesign, critics: Sequence[NetworkChoice]
    ) -> Policy:
        """A policy, unless it and the critics that will follow it cannot fit in memory."""
        if self.inherited is not None:
            spec, design, self.inherited_changes = built_like(self.inherited, spec, design)
        self.footprint = Footprint(spec, design, critics, getattr(self, "critic_outputs", 1))
        require_room(self.footprint.networks(2 + self.optimizer_factory.moments))
        with sized_by(self._inherited_from):
            return Policy(spec, design)

    def ensure_built(self, spec: EnvSpec) -> None:
        """Build the networks, or check that those already built fit."""
        if not hasattr(self, "policy"):
            self.build(spec)
            for target in [module for module in self.modules() if isinstance(module, Target)]:
                target.renew_if_outdated()
            return
        require_fit(self.policy.spec, spec)
        if self.inherited is not None:
            spec = built_like(self.inherited, spec, self.policy.design)[0]
        for name in (*SCALING, "critic_only", "actor_only"):
            if (getattr(self.policy.spec, name) or None) != (getattr(spec, name) or None):
                raise InputError(f"data.{name}: must be as in the model's last run.")

    def restore_weights(self, checkpoint: Checkpoint, path: Path) -> None:
        """Build for the checkpoint's spaces, without an environment, and take its weights."""
        if checkpoint[SECTION].get("inherits"):
            self.inherit(checkpoint[SECTION]["policy"], path)
        spec = EnvSpec.rebuild(checkpoint[SECTION]["policy"]["spec"])
        with sized_by(path):
            self.ensure_built(spec)
        require_same_inputs(spec, self.policy.spec, "ckpt_path", critic=True)
        load_weights(self, checkpoint["state_dict"], path)

    def settings(self) -> dict[str, Any]:
        """This model as the `model` section of a config."""
        return {"class_path": name_of(type(self)), "init_args": self.arguments()}

    def setup(self, stage: str) -> None:
        host_of(self.trainer)

    def connect(self) -> None:
        """Called once the collector, the optimizers and the replay exist, before a restore."""

    def progress_state(self, replay_folder: Path) -> dict[str, Any]:
        """A subclass's own state outside `state_dict`, for an exact resume of this rank."""
        return {}

    def load_progress_state(self, state: dict[str, Any], replay_folder: Path) -> None:
        """Take back what `progress_state` gave."""

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizers to give to `optimize`, in the order of `configure_optimizers`."""
        found = [step.optimizer for step in self.updater.steps]
        return found[0] if len(found) == 1 else found

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[SECTION] = host_of(self.trainer).checkpoint_section()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: str | torch.device = "cpu",
        trust_checkpoint: bool = False,
        **overrides: Any,
    ) -> Self:
        """Rebuild a model with its weights, from a file or a run folder's `best.ckpt`."""
        path = locate(checkpoint_path)
        checkpoint = read_checkpoint(path)
        saved = checkpoint[SECTION]["settings"]["model"]
        arguments = {k: v for k, v in saved["init_args"].items() if k not in overrides}
        if arguments.keys() - default_arguments(cls).keys():
            raise InputError(f"{path} holds a {saved['class_path']}, not a {cls.__name__}.")
        given = {"model": overrides, "trust_checkpoint": trust_checkpoint}
        for key in overrides.keys() & {"encoder", "actor_network", "critic_network"}:
            overrides = {**overrides, key: named_again(saved["init_args"].get(key), overrides[key])}
        with torch.random.fork_rng(devices=[]), distrusting(path, {"model": arguments}, given):
            vouch_for_names_in(cls)
            model = cls(**revived(cls, arguments), **overrides)
            model.restore_weights(checkpoint, path)
        return model.to(map_location)
