"""Learning from the latest rollout alone."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics.functional import explained_variance

from lightning_rl import checks
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.footprint import Footprint
from lightning_rl.data.rollout import Rollout
from lightning_rl.envs.spaces import MASK, SINGLE, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.functional import generalized_advantages
from lightning_rl.limits import Need
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.policy.distributions import Categorical, Gaussian
from lightning_rl.policy.memory import Sequences
from lightning_rl.policy.mirror import Mirror, mirror
from lightning_rl.policy.observations import Observation
from lightning_rl.policy.player import to_tensors
from lightning_rl.settings.imports import ComponentLike

Distribution = Gaussian | Categorical
_IMAGES_AT_ONCE = 256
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
        states: `[batch, lstm, 2, layer, size]`, the stored states of a recurrent model.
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
    """What the networks made of a rollout before any update, `[time, env, ...]`."""

    log_prob: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    states: np.ndarray | None = None


class OnPolicyAlgorithm(Algorithm):
    """An actor and a state-value critic over one encoder, trained on one joint loss.

    Args:
        n_steps: Calls of the vector environment in one rollout.
        gae_lambda: Trades bias for variance in advantages. 1 gives n-step returns.
        ent_coef: The weight of the entropy bonus. A number or a schedule.
        vf_coef: The weight of the value loss.
        normalize_advantage: Standardize advantages in each minibatch.
        log_std_init: The logarithm of a Gaussian's first spread, where the bounds are -1 and 1.
        state_dependent_std: Have the network give the spread, instead of a free parameter.
        squash: Pass continuous actions through tanh instead of clipping them.
        critic_learning_rate: By default `learning_rate`.
        critic_weight_decay: By default `weight_decay`.
        activation: Of the hidden layers: a name in `torch.nn`, or a class path.
        weight_init: `orthogonal`, `xavier` or `pytorch`. A custom encoder keeps its own.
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
        critic_learning_rate: ScheduleLike | None = None,
        critic_weight_decay: float | None = None,
        activation: ComponentLike = "Tanh",
        weight_init: str = "orthogonal",
        max_grad_norm: float | None = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation=activation, weight_init=weight_init, max_grad_norm=max_grad_norm, **kwargs
        )
        self.configure_critic(critic_learning_rate, critic_weight_decay)
        self.calls_per_batch = checks.count("model.n_steps", n_steps)
        self.gae_lambda = checks.number("model.gae_lambda", gae_lambda, 0, 1)
        self.ent_coef = Schedule("model.ent_coef", ent_coef)
        self.vf_coef = checks.number("model.vf_coef", vf_coef, 0)
        self.normalize_advantage = checks.flag("model.normalize_advantage", normalize_advantage)
        self.policy_options: dict[str, Any] = {
            "log_std_init": checks.number("model.log_std_init", log_std_init, -20, 2),
            "state_dependent_std": checks.flag("model.state_dependent_std", state_dependent_std),
            "squash": checks.flag("model.squash", squash),
        }
        self._mirrors: list[Mirror] = []
        self._last_fit: tuple[np.ndarray, np.ndarray] | None = None

    def build(self, spec: EnvSpec) -> None:
        for name in ("log_std_init", "state_dependent_std", "squash"):
            if self.policy_options[name] and not isinstance(spec.action_space, spaces.Box):
                raise InputError(f"model.{name}: needs Box actions, not {spec.action_space}.")
        if self.policy_options["squash"]:
            self.require_bounded_actions(spec, "model.squash")
        widths = [] if spec.has_images else [64, 64]
        self.policy = self.make_policy(spec, "stochastic", widths, **self.policy_options)
        inputs = self.policy.design.lstm_size or self.policy.feature_size
        self.critic = self.policy.layers.mlp(inputs, self.widths("vf", widths), 1)

    def configure_optimizers(self) -> Optimizer:
        own = {id(parameter) for parameter in self.policy.parameters()}
        others = [parameter for parameter in self.parameters() if id(parameter) not in own]
        self.optimizer = self.make_optimizer(actor=self.policy.parameters(), critic=others)
        return self.optimizer

    def update(self, batch: Minibatch) -> Metrics:
        """One step on the policy loss, the value loss and the entropy bonus together."""
        distribution, value = self.assess(batch)
        policy_loss = self.actor_loss(batch, distribution)
        value_loss = self.critic_loss(batch, value)
        entropy = distribution.entropy().mean()
        loss = policy_loss + self.vf_coef * value_loss - self.ent_coef.tensor * entropy
        if isinstance(distribution, Gaussian):
            self.record(std=distribution.log_std.exp().mean())
        self.record(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return {"loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

    def assess(self, batch: Minibatch) -> tuple[Distribution, Tensor]:
        """The present policy and `[batch]` values, on a minibatch."""
        return self.heads(self.policy.encoder(batch.obs), batch.mask)

    def heads(self, features: Tensor, mask: Tensor | None) -> tuple[Distribution, Tensor]:
        """The policy and the value, from the encoder's features."""
        return self.policy.actor(features, mask), self.critic(features).squeeze(1).float()

    def actor_loss(self, batch: Minibatch, distribution: Distribution) -> Tensor:
        """The policy's loss."""
        raise NotImplementedError

    def critic_loss(self, batch: Minibatch, value: Tensor) -> Tensor:
        """The error against the returns."""
        return self.regression(value, batch.returns)

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, Sequences | None]]:
        """The rows of each update, into the flattened `[time, env]`. By default all, once."""
        yield self.valid_rows(rollout), None

    def should_stop(self, metrics: dict[str, float]) -> bool:
        """Whether to skip the remaining updates of this rollout."""
        return False

    def valid_rows(self, rollout: Rollout) -> np.ndarray:
        """Every row, with random others in place of those that an autoreset used up."""
        rows, valid = np.arange(rollout.valid.size), rollout.valid.ravel()
        if not valid.all() and valid.any():
            rows[~valid] = self.rng.choice(rows[valid], (~valid).sum())
        return rows

    def connect(self) -> None:
        """Keep Dropout off and BatchNorm frozen, so that updates judge the policy that acted."""
        self.policy.encoder.eval()
        for layer in self.policy.encoder.modules():
            if isinstance(layer, nn.RNNBase) and not layer.dropout:
                layer.train()  # cuDNN has no backward pass for it otherwise
        super().connect()
        stock = type(self).heads is OnPolicyAlgorithm.heads and hasattr(self, "critic")
        plain = stock and self.device.type == "cpu"
        networks = (self.policy.actor.network, self.critic) if plain else ()
        self._mirrors = [found for one in networks if (found := mirror(self.policy, one))]

    def learn(self, rollout: Rollout) -> None:
        steps, device = self.steps, self.device
        self.updater.advance(steps - rollout.reward.size * self.ranks.count)
        with torch.no_grad():
            old = self.estimate(rollout)
        reward = (
            rollout.reward if self.reward_scaler is None else self.reward_scaler(rollout.reward)
        )
        advantage = generalized_advantages(
            reward,
            old.value,
            old.next_value,
            rollout.terminated,
            rollout.done,
            self.gamma,
            self.gae_lambda,
        )
        advantage *= rollout.valid
        returns = advantage + old.value
        self._last_fit = (old.value, returns)
        scalars = np.array([old.log_prob, old.value, advantage, returns], np.float32)
        scalars = scalars.transpose(1, 2, 0).copy()
        columns = {"action": rollout.action, "scalars": scalars}
        if old.states is not None:
            columns["states"] = old.states
        obs = to_tensors(flatten({name: x[:-1] for name, x in rollout.obs.items()}), device)
        data = to_tensors(flatten(columns), device)
        for rows, sequences in self.minibatches(rollout):
            index = torch.from_numpy(rows).to(device)
            metrics, _ = self.updater.run(self._update_on_raw, steps, obs, data, index, sequences)
            if self.should_stop(metrics):
                break

    def estimate(self, rollout: Rollout) -> Estimates:
        """Log-probabilities and values of a whole rollout, in one pass after it is collected."""
        shape = rollout.start.shape
        actions = np.concatenate([rollout.action, rollout.action[-1:]])  # the last is a filler
        obs, action = flatten(rollout.obs), actions.reshape(-1, actions.shape[2])
        size = _IMAGES_AT_ONCE if self.policy.preprocessor.images else len(action)
        log_prob, value = np.empty((2, *shape), np.float32)
        for first in range(0, len(action), size):
            rows = slice(first, first + size)
            distribution, values = self._judge({name: x[rows] for name, x in obs.items()})
            taken = torch.from_numpy(action[rows]).to(self.device)
            log_prob.ravel()[rows] = distribution.log_prob(taken).numpy(force=True)
            value.ravel()[rows] = values.numpy(force=True)
        next_value = value[1:].copy()
        if (cut := time_limits(rollout)).any():
            features = self.encode(rollout.final_observations(cut))
            next_value[cut] = self.critic(features)[:, 0].float().numpy(force=True)
        return Estimates(log_prob[:-1], value[:-1], next_value)

    def encode(self, obs: Leaves) -> Tensor:
        """The features of raw `[batch, ...]` observations."""
        features: Tensor = self.policy.encoder(
            self.policy.preprocessor(to_tensors(obs, self.device))
        )
        return features

    def _judge(self, obs: Leaves) -> tuple[Distribution, Tensor]:
        """`heads` of raw observations: in NumPy for a short rollout, where that is quicker."""
        mask = torch.from_numpy(obs[MASK]).to(self.device) if MASK in obs else None
        few = len(self._mirrors) == 2 and len(obs[SINGLE]) <= _FEW_ROWS
        if not few or torch.is_autocast_enabled("cpu"):
            return self.heads(self.encode(obs), mask)
        output, value = (torch.from_numpy(run(obs[SINGLE])) for run in self._mirrors)
        actor: Any = self.policy.actor
        return actor.distribution(output, mask), value[:, 0]

    def _update_on_raw(
        self, obs: dict[str, Tensor], data: Metrics, index: Tensor, sequences: Sequences | None
    ) -> Any:
        obs = {name: x[index] for name, x in obs.items()}
        log_prob, value, advantage, returns = data["scalars"][index].unbind(1)
        if self.normalize_advantage and len(index) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        states = data["states"][index] if "states" in data else None
        numbers = (data["action"][index], log_prob, value, advantage, returns)
        batch = Minibatch(self.policy.preprocessor(obs), *numbers, obs.get(MASK), states, sequences)
        return self.outputs(self.update(batch))

    def memory_needs(self, footprint: Footprint, obs: Leaves) -> list[Need]:
        return [footprint.on_policy(self.calls_per_batch, getattr(self, "batch_size", None), obs)]

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        return steps / steps_per_batch

    def diagnostics(self) -> dict[str, float]:
        metrics = super().diagnostics()
        if self._last_fit is not None:
            value, returns = (
                torch.as_tensor(x.ravel(), dtype=torch.float64) for x in self._last_fit
            )
            metrics["explained_variance"] = float(
                torch.as_tensor(explained_variance(value, returns))
            )
        return metrics


def flatten(columns: Leaves) -> Leaves:
    """Merge the `[time, env]` axes."""
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in columns.items()}


def time_limits(rollout: Rollout) -> np.ndarray:
    """`[time, env]`, true where an episode was cut short, and so still has a value."""
    cut: np.ndarray = rollout.done & ~rollout.terminated
    return cut
