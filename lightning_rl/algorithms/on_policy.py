"""Learning from the latest rollout alone: the batch, the settings and networks, and the feed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics.functional import explained_variance

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.blueprint import require_bounded_actions
from lightning_rl.algorithms.critics import CriticSettings
from lightning_rl.algorithms.inspection import inspect_values
from lightning_rl.algorithms.rollout_rows import Columns, RolloutRows, flatten, joined, spread
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, SINGLE, Layout
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.exploration import PeriodicNoise
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.functional import generalized_advantages
from lightning_rl.networks.modes import mode_dependent
from lightning_rl.networks.perceptron import WeightInit
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.policy.actors import CategoricalActor, GaussianActor, LogStd
from lightning_rl.policy.distributions import Categorical, Gaussian, Mixed
from lightning_rl.policy.numpy_actor import NumpyShortcut
from lightning_rl.policy.observations import Observation
from lightning_rl.policy.remembering import History, Inputs, Remembering
from lightning_rl.transfers import selected_rows
from lightning_rl.validation import Count, CountOrAll, Fraction, NonNegative, Positive, validated

Distribution = Gaussian | Categorical | Mixed
_FEW_ROWS = 128
"""Up to so many, each of torch's operations outside a graph costs more than its arithmetic."""


class Minibatch(NamedTuple):
    """The argument of an on-policy `update`.

    Attributes:
        obs: Ready for the encoder, normalized as when it was collected. With a memory, a `History`.
        action: `[batch, size]`, as the network gave it.
        log_prob: `[batch]`, of the action when it was collected.
        value: `[batch]`, the critic's estimate then.
        advantage: `[batch]`, standardized over the minibatch with `normalize_advantage`.
        returns: `[batch]`, the critic's target.
        mask: `[batch, choice]`, the legal actions, or None.
    """

    obs: Inputs
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor
    mask: Tensor | None = None


