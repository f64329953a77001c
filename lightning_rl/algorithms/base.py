"""What every algorithm shares: its settings, its place in Lightning, and the gradient step."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl import checks
from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.algorithms.footprint import Footprint, require_room
from lightning_rl.algorithms.unused import unused_settings
from lightning_rl.data.collector import Collector
from lightning_rl.data.evaluation import stream_seed
from lightning_rl.data.exploration import ActionNoise
from lightning_rl.data.rewards import RewardScaler
from lightning_rl.data.rollout import Rollout
from lightning_rl.data.stream import TransitionStream
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import NORMALIZATIONS, EnvSpec
from lightning_rl.errors import InputError, notice
from lightning_rl.limits import Need
from lightning_rl.optim.optimizers import ROLE, OptimizerFactory
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.step import GradientStep
from lightning_rl.optim.updater import Metrics, Updater
from lightning_rl.policy.actions import is_bounded
from lightning_rl.policy.encoders import checked_stack
from lightning_rl.policy.loading import load_weights
from lightning_rl.policy.networks import WEIGHT_INITS, checked_activation, checked_widths
from lightning_rl.policy.player import Player
from lightning_rl.policy.policy import Policy, PolicyDesign
from lightning_rl.runs.checkpoint import SECTION, Checkpoint, locate, read_checkpoint
from lightning_rl.settings.arguments import RemembersArguments, default_arguments
from lightning_rl.settings.imports import ComponentLike, component, name_of
from lightning_rl.settings.trust import distrusting, vouch_for_names_in

NetArch = list[int] | dict[str, list[int]] | None
ERRORS = "td_errors"
"""The recorded value that holds one error for each sample, for priorities."""


class Algorithm(RemembersArguments, Evaluator):
    """A learner.

    Args:
        learning_rate: A number or a schedule.
        gamma: The discount.
        net_arch: Hidden widths: one list, or `pi` for the actor and `qf` or `vf` for the critic.
        convolutions: For images: `[channels, kernel, stride]` of each layer, and then any padding.
        activation: Of the hidden layers: a name in `torch.nn`, or a class path.
        weight_init: `orthogonal`, `xavier` or `pytorch`. A custom encoder keeps its own.
        encoder: Your own module from observations to features.
        optimizer: A name in `torch.optim`, or `{class_path, init_args}`.
        weight_decay: The optimizer's.
        max_grad_norm: Clips the norm of each optimizer's gradient.
        max_grad_value: Clips each element of the gradient.
        value_loss: `mse` or `huber`.
    """

    critic_key: ClassVar[str] = "qf"
    critic_count = 0
    compiles: ClassVar[bool] = True
    carried: ClassVar[tuple[str, ...]] = ()
    """Attributes outside `state_dict` that pass between rollouts. They start as None."""
    calls_per_batch: int

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 3e-4,
        gamma: float = 0.99,
        net_arch: NetArch = None,
        convolutions: list[list[int]] | None = None,
        activation: ComponentLike = "ReLU",
        weight_init: str = "pytorch",
        encoder: ComponentLike | None = None,
        optimizer: ComponentLike = "Adam",
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        value_loss: str = "mse",
        **unknown: Any,
    ) -> None:
        super().__init__()
        self._refuse_unknown("model", unknown)
        self.automatic_optimization = False
        self.rates = nn.ModuleDict({"actor": Schedule("model.learning_rate", learning_rate)})
        self.decays = {"actor": checks.number("model.weight_decay", weight_decay, 0)}
        self.gamma = checks.number("model.gamma", gamma, 0, 1)
        self.max_grad_norm = checks.optional_positive("model.max_grad_norm", max_grad_norm)
        self.max_grad_value = checks.optional_positive("model.max_grad_value", max_grad_value)
        self.huber = checks.choice("model.value_loss", value_loss, ("mse", "huber")) == "huber"
        self._widths = checked_widths(net_arch, self.critic_key)
        self._design = {
            "activation": checked_activation(activation),
            "weight_init": checks.choice("model.weight_init", weight_init, WEIGHT_INITS),
            "encoder": encoder,
            "convolutions": checked_stack(convolutions),
        }
        if encoder is not None:
            component("model.encoder", encoder)
        self._make_optimizer = OptimizerFactory(optimizer)
        self._copies = 1 + self._make_optimizer.moments  # of each weight, with its gradient
        self.critic_widths: list[list[int]] = []
        self._recorded: Metrics = {}
        self.reward_scaler: RewardScaler | None = None
        self.updater = Updater()

    # What an algorithm defines.

    def build(self, spec: EnvSpec) -> None:
        """Create `self.policy` and the other networks. It is called once."""
        raise NotImplementedError

    def learn(self, rollout: Rollout) -> None:
        """Make the updates that follow one rollout."""
        raise NotImplementedError

    def explore(self, obs: Leaves, start: np.ndarray) -> np.ndarray:
        """The actions to collect experience with."""
        return self.player.act(obs, start, self.rng)

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        """How many updates a run of `steps` makes, which decides whether compiling pays."""
        raise NotImplementedError

    # What it builds with.

    def make_policy(self, spec: EnvSpec, actor: str, widths: list[int], **design: Any) -> Policy:
        """A policy with this model's encoder and layers. `widths` yields to `net_arch`."""
        chosen = PolicyDesign(actor, self.widths("pi", widths), **self._design, **design)
        self.critic_widths = [self.widths(self.critic_key, widths)] * self.critic_count
        require_room(Footprint(spec, chosen, self.critic_widths).networks(self._copies + 1))
        return Policy(spec, chosen)

    def widths(self, key: str, default: list[int]) -> list[int]:
        """The hidden widths that `net_arch` gives for `pi`, `qf` or `vf`."""
        return self._widths.get(key, default)

    def make_optimizer(
        self, actor: Iterable[nn.Parameter] = (), critic: Iterable[nn.Parameter] = ()
    ) -> Optimizer:
        """The chosen optimizer. Each set of parameters follows its own rate and weight decay."""
        groups = {"actor": actor, "critic": critic}
        trained = {role: [p for p in group if p.requires_grad] for role, group in groups.items()}
        return self._make_optimizer(
            {
                ROLE: role,
                "params": group,
                "lr": self.rate(role).start,
                "weight_decay": self.decay(role),
            }
            for role, group in trained.items()
            if group
        )

    def configure_critic(self, learning_rate: ScheduleLike | None, decay: float | None) -> None:
        """Give the critic its own learning rate and weight decay, where they are not None."""
        if learning_rate is not None:
            self.rates["critic"] = Schedule("model.critic_learning_rate", learning_rate)
        if decay is not None:
            self.decays["critic"] = checks.number("model.critic_weight_decay", decay, 0)

    def rate(self, role: str) -> Schedule:
        """The learning rate of `actor` or `critic`."""
        schedule = self.rates[role if role in self.rates else "actor"]
        assert isinstance(schedule, Schedule)
        return schedule

    def decay(self, role: str) -> float:
        """The weight decay of `actor` or `critic`."""
        return self.decays.get(role, self.decays["actor"])

    def require_bounded_actions(self, spec: EnvSpec, needer: str | None = None) -> None:
        """Refuse an action space that is not a Box with finite bounds."""
        space, needer = spec.action_space, needer or type(self).__name__
        if not isinstance(space, spaces.Box):
            others = "DQN, PPO or A2C" if isinstance(space, spaces.Discrete) else "PPO or A2C"
            raise InputError(
                f"data.env: {needer} needs continuous (Box) actions, but the environment takes "
                f"{space}. Use {others}."
            )
        if not is_bounded(space):
            raise InputError(
                f"data.env: {needer} needs finite action bounds, got low={space.low.tolist()} and "
                f"high={space.high.tolist()}. Give action_space finite bounds, or use plain PPO."
            )

    # What its update uses.

    def optimize(self, loss: Tensor, optimizer: Optimizer) -> Tensor:
        """Take one gradient step on `loss`, and return the gradient's norm before clipping."""
        return self.updater.step_of(optimizer)(loss)

    def record(self, **values: Tensor) -> None:
        """Add metrics from inside a loss method. They appear under `train/`."""
        for name, value in values.items():
            self._recorded[name] = value.detach()

    def recorded(self, name: str) -> Tensor | None:
        """A metric that was recorded earlier in this update."""
        return self._recorded.get(name)

    def regression(
        self, prediction: Tensor, target: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """The value loss of `[batch]` or `[critic, batch]` predictions, summed over critics."""
        error = (prediction - target).abs()
        loss = torch.where(error < 1, 0.5 * error.square(), error - 0.5) if self.huber else error**2
        if weight is not None:
            self.record(**{ERRORS: error.reshape(-1, error.shape[-1]).mean(0)})
            loss = loss * weight
        return loss.mean(-1).sum()

    def outputs(self, metrics: Mapping[str, Any]) -> tuple[tuple[str, ...], Tensor, Tensor | None]:
        """What leaves the graph after an update: names, one tensor of values, and errors."""
        found = {**self._recorded, **metrics}
        self._recorded.clear()
        errors = found.pop(ERRORS, None)
        values = [
            torch.as_tensor(x, device=self.device).detach().float().mean() for x in found.values()
        ]
        stacked = torch.stack(values) if values else torch.zeros(0)
        return tuple(found), stacked, None if errors is None else errors.detach()

    # Its place in Lightning.

    @property
    def steps(self) -> int:
        """Steps so far, over all environments and ranks."""
        return self.collector.steps

    def ensure_built(self, spec: EnvSpec) -> None:
        """Build the networks, or check that those already built fit."""
        if hasattr(self, "policy"):
            self.policy.spec.require_fit(spec)
            for name in NORMALIZATIONS:
                if getattr(self.policy.spec, name) != getattr(spec, name):
                    raise InputError(
                        f"data.{name}: normalization must be as in the model's last run."
                    )
            return
        self.reward_scaler = RewardScaler(self.gamma) if spec.normalize_reward else None
        self.build(spec)

    def restore_weights(self, checkpoint: Checkpoint, path: Path) -> None:
        """Build for the checkpoint's spaces, without an environment, and take its weights."""
        self.ensure_built(EnvSpec.rebuild(checkpoint[SECTION]["policy"]["spec"]))
        load_weights(self, checkpoint["state_dict"], path)

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        """Refuse settings that do not suit these environments, or `processes` on this machine."""
        footprint = Footprint(self.policy.spec, self.policy.design, self.critic_widths)
        needs = [*footprint.networks(self._copies), *self.memory_needs(footprint, obs)]
        require_room(needs, processes)

    def memory_needs(self, footprint: Footprint, obs: Leaves) -> list[Need]:
        """What the experience takes in memory, given one observation of each environment."""
        return []

    def setup(self, stage: str) -> None:
        if not hasattr(self.trainer, "ranks"):
            raise InputError("Use lightning_rl.Trainer, which counts environment steps.")

    def connect(self) -> None:
        """Join the data module, with the networks on their device and the optimizers made."""
        trainer: Any = self.trainer
        data = trainer.datamodule
        self.ranks = trainer.ranks
        self.rng = np.random.default_rng(stream_seed("exploration", trainer.seed, self.global_rank))
        self.player = Player(self.policy)
        self.collector = Collector(
            data.envs, self.player, self.behavior, trainer.world_size, data.log_info
        )
        data.stream = TransitionStream(
            self.collector, self.calls_per_batch, trainer.launch.epoch_steps
        )
        schedules = [module for module in self.modules() if isinstance(module, Schedule)]
        for schedule in schedules:
            schedule.horizon = trainer.launch.horizon
        wrappers: Any = super().optimizers()
        limits = (self.max_grad_norm, self.max_grad_value, trainer.world_size)
        scale = trainer.scaler.get_scale if trainer.scaler else None
        steps = [
            GradientStep(wrapper.optimizer, *limits, self.manual_backward, wrapper.step, scale)
            for wrapper in (wrappers if isinstance(wrappers, list) else [wrappers])
        ]
        rates = {role: self.rate(role) for role in ("actor", "critic")}
        self.updater = Updater(steps, rates, schedules)
        for module, name in self._carried().values():
            setattr(module, name, None)
        for warning in unused_settings(self, data) if trainer.is_global_zero else ():
            notice(warning)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizers to give to `optimize`, in the order of `configure_optimizers`."""
        found = [step.optimizer for step in self.updater.steps]
        return found[0] if len(found) == 1 else found

    def behavior(self, obs: Leaves, start: np.ndarray) -> np.ndarray:
        """What the collector acts with."""
        return self.explore(obs, start)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        summed = self.ranks.sum if self.ranks.count > 1 else None
        if self.reward_scaler is not None:
            self.reward_scaler.update(rollout, summed)
        self.learn(rollout)
        # Only now, so that an on-policy update sees observations as the actor saw them.
        if self.policy.spec.normalize_obs or self.policy.spec.normalize_images:
            self.policy.preprocessor.update({n: x[:-1] for n, x in rollout.obs.items()}, summed)

    def diagnostics(self) -> dict[str, float]:
        """The `train/` metrics since the last call."""
        groups = [g for step in self.updater.steps for g in step.optimizer.param_groups]
        tags = {"actor": "learning_rate", "critic": "critic_learning_rate"}
        rates = {tags[g[ROLE]]: float(g["lr"]) for g in groups if g.get(ROLE, "") in self.rates}
        return {**self.updater.take_means(), **rates}

    def settings(self) -> dict[str, Any]:
        """This model as the `model` section of a config."""
        return {"class_path": name_of(type(self)), "init_args": self.arguments()}

    def progress_state(self, replay_folder: Path) -> dict[str, Any]:
        """What this rank needs to go on exactly, besides weights, optimizers and episodes."""
        return {
            "rng": self.rng.bit_generator.state,
            "updater": self.updater.state_dict(),
            "carried": {key: getattr(*place) for key, place in self._carried().items()},
        }

    def load_progress_state(self, state: dict[str, Any], replay_folder: Path) -> None:
        """Undo `progress_state`."""
        self.rng.bit_generator.state = state["rng"]
        self.updater.load_state_dict(state["updater"])
        for key, (module, name) in self._carried().items():
            setattr(module, name, state["carried"].get(key))

    def _carried(self) -> dict[str, tuple[nn.Module, str]]:
        return {
            f"{path}.{name}": (module, name)
            for path, module in self.named_modules()
            if isinstance(module, Algorithm | RewardScaler | ActionNoise)
            for name in module.carried
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer: Any = self.trainer
        checkpoint[SECTION] = trainer.checkpoint_section()

    def after_save(self, replay_folder: Path) -> None:
        """Called once a checkpoint is in place."""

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
        with distrusting(path, {"model": arguments}, given):
            vouch_for_names_in(cls)
            model = cls(**arguments, **overrides)
            model.restore_weights(checkpoint, path)
        return model.to(map_location)
