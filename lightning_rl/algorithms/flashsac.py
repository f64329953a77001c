"""FlashSAC, with the settings of its authors' code at github.com/Holiday-Robot/FlashSAC."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_rl.algorithms.off_policy import Transitions
from lightning_rl.algorithms.sac import SAC
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.exploration import HeldNoise
from lightning_rl.experience.reward_scaling import BOUND, BoundedRewardScaler
from lightning_rl.functional import categorical_loss, categorical_projection
from lightning_rl.networks.batch_normalized import project_weights
from lightning_rl.networks.choice import NetArch
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.perceptron import WeightInit
from lightning_rl.networks.target import Target
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.transfers import Array
from lightning_rl.validation import Count, Number, PositiveFraction, Several, Whole, validated

_WIDTHS = {"pi": [128, 128], "qf": [256, 256]}
_COSINE = {"kind": "cosine", "start": 3e-4, "end": 1.5e-4}


class FlashSAC(SAC):
    """SAC with large networks, kept stable by bounds on their weights, features and returns.

    Args:
        n_bins: The number of bins in each critic's distribution over returns.
        max_noise_steps: The longest that exploration holds its noise.
        net_arch: The width of each residual block: one list, or `pi` and `qf`.
        target_entropy: What a learned temperature aims at. `auto` is -0.478 for each dimension.
    """

    entropy_per_dimension = -0.478  # that of a Gaussian with a standard deviation of 0.15
    support: Tensor

    @validated("model.")
    def __init__(
        self,
        *,
        n_bins: Several = 101,
        max_noise_steps: Count = 16,
        net_arch: NetArch = _WIDTHS,
        actor_network: ComponentLike | None = "FlashNetwork",
        critic_network: ComponentLike | None = "FlashNetwork",
        weight_init: WeightInit = "orthogonal",
        ent_coef: float | str = "auto_0.01",
        target_entropy: Number | Literal["auto"] = "auto",
        policy_delay: Count | None = 2,
        learning_rate: ScheduleLike = _COSINE,
        batch_size: Count = 512,
        learning_starts: Whole = 10_000,
        tau: PositiveFraction = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            net_arch=net_arch,
            actor_network=actor_network,
            critic_network=critic_network,
            weight_init=weight_init,
            ent_coef=ent_coef,
            target_entropy=target_entropy,
            policy_delay=policy_delay,
            learning_rate=learning_rate,
            batch_size=batch_size,
            learning_starts=learning_starts,
            tau=tau,
            **kwargs,
        )
        self.critic_outputs = n_bins
        self.blueprint.design["smooth_std"] = True
        self.register_buffer("support", torch.linspace(-BOUND, BOUND, n_bins), persistent=False)
        self.held_noise = HeldNoise(max_noise_steps)

    def build(self, spec: EnvSpec) -> None:
        super().build(spec)
        self.reward_scaler = BoundedRewardScaler(self.gamma)  # returns lie where the bins do
        project_weights(self.policy.actor)

    def build_targets(self) -> None:
        """The target critics normalize by each batch, as the trained ones do."""
        project_weights(self.critics)
        self.target_critics = Target(self.critics, training=True)
        self.target_encoder = Target(self.critic_encoder)

    def explore(self, obs: Leaves, start: Array) -> Array:
        """A sample of the policy, whose noise is held for a random number of steps."""
        if self.sde_noise is not None:
            return super().explore(obs, start)
        noise = self.held_noise.draw(len(start), self.policy.actions.size, self.rng)
        return self.player.act_with(obs, start, noise)

    def update(self, batch: Transitions) -> Metrics:
        """Actor, temperature, critics and targets. Weights are projected after each step."""
        metrics = {}
        if batch.actor_turn:
            metrics = self.update_actor(batch)
            project_weights(self.policy.actor)
        metrics["critic_loss"] = self.critic_loss(batch)
        metrics["critic_grad_norm"] = self.optimize(metrics["critic_loss"], self.critic_optimizer)
        project_weights(self.critics)
        self.update_targets()
        return metrics

    def actor_loss(self, batch: Transitions) -> Tensor:
        """SAC's. The next observations join the batch only for the sake of its statistics."""
        for_actor, for_critics = self.actor_loss_features(batch.obs)
        joined = torch.cat([for_actor, self.actor_features(batch.next_obs)])
        action, log_prob = (x[: len(for_actor)] for x in self.policy.actor(joined).sample())
        self.sampled_entropy = -log_prob.detach().mean()
        self.record(entropy=self.sampled_entropy)
        with evaluating(self.critics):
            value = self.expected(self.critics(for_critics, action)).amin(0)
        return torch.mean(self.alpha * log_prob - value)

    def temperature_loss(self, batch: Transitions, entropy: Tensor) -> Tensor:
        """In the temperature itself, so that its gradient shrinks with it."""
        assert self.target_entropy is not None
        return self.log_alpha.exp() * (entropy - self.target_entropy)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The cross-entropy to the soft Bellman backup of the lowest target's distribution.

        Both kinds of critic see present and next steps as one batch, and so normalize them alike.
        """
        size, both = len(batch.reward), (batch.obs, batch.next_obs)
        with torch.no_grad(), evaluating(self.policy.actor):
            action, log_prob = self.policy.actor(self.actor_features(batch.next_obs)).sample()
            actions = torch.cat([batch.action, action])
            features = torch.cat([self.target_encoder(obs) for obs in both])
            following = self.target_critics(features, actions)[:, size:]
            lowest = self.expected(following).argmin(0)
            chances = following.take_along_dim(lowest[None, :, None], 0)[0].softmax(1)
            soft = self.support - (self.alpha * log_prob)[:, None]
            atoms = batch.reward[:, None] + batch.discount[:, None] * soft
            target = categorical_projection(chances, atoms, self.support)
        logits = self.critics(torch.cat([self.critic_encoder(obs) for obs in both]), actions)
        self.record(q_value=self.expected(logits[:, :size]).mean())
        loss = categorical_loss(logits[:, :size], target)
        return self.weighted(loss, batch.weight) / self.critic_count

    def expected(self, outputs: Tensor) -> Tensor:
        """The mean of each distribution, from its logits."""
        return (outputs.softmax(2) * self.support).sum(2)
