"""What every algorithm shares: its settings, what it builds with, and the gradient step."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl import checks
from lightning_rl.config.imports import ComponentLike, component
from lightning_rl.datasets import Dataset, DatasetSource
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Layout, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.exploration import PeriodicNoise
from lightning_rl.experience.reward_scaling import RewardScaler
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.functional import huber
from lightning_rl.learner.module import Learner
from lightning_rl.networks.choice import NetworkChoice, checked_net_arch, checked_network
from lightning_rl.networks.convolutions import checked_stack
from lightning_rl.networks.normalization import BatchNorm, average_statistics
from lightning_rl.networks.perceptron import WEIGHT_INITS, checked_activation
from lightning_rl.optim.optimizers import ROLE
from lightning_rl.optim.schedules import AdaptiveRate, Schedule, ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.policy.actions import is_bounded
from lightning_rl.policy.design import PolicyDesign
from lightning_rl.policy.encoders import make_encoder
from lightning_rl.policy.normalizer import Normalizer
from lightning_rl.policy.player import to_tensors
from lightning_rl.policy.policy import Policy
from lightning_rl.transfers import Array

NetArch = list[int] | dict[str, list[int]] | None


class Algorithm(Learner):
    """A learner.

    Args:
        learning_rate: A number or a schedule.
        gamma: The discount.
        net_arch: Hidden widths: one list, or `pi` for the actor and `qf` or `vf` for the critic.
        actor_network: A bundled network or your own module, in place of the actor's perceptron.
        convolutions: For images: `[channels, kernel, stride]` of each layer, and then any padding.
        image_features: The width of a ReLU layer after the convolutions, in place of the usual.
        activation: Of the hidden layers: a name in `torch.nn`, or a class path.
        weight_init: `orthogonal`, `xavier` or `pytorch`. Your own modules keep their own.
        encoder: Your own module from observations to features.
        optimizer: A name in `torch.optim`, or `{class_path, init_args}`.
        weight_decay: The optimizer's.
        max_grad_norm: Clips the norm of each optimizer's gradient.
        max_grad_value: Clips each element of the gradient.
        value_loss: `mse` or `huber`.
    """

    critic_key: ClassVar[str] = "qf"
    critic_count = critic_warmup = 0
    policy_delay = 1
    held_out_tags: tuple[str, ...] = ()
    """Those of `held_out_metrics`."""
    adapts_rate: ClassVar[bool] = False
    """Whether its update calls `self.updater.adapt_rates`, which an adaptive rate needs."""

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 3e-4,
        gamma: float = 0.99,
        net_arch: NetArch = None,
        actor_network: ComponentLike | None = None,
        convolutions: list[list[int]] | None = None,
        image_features: int | None = None,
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
        super().__init__(optimizer)
        self._refuse_unknown("model", unknown)
        self.rates = nn.ModuleDict({"actor": self._rate("learning_rate", learning_rate)})
        self.decays = {"actor": checks.number("model.weight_decay", weight_decay, 0)}
        self.gamma = checks.number("model.gamma", gamma, 0, 1)
        self.max_grad_norm = checks.optional_positive("model.max_grad_norm", max_grad_norm)
        self.max_grad_value = checks.optional_positive("model.max_grad_value", max_grad_value)
        self.huber = checks.choice("model.value_loss", value_loss, ("mse", "huber")) == "huber"
        self._widths = checked_net_arch(net_arch, self.critic_key)
        self._design = {
            "activation": checked_activation(activation),
            "weight_init": checks.choice("model.weight_init", weight_init, WEIGHT_INITS),
            "encoder": encoder,
            "convolutions": checked_stack(convolutions),
            "image_features": checks.optional_count("model.image_features", image_features),
            "actor_network": checked_network("model.actor_network", actor_network),
        }
        if encoder is not None:
            component("model.encoder", encoder)
        self._critic_network: ComponentLike | None = None
        self._share_encoder: bool | None = None
        self._recorded: Metrics = {}
        self.dataset: Any = None
        self.untouched_seed: int | None = None
        """The seed that gave the weights, as long as nothing has changed them."""
        self.reward_scaler: RewardScaler | None = None
        self.sde_noise: PeriodicNoise | None = None
        self.own_critic_encoder: nn.Module | None = None

    # What an algorithm defines, besides `build`, `configure_optimizers` and `update`.

    def learn(self, rollout: Rollout) -> None:
        """Make the updates that follow one rollout. `rollout.to(self.device)` gives its tensors."""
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

    def check_dataset(self, source: DatasetSource | None) -> None:
        """Refuse a dataset that it cannot learn from, or the lack of one that it needs."""
        if source is not None:
            raise InputError(
                f"data.dataset: {type(self).__name__} learns only from its own rollouts. Clone the "
                "dataset with --model BC, and start from that run with --init_from."
            )

    def load_dataset(
        self, source: DatasetSource, envs: Environments | None, device: torch.device, speaks: bool
    ) -> Dataset:
        """Read a dataset that `check_dataset` has passed."""
        raise NotImplementedError

    def held_out_metrics(self) -> dict[str, float]:
        """Figures from data that no update sees, by their tags. They are logged at each epoch."""
        return {}

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        """How many updates a run of `steps` makes, which decides whether compiling pays."""
        raise NotImplementedError

    # What it builds with.

    def make_policy(self, spec: EnvSpec, actor: str, widths: list[int], **design: Any) -> Policy:
        """A policy with this model's encoder and networks. `widths` yields to `net_arch`."""
        self.reward_scaler = RewardScaler(self.gamma) if spec.normalize_reward else None
        chosen = PolicyDesign(actor, self.widths("pi", widths), **self._design, **design)
        critic_widths = self.widths(self.critic_key, widths)
        layers = (critic_widths, chosen.activation, chosen.weight_init)
        self.critic_choice = NetworkChoice("model.critic_network", self._critic_network, *layers)
        return self.build_policy(spec, chosen, [self.critic_choice] * self.critic_count)

    def make_critic_encoder(self) -> int:
        """Give the critic an encoder unless it shares the policy's. Returns its feature count."""
        policy = self.policy
        inputs = list(Layout(policy.spec.critic_space).spaces)
        if inputs == policy.inputs and self._share_encoder is not False:
            return policy.feature_size
        if self._share_encoder:
            raise InputError(
                "model.share_encoder: actor and critic see different keys, so each needs its own "
                "encoder. Remove this setting, or data.critic_only and data.actor_only."
            )
        self.own_critic_encoder, size = make_encoder(policy.preprocessor, policy.design, inputs)
        return size

    @property
    def critic_encoder(self) -> nn.Module:
        """Maps observations to the critic's features. It is the policy's own if they share one."""
        return self.policy.encoder if self.own_critic_encoder is None else self.own_critic_encoder

    def widths(self, key: str, default: list[int]) -> list[int]:
        """The hidden widths that `net_arch` gives for `pi`, `qf` or `vf`."""
        return self._widths.get(key, default)

    def make_optimizer(
        self, actor: Iterable[nn.Parameter] = (), critic: Iterable[nn.Parameter] = ()
    ) -> Optimizer:
        """The chosen optimizer. Each set of parameters has its own learning rate and decay."""
        groups = {"actor": actor, "critic": critic}
        trained = {role: [p for p in group if p.requires_grad] for role, group in groups.items()}
        return self.optimizer_factory(
            {
                ROLE: role,
                "params": group,
                "lr": self.rate(role).start,
                "weight_decay": self.decay(role),
            }
            for role, group in trained.items()
            if group
        )

    def configure_critic(
        self,
        learning_rate: ScheduleLike | None,
        decay: float | None,
        network: ComponentLike | None = None,
        share_encoder: bool | None = None,
        warmup: int = 0,
    ) -> None:
        """Take the critic's own settings. None leaves it with the actor's."""
        if learning_rate is not None:
            self.rates["critic"] = self._rate("critic_learning_rate", learning_rate)
        if decay is not None:
            self.decays["critic"] = checks.number("model.critic_weight_decay", decay, 0)
        if share_encoder is not None:
            self._share_encoder = checks.flag("model.share_encoder", share_encoder)
        self.critic_warmup = checks.count("model.critic_warmup", warmup, 0)
        self._critic_network = checked_network("model.critic_network", network)

    def configure_sde(self, use_sde: bool, sample_freq: int, **design: Any) -> None:
        """Take the settings of gSDE. `design` goes to the policy if it is on."""
        noise = PeriodicNoise(sample_freq)
        if checks.flag("model.use_sde", use_sde):
            self.sde_noise = noise
            self._design |= {"sde": True, **design}

    def rate(self, role: str) -> Schedule:
        """The learning rate of `actor` or `critic`."""
        schedule = self.rates[role if role in self.rates else "actor"]
        assert isinstance(schedule, Schedule)
        return schedule

    def drivers(self) -> dict[str, Schedule]:
        """The schedules that stop all learning of a network where they are 0, by their settings."""
        names = {"actor": "learning_rate", "critic": "critic_learning_rate"}
        return {names[role]: self.rate(role) for role in self.rates}

    def _rate(self, name: str, value: ScheduleLike) -> Schedule:
        if not (isinstance(value, Mapping) and str(value.get("kind")).lower() == "adaptive"):
            return Schedule(f"model.{name}", value)
        if not self.adapts_rate:
            raise InputError(f"model.{name}.kind: adaptive follows the KL, which needs PPO.")
        return AdaptiveRate(f"model.{name}", value)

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

    def check_sampling(self, batch_size: int, random_shift: int) -> None:
        """Refuse batches that these networks and observations cannot take."""
        if batch_size == 1 and any(
            isinstance(m, nn.BatchNorm1d | BatchNorm) and m.training for m in self.modules()
        ):
            raise InputError("model.batch_size: BatchNorm needs at least 2 transitions in a batch.")
        if random_shift and not self.policy.preprocessor.images:
            raise InputError("model.random_shift: the observations hold no image to shift.")

    # What its update uses.

    def optimize(self, loss: Tensor, optimizer: Optimizer) -> Tensor:
        """Take one gradient step on `loss`, and return the gradient's norm before clipping."""
        return self.updater.step_of(optimizer)(loss)

    def record(self, **values: Tensor) -> None:
        """Add metrics from inside a loss method. They appear under `train/`.

        `td_errors` is no metric: it gives a prioritized replay each sample's error, `[batch]`.
        """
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
        return self.weighted(huber(error) if self.huber else error**2, weight, error)

    def weighted(self, loss: Tensor, weight: Tensor | None, error: Tensor | None = None) -> Tensor:
        """The mean of `[batch]` losses, or of `[critic, batch]` ones summed over critics.

        With importance weights, `error`, or else the loss itself, becomes each sample's priority.
        """
        if weight is not None:
            error = loss if error is None else error
            self.record(td_errors=error.reshape(-1, error.shape[-1]).mean(0))
            loss = loss * weight
        return loss.mean(-1).sum()

    def scale_rewards(self, reward: Tensor) -> Tensor:
        """Rewards as `data.normalize_reward` scales them at present."""
        return reward if self.reward_scaler is None else self.reward_scaler(reward)

    # What runs it.

    def behavior(self, obs: Leaves, start: Array) -> Array:
        """What the collector acts with."""
        return self.explore(obs, start)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        """Shape the rewards, learn, and keep the running statistics."""
        summed = self.ranks.sum if self.ranks.count > 1 else None
        if type(self).shape_rewards is not Algorithm.shape_rewards:
            shaped = torch.as_tensor(self.shape_rewards(rollout.to(self.device)))
            if shaped.shape != (shape := tuple(rollout.steps.reward.shape)):
                raise InputError(
                    f"shape_rewards: must return [time, env], which is {shape}. "
                    f"It returned {tuple(shaped.shape)}."
                )
            rollout = rollout.with_reward(shaped.detach())
        if self.reward_scaler is not None:
            self.reward_scaler.update(rollout, summed, summed and self.ranks.gather)
        with self.actor_held(self.steps - rollout.size * self.ranks.count):
            self.learn(rollout)
        self.average_over_ranks()
        # Only now, so that an on-policy update sees observations as the actor saw them.
        if self.policy.spec.normalize_obs or self.policy.spec.normalize_images:
            seen = {name: x[:-1] for name, x in rollout.steps.obs.items()}
            self.policy.preprocessor.update(to_tensors(seen, self.device), summed)

    @contextlib.contextmanager
    def actor_held(self, step: int) -> Iterator[None]:
        """In the critic's warm-up, undo what moves without a learning rate, as BatchNorm does."""
        held = (
            [*self.policy.actor.buffers(), *self.policy.encoder.buffers()]
            if step < self.critic_warmup
            else []
        )
        held += self.policy.actor.parameters() if held else ()
        before = [x.detach().clone() for x in held]
        yield
        for x, old in zip(held, before, strict=True) if self.updater.warming else ():
            x.detach().copy_(old)

    def average_over_ranks(self) -> None:
        """Have the ranks agree on the running statistics of batch normalization."""
        if self.ranks.count > 1:
            average_statistics(self, self.ranks.sum, self.ranks.count)

    def start_statistics(self, dataset: Dataset) -> None:
        """Give the normalizers that have seen nothing yet all of a dataset."""
        preprocessor, scaler = self.policy.preprocessor, self.reward_scaler
        normalizers = [m for m in preprocessor.modules() if isinstance(m, Normalizer)]
        if normalizers and not any(one.count for one in normalizers):
            for obs in dataset.all_observations():
                preprocessor.update(obs)
        if scaler is not None and not scaler.normalizer.count:
            scaler.update(dataset.rewards())
            scaler.returns = None

    def outputs(self, metrics: Mapping[str, Any]) -> tuple[tuple[str, ...], Tensor, Tensor | None]:
        """What leaves the graph after an update: names, one tensor of values, and TD errors."""
        found = {**self._recorded, **metrics}
        self._recorded.clear()
        errors = found.pop("td_errors", None)
        values = [
            torch.as_tensor(x, device=self.device).detach().float().mean() for x in found.values()
        ]
        stacked = torch.stack(values) if values else torch.zeros(0, device=self.device)
        return tuple(found), stacked, None if errors is None else errors.detach()

    def diagnostics(self) -> dict[str, float]:
        """The `train/` metrics since the last call."""
        self.updater.read_rates()
        groups = [g for step in self.updater.steps for g in step.optimizer.param_groups]
        tags = {"actor": "learning_rate", "critic": "critic_learning_rate"}
        rates = {tags[g[ROLE]]: float(g["lr"]) for g in groups if g.get(ROLE, "") in self.rates}
        return {**self.updater.means.take(), **rates}
