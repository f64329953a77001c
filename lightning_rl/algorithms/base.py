"""The LightningModule under every algorithm. An algorithm has a feed, which calls its `update`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.algorithms.blueprint import Blueprint
from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.algorithms.feed import Feed
from lightning_rl.algorithms.restoring import restored_model
from lightning_rl.algorithms.trainer_protocol import Peers, host_of
from lightning_rl.clock import Clock
from lightning_rl.config.arguments import RemembersArguments
from lightning_rl.config.imports import ComponentLike, component, name_of
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.constraints import Constraints, checked_limits
from lightning_rl.experience.exploration import PeriodicNoise
from lightning_rl.experience.reward_scaling import BoundedRewardScaler, RewardScaler
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.functional import huber
from lightning_rl.networks.choice import NetArch, checked_net_arch, checked_network
from lightning_rl.networks.convolutions import checked_stack
from lightning_rl.networks.memory_choice import checked_memory
from lightning_rl.networks.normalization import average_statistics
from lightning_rl.networks.perceptron import WeightInit, checked_activation
from lightning_rl.networks.target import Target
from lightning_rl.optim.metrics import Metrics, packed
from lightning_rl.optim.optimizers import OptimizerFactory
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.updater import Updater
from lightning_rl.policy.player import Player, to_tensors
from lightning_rl.policy.policy import Policy
from lightning_rl.policy.remembering import Inputs
from lightning_rl.storage.checkpoint import SECTION, locate
from lightning_rl.transfers import Array
from lightning_rl.validation import Count, Fraction, NonNegative, Positive, Whole, validated


class Algorithm(RemembersArguments, Evaluator):
    """A policy, the networks that train it, and one `update`.

    Args:
        learning_rate: A number or a schedule.
        gamma: The discount.
        net_arch: Hidden widths: one list, or `pi` for the actor and `qf` or `vf` for the critic.
        actor_network: A bundled network or your own module, in place of the actor's perceptron.
        convolutions: For images: `[channels, kernel, stride]` of each layer, and then any padding.
            If there is no image, it makes one of any Box with two or three axes, such as a board.
        image_features: The width of a ReLU layer after the convolutions, in place of the usual.
        activation: Of the hidden layers: a name in `torch.nn`, or a class path.
        weight_init: `orthogonal`, `xavier` or `pytorch`. Your own modules keep their own.
        encoder: Your own module from observations to features.
        memory: For a task that hides some of its state: `GRU`, `LSTM`, `Transformer`, `Window` or
            your own module.
        sequence_length: Steps of one training sequence. By default 32, or less in a small batch.
        burn_in: Earlier steps that fill the memory before a sequence from a replay or a dataset.
            By default 16, or all that a `Window` or a `Transformer` reaches.
        previous_action: The memory also reads the action that was taken before.
        memory_bypass: The networks also read the present features, beside the memory's.
        optimizer: A name in `torch.optim`, or `{class_path, init_args}`.
        weight_decay: The optimizer's.
        max_grad_norm: Clips the norm of each optimizer's gradient.
        max_grad_value: Clips each element of the gradient.
        value_loss: `mse` or `huber`.
        constraints: Keys of `info`, each with the most that its sum may be in a mean episode.
    """

    # What a subclass says about itself.
    feed: Feed
    steps_per_rollout = n_epochs = policy_delay = critic_outputs = 1
    batch_size = critic_count = critic_warmup = 0  # a `batch_size` of 0 is a whole rollout
    net_arch_keys: ClassVar[tuple[str | None, str]] = ("pi", "qf")
    adapts_rate: ClassVar[bool] = False  # whether `update` calls `self.updater.adapt_rates`
    needs_rewards: ClassVar[bool] = True
    in_reward_units = False  # whether a setting is stated in them, so that rewards stay as they are
    carried: ClassVar[tuple[str, ...]] = ("critic_state",)  # saved, as they outlast a rollout
    held_out_tags: tuple[str, ...] = ()  # those of `held_out_metrics`

    # What the trainer gives it for each run.
    rng: np.random.Generator
    ranks: Peers
    player: Player
    collector: Collector
    place = 0  # in its team

    @validated("model.")
    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 3e-4,
        gamma: Fraction = 0.99,
        net_arch: NetArch = None,
        actor_network: ComponentLike | None = None,
        convolutions: list[list[int]] | None = None,
        image_features: Count | None = None,
        activation: ComponentLike = "ReLU",
        weight_init: WeightInit = "pytorch",
        encoder: ComponentLike | None = None,
        memory: ComponentLike | None = None,
        sequence_length: Count | None = None,
        burn_in: Whole | None = None,
        previous_action: bool = True,
        memory_bypass: bool = True,
        optimizer: ComponentLike = "Adam",
        weight_decay: NonNegative = 0.0,
        max_grad_norm: Positive | None = None,
        max_grad_value: Positive | None = None,
        value_loss: Literal["mse", "huber"] = "mse",
        constraints: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        self._refuse_unknown("model", unknown)
        self.automatic_optimization = False
        self.gamma, self.value_loss_kind = gamma, value_loss
        self.max_grad_norm, self.max_grad_value = max_grad_norm, max_grad_value
        self.optimizer_factory = OptimizerFactory(optimizer, self.adapts_rate)
        self.optimizer_factory.configure("actor", learning_rate, weight_decay)
        if encoder is not None:
            component("model.encoder", encoder)
        if memory is not None:
            checked_memory(memory)
        self.sequence_length, self.burn_in = sequence_length, burn_in
        design = {
            "activation": checked_activation(activation),
            "weight_init": weight_init,
            "encoder": encoder,
            "memory": memory,
            "previous_action": previous_action,
            "memory_bypass": memory_bypass,
            "convolutions": checked_stack(convolutions),
            "image_features": image_features,
            "actor_network": checked_network("model.actor_network", actor_network),
        }
        self.blueprint = Blueprint(*checked_net_arch(net_arch, self.net_arch_keys), design)
        self.clock, self.updater = Clock(), Updater()
        self.reward_scaler: RewardScaler | None = None
        self.constraints = Constraints(limits) if (limits := checked_limits(constraints)) else None
        self.sde_noise: PeriodicNoise | None = None
        self.own_critic_encoder: nn.Module | None = None
        self.critic_state: Tensor | None = None  # of its own memory, after the latest rollout
        self.untouched_seed: int | None = None  # that gave the weights, until they change
        self._recorded: Metrics = {}

    # From a rollout to the optimizer's step.

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        """Shape the rewards, learn, and keep the running statistics."""
        summed, holds_steps = (
            self.ranks.sum if self.ranks.count > 1 else None,
            len(rollout.steps.reward),
        )
        for teammate, own in zip(self.teammates, rollout.teammates, strict=True):
            teammate.training_step(own, batch_idx)
        # Without a hook of the user's, nothing need be moved.
        if holds_steps and type(self).shape_rewards is not Algorithm.shape_rewards:
            rollout = rollout.with_reward(self.shape_rewards(rollout.to(self.device)))
        if holds_steps and self.reward_scaler is not None:
            self.reward_scaler.update(rollout, summed, summed and self.ranks.gather)
        if self.constraints is not None:
            waits = max(self.critic_warmup, self.feed.warm_up_end)
            self.constraints.update(rollout, summed, can_answer=self.steps > waits)
            rollout = rollout if self.feed.stores else self.constraints.charged(rollout)
        self.advance_and_learn(rollout, rollout.size * self.ranks.count)
        # Only now, so that an on-policy update sees observations as the actor saw them.
        if self.policy.spec.normalize_obs or self.policy.spec.normalize_images:
            rows = rollout.valid if rollout.game_steps else slice(None)
            seen = {name: x[:-1][rows] for name, x in rollout.steps.obs.items()}
            if not rollout.game_steps or rollout.valid.any():
                self.policy.preprocessor.update(to_tensors(seen, self.device), summed)

    def advance_and_learn(self, batch: Any, steps: int) -> None:
        """Move the schedules on, and learn from a batch that has taken so many steps."""
        self.updater.advance(self.feed.schedules_at(self.steps - steps, self.steps))
        with self.updater.held_in_critic_warmup(self.policy.actor, self.policy.encoder):
            self.learn(batch)
        if self.ranks.count > 1:
            average_statistics(self, self.ranks.sum, self.ranks.count)

    def learn(self, rollout: Rollout) -> None:
        """All that follows a rollout: the feed makes batches, and calls `run_update` on each."""
        self.feed.learn(rollout)

    def run_update(self, batch: Any) -> tuple[tuple[str, ...], Tensor]:
        """`update`, with its metrics in the form in which they leave a compiled graph."""
        returned = self.update(batch)
        metrics = {**self._recorded, **returned}
        self._recorded.clear()
        return packed(metrics, self.device)

    def update(self, batch: Any) -> Metrics:
        """Take one step of learning, and return its metrics."""
        raise NotImplementedError

    def optimize(self, loss: Tensor, optimizer: Optimizer) -> Tensor:
        """Take one gradient step on `loss`, and return the gradient's norm before clipping.

        It differentiates only this optimizer's parameters, averages over the ranks, clips, and
        steps the optimizer. No gradient is left over from an earlier step.
        """
        return self.updater.step_of(optimizer)(loss)

    # What a loss uses.

    @property
    def critic_encoder(self) -> nn.Module:
        """Maps observations to the critic's features. It is the policy's own if they share one."""
        return self.policy.encoder if self.own_critic_encoder is None else self.own_critic_encoder

    def actor_features(self, obs: Inputs) -> Tensor:
        """What the actor reads. The critics alone train a shared encoder (Yarats et al., 2021)."""
        trains_it = self.own_critic_encoder is not None and torch.is_grad_enabled()
        with torch.set_grad_enabled(trains_it):
            features: Tensor = self.policy.encoder(obs)
        return features

    def actor_loss_features(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        """What the actor reads and what the critics read, for a loss that trains only the actor."""
        features = self.actor_features(obs)
        if self.own_critic_encoder is None:
            return features, features
        with torch.no_grad():
            return features, self.own_critic_encoder(obs)

    def regression(
        self, prediction: Tensor, target: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """The value loss of `[batch]` or `[critic, batch]` predictions, summed over critics."""
        error = (prediction - target).abs()
        loss = huber(error) if self.value_loss_kind == "huber" else error**2
        return self.weighted(loss, weight, error)

    def weighted(self, loss: Tensor, weight: Tensor | None, error: Tensor | None = None) -> Tensor:
        """The mean of `[batch]` losses, or of `[critic, batch]` ones summed over critics.

        With importance weights, `error`, or else the loss itself, becomes each sample's priority.
        """
        if weight is not None:
            error = loss if error is None else error
            self.feed.take_errors(error.reshape(-1, error.shape[-1]).mean(0))
            loss = loss * weight
        return loss.mean(-1).sum()

    def expected(self, outputs: Tensor) -> Tensor:
        """The `[critic, batch]` values that the critics' `critic_outputs` numbers stand for."""
        return outputs if self.critic_outputs == 1 else outputs.mean(2)

    def record(self, *, td_errors: Tensor | None = None, **metrics: Tensor) -> None:
        """Log `metrics` under `train/`, from inside a loss. `td_errors` go to the feed instead."""
        if td_errors is not None:
            self.feed.take_errors(td_errors)
        for name, value in metrics.items():
            self._recorded[name] = value.detach()

    def scale_rewards(self, reward: Tensor) -> Tensor:
        """Rewards as `data.normalize_reward` scales them at present."""
        return reward if self.reward_scaler is None else self.reward_scaler(reward)

    @property
    def steps(self) -> int:
        """Steps so far, over all environments and ranks."""
        return self.clock.steps

    # What `__init__`, `build` and `configure_optimizers` use.

    @validated()
    def configure_critic(
        self,
        learning_rate: ScheduleLike | None,
        decay: NonNegative | None,
        network: ComponentLike | None = None,
        share_encoder: bool | None = None,
    ) -> None:
        """Take the critic's own settings. None leaves it with the actor's."""
        self.optimizer_factory.configure("critic", learning_rate, decay)
        if share_encoder is not None:
            self.blueprint.share_encoder = share_encoder
        self.blueprint.critic_network = checked_network("model.critic_network", network)

    def make_policy(self, spec: EnvSpec, actor: str, widths: list[int], **design: Any) -> Policy:
        """A policy with this model's encoder and networks. `widths` yields to `net_arch`."""
        kind = BoundedRewardScaler if spec.normalize_reward == "bounded" else RewardScaler
        self.reward_scaler = kind(self.gamma) if spec.normalize_reward else None
        chosen, self.critic_choice = self.blueprint.choices(actor, widths, **design)
        critics, moments = [self.critic_choice] * self.critic_count, self.optimizer_factory.moments
        return self.blueprint.policy(spec, chosen, critics, self.critic_outputs, moments)

    def make_critic_encoder(self) -> int:
        """Give the critic an encoder unless it shares the policy's. Returns its feature count."""
        self.own_critic_encoder, size = self.blueprint.critic_encoder(self.policy)
        return size

    def make_optimizer(
        self, actor: Iterable[nn.Parameter] = (), critic: Iterable[nn.Parameter] = ()
    ) -> Optimizer:
        """The chosen optimizer. Each set of parameters has its own learning rate and decay."""
        return self.optimizer_factory.make({"actor": actor, "critic": critic})

    # What a subclass may override.

    def build(self, spec: EnvSpec) -> None:
        """Create `self.policy` and the other networks. It is called once."""
        raise NotImplementedError

    def shape_rewards(self, experience: Experience) -> Tensor:
        """The `[time, env]` rewards to learn from. Logs and scores keep the environment's own."""
        return experience.reward

    def explore(self, obs: Leaves, start: Array) -> Array:
        """The actions to collect experience with. A tensor environment's arrays are tensors."""
        if self.sde_noise is None:
            return self.player.act(obs, start, self.rng)
        noise = self.sde_noise.draw(self.policy.actor, start, self.steps_per_rollout, self.rng)
        return self.player.act_with(obs, start, noise)

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        """Refuse settings that do not suit the environments. `obs` has a row for each of them."""

    def progress_state(self, replay_folder: Path) -> dict[str, Any]:
        """A subclass's own state outside `state_dict`, for an exact resume of this rank."""
        return {}

    def load_progress_state(self, state: dict[str, Any], replay_folder: Path) -> None:
        """Take back what `progress_state` gave."""

    def diagnostics(self) -> dict[str, float]:
        """The `train/` metrics since the last call."""
        rates = self.optimizer_factory.logged_rates(self.updater.groups())
        return {**self.updater.means.take(), **rates, **self.feed.diagnostics()}

    def held_out_metrics(self) -> dict[str, float]:
        """Figures from data that no update sees, by their tags. They are logged at each epoch."""
        return {}

    def drivers(self) -> dict[str, Schedule]:
        """The schedules that stop all learning of a network where they are 0, by their settings."""
        return self.optimizer_factory.rates_by_setting()

    def settings(self) -> dict[str, Any]:
        """This model as the `model` section of a config."""
        return {"class_path": name_of(type(self)), "init_args": self.arguments()}

    # What Lightning and the trainer call.

    def behavior(self, obs: Leaves, start: Array) -> Array:
        """What the collector acts with: `explore`, unless the feed is still warming up."""
        return self.feed.behavior(obs, start)

    def inherit(self, description: dict[str, Any], path: Path) -> None:
        """Have the policy built like the one in `path`, unless it has been built already."""
        if not hasattr(self, "policy"):
            self.blueprint.inherited, self.blueprint.inherited_from = description, path

    def ensure_built(self, spec: EnvSpec) -> None:
        """Build the networks, or check that those already built fit."""
        if hasattr(self, "policy"):
            self.blueprint.require_same(self.policy, spec)
            if spec.masked and not spec.mask_in_obs:  # from now on it relies on them
                self.policy.spec = replace(self.policy.spec, masked=True)
            return
        self.build(spec.settled(not self.in_reward_units if self.needs_rewards else None))
        for target in [module for module in self.modules() if isinstance(module, Target)]:
            target.renew_if_outdated()

    def ensure_team(self, specs: Sequence[EnvSpec]) -> None:
        """Have an algorithm with the same settings for each of a game's further policies."""
        if not self.teammates:
            kind: Any = type(self)
            self.teammates = [kind(**self._given | self._taken) for _ in specs]
        if len(self.teammates) != len(specs):
            raise InputError("data.policies: must be as in the model's last run.")
        for teammate, spec in zip(self.teammates, specs, strict=True):
            teammate.blueprint.inherited = self.blueprint.inherited
            teammate.ensure_built(spec)

    def setup(self, stage: str) -> None:
        host_of(self.trainer)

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
        model = restored_model(cls, locate(checkpoint_path), trust_checkpoint, overrides)
        for member in model.team:
            member.to(map_location)
        return cast(Self, model)
