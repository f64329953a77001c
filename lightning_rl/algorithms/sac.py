"""Soft Actor-Critic. Equations are those of Haarnoja et al. (2018), arXiv:1812.05905."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl import checks
from lightning_rl.algorithms.actor_critic import OffPolicyActorCritic
from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.exploration import ActionNoise
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.updater import Metrics
from lightning_rl.transfers import Array


class SAC(OffPolicyActorCritic):
    """A squashed Gaussian policy that maximizes return plus entropy, judged by twin critics.

    Args:
        ent_coef: The temperature: a fixed number, or learned, from 1 (`auto`) or 0.1 (`auto_0.1`).
        target_entropy: What a learned temperature aims at. `auto` is minus the action's size.
        n_critics: By default 2. The target takes the lowest of their values.
        policy_delay: Critic updates for each actor update. By default 1.
        use_sde: Explore by state-dependent noise (gSDE), which is smooth over time.
        sde_sample_freq: Vector steps for which gSDE holds its noise. -1 is one `train_freq`.
            By default that, or 16 where it is a single step.
        log_std_init: The logarithm of the first standard deviation of gSDE's weights.
        action_noise: Added to sampled actions: `{kind: gaussian | ou, sigma}`, as in DDPG.
    """

    actor_kind = "squashed"
    critic_count = 2
    entropy_per_dimension = -1.0

    def __init__(
        self,
        *,
        ent_coef: float | str = "auto",
        target_entropy: float | str = "auto",
        n_critics: int | None = None,
        policy_delay: int | None = None,
        use_sde: bool = False,
        sde_sample_freq: int | None = None,
        log_std_init: float = -3.0,
        action_noise: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fixed_alpha, self.first_alpha = checks.fixed_or_learned("model.ent_coef", ent_coef)
        self.target_entropy = checks.number_or_auto("model.target_entropy", target_entropy)
        self.critic_count = checks.optional_count("model.n_critics", n_critics) or self.critic_count
        self.policy_delay = (
            checks.optional_count("model.policy_delay", policy_delay) or self.policy_delay
        )
        log_std_init = checks.number("model.log_std_init", log_std_init, -20, 2)
        if sde_sample_freq is None:  # noise that is held for one step is not held
            sde_sample_freq = 16 if use_sde and self.steps_per_rollout == 1 else -1
        self._resolved["sde_sample_freq"] = sde_sample_freq
        self.configure_sde(use_sde, sde_sample_freq, log_std_init=log_std_init)
        self.action_noise = None if action_noise is None else ActionNoise(action_noise)

    def build(self, spec: EnvSpec) -> None:
        super().build(spec)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(self.first_alpha)))
        if self.target_entropy is None:
            self.target_entropy = self.entropy_per_dimension * self.policy.actions.size

    def configure_optimizers(self) -> list[Optimizer]:
        self.alpha_optimizer = self.make_optimizer(actor=[self.log_alpha])
        self.alpha_optimizer.param_groups[0]["weight_decay"] = 0.0
        return [*super().configure_optimizers(), self.alpha_optimizer]

    @property
    def alpha(self) -> Tensor | float:
        """The temperature."""
        return self.log_alpha.detach().exp() if self.fixed_alpha is None else self.fixed_alpha

    def behavior(self, obs: Leaves, start: Array) -> Array:
        action = super().behavior(obs, start)
        if self.action_noise is None or self.steps < self.warm_up_end:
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
        metrics = {"actor_loss": self.actor_loss(batch)}
        metrics["actor_grad_norm"] = self.optimize(metrics["actor_loss"], self.actor_optimizer)
        if self.fixed_alpha is None:
            metrics["ent_coef"] = self.log_alpha.exp()
            metrics["ent_coef_loss"] = self.temperature_loss(batch)
            self.optimize(metrics["ent_coef_loss"], self.alpha_optimizer)
        return metrics

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The soft Bellman error, eq. 5."""
        with torch.no_grad(), evaluating(self.policy.actor):
            action, log_prob = self.policy.actor(self.actor_features(batch.next_obs)).sample()
            next_value = self.target_critics(self.target_encoder(batch.next_obs), action).amin(0)
            target = batch.reward + batch.discount * (next_value - self.alpha * log_prob)
        values = self.critics(self.critic_encoder(batch.obs), batch.action)
        self.record(q_value=values.mean())
        return 0.5 * self.regression(values, target, batch.weight)

    def actor_loss(self, batch: Transitions) -> Tensor:
        """The divergence from the softmax of the critics, eq. 9."""
        for_actor, for_critics = self.actor_loss_features(batch.obs)
        action, log_prob = self.policy.actor(for_actor).sample()
        self.record(entropy=-log_prob.mean())
        with evaluating(self.critics):
            value = self.critics(for_critics, action).amin(0)
        return torch.mean(self.alpha * log_prob - value)

    def temperature_loss(self, batch: Transitions) -> Tensor:
        """Eq. 18, in the logarithm of the temperature, which keeps it positive."""
        assert self.target_entropy is not None
        entropy = self.recorded("entropy")  # of the actor's loss, which saves a second sample
        if entropy is None:
            entropy = self.policy.actor(self.actor_features(batch.obs)).entropy().mean().detach()
        return self.log_alpha * (entropy - self.target_entropy)
