"""Learning from the latest rollout alone."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics.functional import explained_variance

from lightning_rl import checks
from lightning_rl.algorithms.inspection import inspect_values
from lightning_rl.algorithms.latest_rollout import Columns, LatestRollout, flatten, joined
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spaces import MASK, SINGLE, Layout
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.functional import generalized_advantages
from lightning_rl.networks.lstm import Sequences
from lightning_rl.networks.modes import mode_dependent
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.policy.actors import CategoricalActor, GaussianActor
from lightning_rl.policy.distributions import Categorical, Gaussian, Mixed
from lightning_rl.policy.numpy_actor import NumpyShortcut
from lightning_rl.policy.observations import Observation
from lightning_rl.transfers import is_host, upload

Distribution = Gaussian | Categorical | Mixed
_FEW_ROWS = 128


class Minibatch(NamedTuple):
    """The argument of an on-policy `update`.

    Attributes:
        obs: Ready for the encoder, normalized as when it was collected.
        action: `[batch, size]`, as the network gave it.
        log_prob: `[batch]`, of the action when it was collected.
        value: `[batch]`, the critic's estimate then.
        advantage: `[batch]`, normalized over the minibatch if that is asked for.
        returns: `[batch]`, the critic's target.
        mask: `[batch, choice]`, the legal actions, or None.
        states: `[batch, 2, size]`, the stored states of a recurrent model's actor and critic.
        sequences: How a recurrent model's rows split into sequences.
    """

    obs: Observation
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor
    mask: Tensor | None = None
    states: Tensor | None = None
    sequences: Sequences | None = None


class Estimates(NamedTuple):
    """What the networks made of a rollout before any update, `[time, env, ...]`.

    Attributes:
        next_value: Of the true next observation, also where a time limit ended the episode.
    """

    log_prob: Tensor
    value: Tensor
    next_value: Tensor
    states: Tensor | None = None


class OnPolicyAlgorithm(LatestRollout):
    """An actor and a state-value critic, trained on one joint loss.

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
        critic_network: A bundled network or your own module, in place of the critic's perceptron.
        share_encoder: One encoder for actor and critic. By default true if they see the same keys.
        critic_learning_rate: By default `learning_rate`.
        critic_weight_decay: By default `weight_decay`.
        critic_warmup: Steps at the start in which only the critic learns, as after `init_from`.
        activation: Of the hidden layers: a name in `torch.nn`, or a class path.
        weight_init: `orthogonal`, `xavier` or `pytorch`. Your own modules keep their own.
        max_grad_norm: Clips the norm of the gradient.
    """

    critic_key = "vf"
    critic_count = 1

    def __init__(
        self,
        *,
        n_steps: int = 2048,
        gae_lambda: float = 0.95,
        ent_coef: ScheduleLike = 0.0,
        vf_coef: float = 0.5,
        normalize_advantage: bool = True,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        squash: bool = False,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        critic_network: ComponentLike | None = None,
        share_encoder: bool | None = None,
        critic_learning_rate: ScheduleLike | None = None,
        critic_weight_decay: float | None = None,
        critic_warmup: int = 0,
        activation: ComponentLike = "Tanh",
        weight_init: str = "orthogonal",
        max_grad_norm: float | None = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation=activation, weight_init=weight_init, max_grad_norm=max_grad_norm, **kwargs
        )
        self.configure_critic(
            critic_learning_rate, critic_weight_decay, critic_network, share_encoder, critic_warmup
        )
        self.steps_per_rollout = checks.count("model.n_steps", n_steps)
        self.gae_lambda = checks.number("model.gae_lambda", gae_lambda, 0, 1)
        self.ent_coef = Schedule("model.ent_coef", ent_coef)
        self.vf_coef = checks.number("model.vf_coef", vf_coef, 0)
        self.normalize_advantage = checks.flag("model.normalize_advantage", normalize_advantage)
        self.policy_options: dict[str, Any] = {
            "log_std_init": checks.number("model.log_std_init", log_std_init, -20, 2),
            "state_dependent_std": checks.flag("model.state_dependent_std", state_dependent_std),
            "squash": checks.flag("model.squash", squash),
        }
        self.configure_sde(use_sde, sde_sample_freq)
        if use_sde and state_dependent_std:
            raise InputError(
                "model.use_sde: has its own standard deviation. Remove model.state_dependent_std."
            )
        self._shortcuts = (NumpyShortcut(), NumpyShortcut())
        self._last_fit: Tensor | None = None

    def build(self, spec: EnvSpec) -> None:
        boxes = [isinstance(part.space, spaces.Box) for part in Layout(spec.action_space).leaves]
        for name in ("log_std_init", "state_dependent_std", "squash"):
            if self.policy_options[name] and not any(boxes):
                raise InputError(f"model.{name}: needs Box actions, not {spec.action_space}.")
        if self.sde_noise is not None and not all(boxes):
            raise InputError(f"model.use_sde: needs only Box actions, not {spec.action_space}.")
        if self.policy_options["squash"]:
            self.require_bounded_actions(spec, "model.squash")
        widths = [] if spec.has_images else [64, 64]
        self.policy = self.make_policy(spec, "stochastic", widths, **self.policy_options)
        self.critic_feature_size = self.make_critic_encoder()
        inputs = self.policy.design.lstm_size or self.critic_feature_size
        self.critic = self.critic_choice.make(inputs, 1)

    def configure_optimizers(self) -> Optimizer:
        own = {id(parameter) for parameter in self.policy.parameters()}
        others = [parameter for parameter in self.parameters() if id(parameter) not in own]
        self.optimizer = self.make_optimizer(actor=self.policy.parameters(), critic=others)
        return self.optimizer

    # By default, an algorithm takes one gradient step on each whole rollout.

    def learn(self, rollout: Rollout) -> None:
        experience = rollout.to(self.device)
        experience = experience._replace(reward=self.scale_rewards(experience.reward))
        is_one_update = type(self).minibatches is OnPolicyAlgorithm.minibatches
        is_small = rollout.size <= _FEW_ROWS and not self.policy.preprocessor.images
        if is_one_update and is_small and self.updater.fast_path.compiled:
            # On so few rows, each operation outside the graph costs more than its arithmetic.
            inputs = (experience, upload(self.valid_rows(rollout), self.device))
            self._last_fit = self.updater.run(self._estimate_and_update, self.steps, *inputs)[1]
            return
        data = self._with_advantages(experience)
        for rows, sequences in self.minibatches(rollout):
            if self.should_stop(self.run_update(data, rows, sequences)):
                break

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, Sequences | None]]:
        """The rows of each update, as indices into the flattened `[time, env]`."""
        yield self.valid_rows(rollout), None

    def should_stop(self, metrics: Mapping[str, float]) -> bool:
        """Whether to skip the remaining updates of this rollout."""
        return False

    def _with_advantages(self, experience: Experience) -> tuple[Columns, Columns]:
        old = self.estimate(experience)
        ends = (experience.terminated, experience.done)
        advantage = generalized_advantages(
            experience.reward, old.value, old.next_value, *ends, self.gamma, self.gae_lambda
        )
        return self.training_data(experience, old, advantage)

    def _estimate_and_update(self, experience: Experience, index: Tensor) -> Any:
        obs, columns = self._with_advantages(experience)
        names, metrics, _ = self._update_on_raw(obs, columns, index, None)
        return names, metrics, columns["scalars"]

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

    # The networks.

    def freeze_modes(self) -> None:
        """Keep Dropout off and BatchNorm frozen, so that updates judge the policy that acted."""
        for network in (self.policy, self.critic_encoder, getattr(self, "critic", self.policy)):
            for layer in mode_dependent(network):
                # In evaluation mode, cuDNN has no backward pass for a recurrent layer.
                layer.training = isinstance(layer, nn.RNNBase) and not layer.dropout

    def encode_for_both(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """What the actor reads and what the critic reads."""
        for_actor, own = self.policy.encoder(obs), self.own_critic_encoder
        return for_actor, for_actor if own is None else own(obs)

    def assess(self, batch: Minibatch) -> tuple[Distribution, Tensor]:
        """The present policy and `[batch]` values, on a minibatch."""
        for_actor, for_critic = self.minibatch_features(batch)
        distribution = self.policy.actor(for_actor, batch.mask)
        value = self.critic(for_critic).squeeze(1).float()
        continuous = distribution.continuous if isinstance(distribution, Mixed) else distribution
        if isinstance(continuous, Gaussian):
            self.record(std=continuous.log_std.exp().mean())
        return distribution, value

    def minibatch_features(self, batch: Minibatch) -> tuple[Tensor, Tensor]:
        """The features of a minibatch, whose rows a recurrent model takes in order."""
        return self.encode_for_both(batch.obs)

    @torch.no_grad()
    def estimate(self, experience: Experience) -> Estimates:
        """Log-probabilities and values of a whole rollout, in one pass after it is collected."""
        obs, shape = flatten(experience.obs), experience.start.shape
        action = torch.cat([experience.action, experience.action[:1]]).flatten(0, 1)  # as many rows
        pieces = [self._estimate_rows(part, action[rows]) for rows, part in self.pieces(obs)]
        log_prob, value = map(joined, zip(*pieces, strict=True))
        value = value.view(shape)
        next_value, cut = value[1:], experience.truncated
        if torch.compiler.is_compiling() or not is_host(self.device):  # shapes must be fixed
            finals = self.pieces(flatten(experience.final_obs))
            final_value = joined([self._value(self.policy.preprocessor(x)) for _, x in finals])
            next_value = torch.where(cut, final_value.view(cut.shape), next_value)
        elif cut.any():
            final = self.policy.preprocessor({n: x[cut] for n, x in experience.final_obs.items()})
            next_value = next_value.masked_scatter(cut, self._value(final))
        return Estimates(log_prob.view(shape)[:-1], value[:-1], next_value)

    def value(self, observation: Any) -> Any:
        """The critic's value of one raw observation or a batch. An LSTM's state is blank."""
        return inspect_values(self, lambda obs, *_: self._value(obs), observation, None, None)

    def _value(self, obs: Observation) -> Tensor:
        value: Tensor = self.critic(self.critic_encoder(obs))
        return value.squeeze(1).float()

    def _estimate_rows(self, obs: Columns, action: Tensor) -> tuple[Tensor, Tensor]:
        policy, actor = self.policy, self.policy.actor
        few = len(action) <= _FEW_ROWS and action.is_cpu and not torch.is_autocast_enabled("cpu")
        few = few and not (self.defers_reads or torch.compiler.is_compiling())
        if few:  # NumPy is quicker on few rows
            acting = self._shortcuts[0].of(policy.preprocessor, policy.encoder, actor.network)
            judging = self._shortcuts[1].of(policy.preprocessor, self.critic_encoder, self.critic)
            if acting and judging and isinstance(actor, GaussianActor | CategoricalActor):
                rows = obs[SINGLE].numpy()
                distribution = actor.distribution(torch.from_numpy(acting(rows)), obs.get(MASK))
                return distribution.log_prob(action), torch.from_numpy(judging(rows)[:, 0])
        for_actor, for_critic = self.encode_for_both(policy.preprocessor(obs))
        log_prob = actor(for_actor, obs.get(MASK)).log_prob(action)
        return log_prob, self.critic(for_critic).squeeze(1).float()

    # From a rollout to updates.

    def training_data(
        self, experience: Experience, old: Estimates, advantage: Tensor
    ) -> tuple[Columns, Columns]:
        """All that minibatches are drawn from: the observations, and the other columns."""
        advantage = (advantage * experience.valid).float()
        scalars = torch.stack([old.log_prob, old.value, advantage], 2)
        if not torch.compiler.is_compiling():  # a graph hands them back instead
            self._last_fit = scalars
        columns = {"action": experience.action, "scalars": scalars}
        return experience.obs, columns if old.states is None else {**columns, "states": old.states}

    def run_update(
        self, data: tuple[Columns, Columns], rows: np.ndarray, sequences: Sequences | None = None
    ) -> Mapping[str, float]:
        """Call `update` on some rows of the flattened `[time, env]`, and return its metrics."""
        index = upload(rows, self.device)
        return self.updater.run(self._update_on_raw, self.steps, *data, index, sequences)[0]

    def _update_on_raw(
        self, obs: Columns, columns: Columns, index: Tensor, sequences: Sequences | None
    ) -> Any:
        obs, rows = ({name: x[index] for name, x in flatten(one).items()} for one in (obs, columns))
        log_prob, value, advantage = rows["scalars"].unbind(1)
        returns = advantage + value
        if self.normalize_advantage and len(index) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        numbers = (rows["action"], log_prob, value, advantage, returns)
        prepared = self.policy.preprocessor(obs)
        batch = Minibatch(prepared, *numbers, obs.get(MASK), rows.get("states"), sequences)
        return self.outputs(self.update(batch))

    def diagnostics(self) -> dict[str, float]:
        metrics = super().diagnostics()
        if self._last_fit is not None:
            _, value, advantage = self._last_fit.flatten(0, 1).double().unbind(1)
            share = explained_variance(value, value + advantage)
            metrics["explained_variance"] = float(torch.as_tensor(share))
        return metrics