class OnPolicyAlgorithm(CriticSettings, Algorithm):
    """An actor and a state-value critic, which a `RolloutFeed` gives `Minibatch`es.

    Args:
        n_steps: Vector steps in one rollout.
        gae_lambda: Trades bias for variance in advantages. 1 gives n-step returns.
        ent_coef: The weight of the entropy bonus. A number or a schedule.
        vf_coef: The weight of the value loss.
        normalize_advantage: Standardize advantages in each minibatch.
        log_std_init: The logarithm of the first standard deviation, where the bounds are -1 and 1.
        state_dependent_std: Have the network give the standard deviation, not a free parameter.
        squash: Pass continuous actions through tanh instead of clipping them.
        use_sde: Explore by state-dependent noise (gSDE), which is smooth over time.
        sde_sample_freq: Vector steps for which gSDE holds its noise. -1 is one rollout.
    """

    feed: "RolloutFeed"
    net_arch_keys = ("pi", "vf")
    critic_count = 1

    @validated("model.")
    def __init__(
        self,
        *,
        n_steps: Count = 2048,
        gae_lambda: Fraction = 0.95,
        ent_coef: ScheduleLike = 0.0,
        vf_coef: NonNegative = 0.5,
        normalize_advantage: bool = True,
        log_std_init: LogStd = 0.0,
        state_dependent_std: bool = False,
        squash: bool = False,
        use_sde: bool = False,
        sde_sample_freq: CountOrAll = -1,
        activation: ComponentLike = "Tanh",
        weight_init: WeightInit = "orthogonal",
        max_grad_norm: Positive | None = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation=activation, weight_init=weight_init, max_grad_norm=max_grad_norm, **kwargs
        )
        if use_sde and state_dependent_std:
            raise InputError(
                "model.use_sde: has its own standard deviation. Remove model.state_dependent_std."
            )
        self.steps_per_rollout, self.gae_lambda = n_steps, gae_lambda
        self.vf_coef, self.normalize_advantage = vf_coef, normalize_advantage
        self.ent_coef = Schedule("model.ent_coef", ent_coef)
        self.in_reward_units = bool(ent_coef) and not normalize_advantage
        self.sde_noise = PeriodicNoise(sde_sample_freq) if use_sde else None
        self.blueprint.design |= {"log_std_init": log_std_init, "sde": use_sde}
        self.blueprint.design |= {"state_dependent_std": state_dependent_std, "squash": squash}
        self.feed = RolloutFeed(self)

    def build(self, spec: EnvSpec) -> None:
        _require_suitable_actions(spec.action_space, self.blueprint.design)
        self.policy = self.make_policy(spec, "stochastic", [] if spec.has_images else [64, 64])
        self.critic = self.critic_choice.make(self.make_critic_encoder(), 1)

    def configure_optimizers(self) -> Optimizer:
        own = {id(parameter) for parameter in self.policy.parameters()}
        others = [parameter for parameter in self.parameters() if id(parameter) not in own]
        self.optimizer = self.make_optimizer(actor=self.policy.parameters(), critic=others)
        return self.optimizer

    def assess(self, batch: Minibatch) -> tuple[Distribution, Tensor]:
        """The present policy and `[batch]` values, on a minibatch."""
        for_actor, for_critic = self.feed.features(batch.obs)
        distribution = self.policy.actor(for_actor, batch.mask)
        value = self.critic(for_critic).squeeze(1).float()
        continuous = distribution.continuous if isinstance(distribution, Mixed) else distribution
        if isinstance(continuous, Gaussian):
            self.record(std=continuous.log_std.exp().mean())
        return distribution, value

    def value(self, observation: Any) -> Any:
        """The critic's value of one raw observation or a batch. A memory is blank."""
        return inspect_values(self, lambda obs, *_: self.feed.value(obs), observation, None, None)

    # Unless a subclass says otherwise, each whole rollout gets one step on a joint loss.

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, None]]:
        """The rows of each update, as indices into the flattened `[time, env]`."""
        yield self.feed.valid_rows(rollout), None

    def update(self, batch: Minibatch) -> Metrics:
        """One step on the policy loss, the value loss and the entropy bonus together."""
        distribution, value = self.assess(batch)
        policy_loss = self.actor_loss(batch, distribution)
        value_loss = self.critic_loss(batch, value)
        entropy = distribution.entropy().mean()
        loss = policy_loss + self.vf_coef * value_loss - self.ent_coef.tensor * entropy
        self.record(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return {"loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

    def actor_loss(self, batch: Minibatch, distribution: Distribution) -> Tensor:
        """The policy's loss."""
        raise NotImplementedError

    def critic_loss(self, batch: Minibatch, value: Tensor) -> Tensor:
        """The error against the returns."""
        return self.regression(value, batch.returns)

    def should_stop(self, metrics: Mapping[str, float]) -> bool:
        """Whether to skip this rollout's remaining updates, given what the last one returned."""
        return False


class Estimates(NamedTuple):
    """What the networks made of a rollout before any update, `[time, env, ...]`.

    Attributes:
        next_value: Of the true next observation, also where a time limit ended the episode.
        past: What minibatches need of the memories, if there are any.
    """

    log_prob: Tensor
    value: Tensor
    next_value: Tensor
    past: tuple[Tensor, ...] | None = None


class RolloutFeed(RolloutRows):
    """Estimates a rollout's advantages once, and then updates on minibatches of it."""

    model: OnPolicyAlgorithm

    def __init__(self, model: OnPolicyAlgorithm) -> None:
        super().__init__(model)
        self._shortcuts = (NumpyShortcut(), NumpyShortcut())
        self._latest: Tensor | None = None

    # From a rollout to updates. `updater.run` calls a method directly, or as one compiled graph.

    def learn(self, rollout: Rollout) -> None:
        """Estimate the advantages, and then update on each of the algorithm's minibatches."""
        model, experience = self.model, rollout.to(self.model.device)
        if rollout.game_steps and not rollout.valid.any():
            return
        batches = iter(model.minibatches(rollout))
        past = None
        if self._fits_one_graph(rollout):
            columns, metrics = self._estimate_with_first_update(experience, next(batches)[0])
            batches = iter(()) if model.should_stop(metrics) else batches
        else:
            old = self.estimate(experience)
            columns, past = self.columns(experience, old), old.past
        self._latest = columns["scalars"]
        for rows, _ in batches:
            inputs = (experience.obs, columns, past, self.located(rows, experience))
            metrics, _ = model.updater.run(self._update_on, model.steps, *inputs)
            if model.should_stop(metrics):
                break

    def columns(self, experience: Experience, old: Estimates) -> Columns:
        """What minibatches are drawn from. `scalars` are log-probability, value and advantage."""
        model = self.model
        advantage = generalized_advantages(
            model.scale_rewards(experience.reward),
            old.value,
            old.next_value,
            experience.terminated,
            experience.done,
            model.gamma,
            model.gae_lambda,
        )
        scalars = torch.stack([old.log_prob, old.value, (advantage * experience.valid).float()], 2)
        return {"action": experience.action, "scalars": scalars}

    def _update_on(
        self, obs: Columns, columns: Columns, past: Any, located: Sequence[Tensor]
    ) -> Any:
        """Gather a minibatch, standardize its advantages, and update."""
        rows = {name: x[located[0]] for name, x in flatten(columns).items()}
        log_prob, value, advantage = rows["scalars"].unbind(1)
        returns = advantage + value
        if self.model.normalize_advantage and len(value) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        numbers = (rows["action"], log_prob, value, advantage, returns)
        prepared, mask = self.inputs(obs, past, located)
        return *self.model.run_update(Minibatch(prepared, *numbers, mask)), None

    # A shortcut for A2C, whose small rollouts get one update each.

    def _fits_one_graph(self, rollout: Rollout) -> bool:
        model = self.model
        is_few = rollout.size <= _FEW_ROWS and not model.policy.preprocessor.images
        is_few &= model.policy.memory is None and not rollout.game_steps
        return is_few and not model.batch_size and model.updater.fast_path.compiled

    def _estimate_with_first_update(
        self, experience: Experience, rows: np.ndarray
    ) -> tuple[Columns, Mapping[str, float]]:
        model = self.model
        inputs = (experience, self.located(rows, experience))
        metrics, scalars = model.updater.run(self._estimate_and_update, model.steps, *inputs)
        return {"action": experience.action, "scalars": scalars}, metrics

    def _estimate_and_update(self, experience: Experience, located: Sequence[Tensor]) -> Any:
        columns = self.columns(experience, self.estimate(experience))
        return *self._update_on(experience.obs, columns, None, located)[:2], columns["scalars"]

    # Running the networks.

    @torch.no_grad()
    def estimate(self, experience: Experience) -> Estimates:
        """Log-probabilities and values of a whole rollout, in one pass after it is collected."""
        if experience.state is not None:
            return self._estimate_with_memory(experience)
        obs, shape = flatten(experience.obs), experience.start.shape
        action = torch.cat([experience.action, experience.action[:1]]).flatten(0, 1)  # as many rows
        needed = self.needed_rows(experience)
        obs, action = {name: x[needed] for name, x in obs.items()}, action[needed]
        pieces = [self._estimate_rows(part, action[rows]) for rows, part in self.pieces(obs)]
        log_prob, value = (spread(joined(x), needed) for x in zip(*pieces, strict=True))
        value, cut = value.view(shape), experience.truncated.flatten()
        next_value = value[1:].flatten()
        if (rows := selected_rows(cut)) is not None:
            finals = self.pieces({n: x[rows] for n, x in flatten(experience.final_obs).items()})
            final = joined([self.value(self.model.policy.preprocessor(x)) for _, x in finals])
            next_value = next_value.clone()
            next_value[rows] = torch.where(cut[rows], final, next_value[rows])
        return Estimates(log_prob.view(shape)[:-1], value[:-1], next_value.view_as(value[1:]))

    def _estimate_with_memory(self, steps: Experience) -> Estimates:
        model, (found, past) = self.model, self.recall(steps)
        mask = steps.obs[MASK][:-1].flatten(0, 1) if MASK in steps.obs else None
        policy = model.policy.actor(found[0].features[:-1].flatten(0, 1), mask)
        log_prob = policy.log_prob(steps.action.flatten(0, 1)).view(steps.reward.shape)
        value = model.critic(found[-1].features.flatten(0, 1)).float().view(steps.start.shape)
        next_value, cut = value[1:].flatten().clone(), steps.truncated.flatten()
        if (rows := selected_rows(cut)) is not None:
            final = model.critic(found[-1].final.flatten(0, 1)[rows])[:, 0].float()
            next_value[rows] = torch.where(cut[rows], final, next_value[rows])
        return Estimates(log_prob, value[:-1], next_value.view_as(log_prob), past)

    def features(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        """What the actor reads and what the critic reads."""
        actors, own = self.model.policy.encoder, self.model.own_critic_encoder
        if (
            isinstance(obs, History)
            and isinstance(actors, Remembering)
            and isinstance(own, Remembering)
        ):
            first = actors.encoder(obs.steps)
            second = first if own.encoder is actors.encoder else own.encoder(obs.steps)
            return actors.recall(first, obs), own.recall(second, obs)
        for_actor = actors(obs)
        return for_actor, for_actor if own is None else own(obs)

    def value(self, obs: Observation) -> Tensor:
        """The critic's, `[batch]`."""
        value: Tensor = self.model.critic(self.model.critic_encoder(obs))
        return value.squeeze(1).float()

    def _estimate_rows(self, obs: Columns, action: Tensor) -> tuple[Tensor, Tensor]:
        model, policy, actor = self.model, self.model.policy, self.model.policy.actor
        in_numpy = not (model.updater.defers_reads or torch.compiler.is_compiling())
        if in_numpy and len(action) <= _FEW_ROWS and not torch.is_autocast_enabled("cpu"):
            acting = self._shortcuts[0].of(policy.preprocessor, policy.encoder, actor.network)
            judging = self._shortcuts[1].of(policy.preprocessor, model.critic_encoder, model.critic)
            if acting and judging and isinstance(actor, GaussianActor | CategoricalActor):
                rows = obs[SINGLE].numpy()
                distribution = actor.distribution(torch.from_numpy(acting(rows)), obs.get(MASK))
                return distribution.log_prob(action), torch.from_numpy(judging(rows)[:, 0])
        for_actor, for_critic = self.features(policy.preprocessor(obs))
        log_prob = actor(for_actor, obs.get(MASK)).log_prob(action)
        return log_prob, model.critic(for_critic).squeeze(1).float()

    def start(self, envs: Environments | None) -> None:
        """Keep Dropout off and BatchNorm frozen, so that updates judge the policy that acted."""
        model = self.model
        for network in (model.policy, model.critic_encoder, getattr(model, "critic", model.policy)):
            for layer in mode_dependent(network):
                # In evaluation mode, cuDNN has no backward pass for a recurrent layer.
                layer.training = isinstance(layer, nn.RNNBase) and not layer.dropout

    def diagnostics(self) -> dict[str, float]:
        if self._latest is None:
            return {}
        _, value, advantage = self._latest.flatten(0, 1).double().unbind(1)
        share = explained_variance(value, value + advantage)
        return {"explained_variance": float(torch.as_tensor(share))}


def _require_suitable_actions(space: spaces.Space[Any], design: dict[str, Any]) -> None:
    boxes = [isinstance(part.space, spaces.Box) for part in Layout(space).leaves]
    for name in ("log_std_init", "state_dependent_std", "squash"):
        if design[name] and not any(boxes):
            raise InputError(f"model.{name}: needs Box actions, not {space}.")
    if design["sde"] and not all(boxes):
        raise InputError(f"model.use_sde: needs only Box actions, not {space}.")
    if design["squash"]:
        require_bounded_actions(space, "model.squash")
