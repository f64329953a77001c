"""Soft Actor-Critic. Equations are those of Haarnoja et al. (2018), arXiv:1812.05905."""

import math
from typing import Any, ClassVar, Literal

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.algorithms import discrete_sac, inspection
from lightning_rl.algorithms.blueprint import require_bounded_actions
from lightning_rl.algorithms.cloning import HeldNearData
from lightning_rl.algorithms.critics import CriticSettings, make_critics, make_optimizers
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.exploration import ActionNoise, PeriodicNoise
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.target import Target
from lightning_rl.optim.metrics import Metrics
from lightning_rl.policy.actors import LogStd
from lightning_rl.transfers import Array
from lightning_rl.validation import (
    Count,
    CountOrAll,
    NonNegative,
    Number,
    Positive,
    checked,
    validated,
)


class SAC(CriticSettings, HeldNearData):
    """A stochastic policy that maximizes return plus entropy, judged by twin critics.

    Args:
        ent_coef: The temperature: a fixed number, or learned, from 1 (`auto`) or 0.1 (`auto_0.1`).
            By default `auto_0.01`, or `auto` where rewards are not normalized.
        target_entropy: What a learned temperature aims at. `auto` is minus the action's size, or
            for Discrete actions half the entropy of a uniform choice among the legal ones.
        n_critics: How many, by default 2. The target takes the lowest of their values.
        policy_delay: Critic updates for each actor update. Null is 1.
        use_sde: Explore by state-dependent noise (gSDE), which is smooth over time.
        sde_sample_freq: Vector steps for which gSDE holds its noise. -1 is one `train_freq`.
            By default that, or 16 where it is a single step.
        log_std_init: The logarithm of the first standard deviation of gSDE's weights.
        action_noise: Added to sampled actions, in the form that DDPG takes. By default none.

    Attributes:
        sampled_entropy: Left by `actor_loss` for the temperature, to save the actor a second pass.
    """

    critic_count = 2
    entropy_per_dimension: ClassVar[float] = -1.0
    takes_discrete_actions: ClassVar[bool] = True
    sampled_entropy: Tensor | None = None

    @validated("model.")
    def __init__(
        self,
        *,
        ent_coef: float | str | None = None,
        target_entropy: Number | Literal["auto"] = "auto",
        n_critics: Count | None = None,
        policy_delay: Count | None = None,
        use_sde: bool = False,
        sde_sample_freq: CountOrAll | None = None,
        log_std_init: LogStd = -3.0,
        action_noise: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fixed_alpha, self.first_alpha = _temperature(ent_coef)
        self.in_reward_units = ent_coef is not None
        self.target_entropy = None if target_entropy == "auto" else target_entropy
        self.critic_count = n_critics or self.critic_count
        self.policy_delay = policy_delay or self.policy_delay
        if sde_sample_freq is None:  # noise that is held for one step is not held
            sde_sample_freq = 16 if use_sde and self.steps_per_rollout == 1 else -1
        self._resolved["sde_sample_freq"] = sde_sample_freq
        if use_sde:
            self.sde_noise = PeriodicNoise(sde_sample_freq)
            self.blueprint.design |= {"sde": True, "log_std_init": log_std_init}
        self.action_noise = None if action_noise is None else ActionNoise(action_noise)

    def build(self, spec: EnvSpec) -> None:
        is_able = self.takes_discrete_actions and self.critic_outputs == 1
        self.discrete = is_able and isinstance(spec.action_space, Discrete)
        if self.discrete:
            discrete_sac.check_settings(self.target_entropy, self.sde_noise, self.action_noise)
        else:
            require_bounded_actions(spec.action_space, type(self).__name__)
        actor = "stochastic" if self.discrete else "squashed"
        self.policy = self.make_policy(spec, actor, [256, 256], image_top="layer_norm")
        self.critics = discrete_sac.make_critics(self) if self.discrete else make_critics(self)
        self.build_targets()
        # A scaled reward is about a hundredth of a return, so a temperature of 1 would drown it.
        first = self.first_alpha or (0.01 if self.reward_scaler else 1.0)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(first)))
        if self.target_entropy is None and not self.discrete:
            self.target_entropy = self.entropy_per_dimension * self.policy.actions.size

    def build_targets(self) -> None:
        """Copy the critics and their encoder."""
        self.target_critics, self.target_encoder = Target(self.critics), Target(self.critic_encoder)

    def configure_optimizers(self) -> list[Optimizer]:
        # The critics' optimizer also trains an encoder that the actor shares.
        self.actor_optimizer, self.critic_optimizer = make_optimizers(self, self.critics)
        self.alpha_optimizer = self.make_optimizer(actor=[self.log_alpha])
        self.alpha_optimizer.param_groups[0]["weight_decay"] = 0.0
        return [self.actor_optimizer, self.critic_optimizer, self.alpha_optimizer]

    def behavior(self, obs: Leaves, start: Array) -> Array:
        """After the warm-up, any `action_noise` is added to what `explore` gives."""
        action = super().behavior(obs, start)
        if self.action_noise is None or self.steps < self.feed.warm_up_end:
            return action
        return self.action_noise.perturb(action, start, self.steps, self.rng)

    def update(self, batch: Transitions) -> Metrics:
        """Algorithm 1."""
        metrics = {"critic_loss": self.critic_loss(batch)}
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        if batch.actor_turn:
            metrics |= self.update_actor(batch)
        self.update_targets()
        return metrics

    def update_actor(self, batch: Transitions) -> Metrics:
        """One step of the actor, and then one of the temperature."""
        self.sampled_entropy = None
        metrics = {"actor_loss": self.with_cloning(self.actor_loss(batch), batch)}
        metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
        entropy, self.sampled_entropy = self.sampled_entropy, None
        if self.fixed_alpha is None:
            if entropy is None:  # a subclass has its own `actor_loss`
                with torch.no_grad(), evaluating(self.policy.actor):
                    policy = self.policy.actor(self.actor_features(batch.obs), batch.mask)
                    entropy = policy.entropy().mean()
            metrics["ent_coef"] = self.log_alpha.exp()
            metrics["ent_coef_loss"] = self.temperature_loss(batch, entropy)
            self.optimize(metrics["ent_coef_loss"], self.alpha_optimizer)
        return metrics

    def update_targets(self) -> None:
        """Move the targets of the critics and their encoder towards the trained ones."""
        self.target_critics.follow(self.critics, self.tau)
        self.target_encoder.follow(self.critic_encoder, self.tau)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The soft Bellman error, eq. 5."""
        with torch.no_grad(), evaluating(self.policy.actor):
            policy = self.policy.actor(self.actor_features(batch.next_obs), batch.next_mask)
            features = self.target_encoder(batch.next_obs)
            next_value, entropy = self.value_and_entropy(policy, self.target_critics, features)
            target = batch.reward + batch.discount * (next_value + self.alpha * entropy)
        values = self.critics(self.critic_encoder(batch.obs), batch.action)
        self.record(q_value=values.mean())
        return 0.5 * self.regression(values, target, batch.weight)

    def actor_loss(self, batch: Transitions) -> Tensor:
        """The divergence from the softmax of the critics, eq. 9."""
        for_actor, for_critics = self.actor_loss_features(batch.obs)
        policy = self.policy.actor(for_actor, batch.mask)
        with evaluating(self.critics):
            value, entropy = self.value_and_entropy(policy, self.critics, for_critics)
        self.sampled_entropy = entropy.detach().mean()
        self.record(entropy=self.sampled_entropy)
        return -torch.mean(value + self.alpha * entropy)

    def temperature_loss(self, batch: Transitions, entropy: Tensor) -> Tensor:
        """Eq. 18, in the logarithm of the temperature, which keeps it positive."""
        target: Any = self.target_entropy
        if self.discrete:
            target = discrete_sac.target_entropy(target, self.critics, batch.mask)
        return self.log_alpha * (entropy - target)

    def value_and_entropy(
        self, policy: Any, critics: nn.Module, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The two terms of the soft value, eq. 3, by the lowest critic. Each is `[batch]`."""
        if self.discrete:
            return discrete_sac.value_and_entropy(policy, critics(features))
        action, log_prob = policy.sample()  # reparameterized, and corrected for the tanh
        return critics(features, action).amin(0), -log_prob

    @property
    def alpha(self) -> Tensor | float:
        """The temperature."""
        return self.log_alpha.detach().exp() if self.fixed_alpha is None else self.fixed_alpha

    q_values, value = inspection.critics_q_values, inspection.critics_value


def _temperature(setting: Any) -> tuple[float | None, float | None]:
    """A fixed number or else None, and the first value of a learned one: `auto_0.1` gives 0.1."""
    name = "model.ent_coef"
    if setting is None:
        return None, None
    if isinstance(setting, str) and setting.lower().startswith("auto_"):
        try:
            return None, checked(name, float(setting[5:]), Positive)
        except ValueError as error:
            raise InputError(
                f"{name}: expected a number above 0 after auto_, as in auto_0.1, got {setting!r}."
            ) from error
    fixed = checked(name, setting, NonNegative | Literal["auto"])
    return None if fixed == "auto" else fixed, 1.0
