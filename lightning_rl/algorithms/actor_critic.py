"""The networks that DDPG, SAC and their successors have in common."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.inspection import inspect_values
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.networks.ensemble import Critics
from lightning_rl.networks.target import Target
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.policy.observations import Observation


class ActorCritic(Algorithm):
    """An actor, and critics with their targets.

    Args:
        critic_network: A bundled network or your own module, in place of each critic's perceptron.
        share_encoder: One encoder for actor and critic. By default true if they see the same keys.
        critic_learning_rate: By default `learning_rate`.
        critic_weight_decay: By default `weight_decay`.
        critic_warmup: Steps at the start in which only the critics learn, as after `init_from`.
    """

    actor_kind: str
    tau: float
    default_widths: tuple[int, ...] = (256, 256)
    smooth_std = False
    critic_outputs = 1
    """How many numbers each critic gives for an action, such as its quantiles."""

    def __init__(
        self,
        *,
        critic_network: ComponentLike | None = None,
        share_encoder: bool | None = None,
        critic_learning_rate: ScheduleLike | None = None,
        critic_weight_decay: float | None = None,
        critic_warmup: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.configure_critic(
            critic_learning_rate, critic_weight_decay, critic_network, share_encoder, critic_warmup
        )

    def build(self, spec: EnvSpec) -> None:
        self.require_bounded_actions(spec)
        self.policy = self.make_policy(
            spec,
            self.actor_kind,
            list(self.default_widths),
            image_top="layer_norm",
            smooth_std=self.smooth_std,
        )
        inputs = self.make_critic_encoder() + self.policy.actions.size
        self.critics = Critics(
            lambda: self.critic_choice.make(inputs, self.critic_outputs), self.critic_count
        )
        self.build_targets()

    def build_targets(self) -> None:
        """Copy the critics and their encoder."""
        self.target_critics = Target(self.critics)
        self.target_encoder = Target(self.critic_encoder)

    def configure_optimizers(self) -> list[Optimizer]:
        actor = self.policy.actor if self.own_critic_encoder is None else self.policy
        self.actor_optimizer = self.make_optimizer(actor=actor.parameters())
        critics, encoder = list(self.critics.parameters()), list(self.critic_encoder.parameters())
        if self.critic_warmup and self.own_critic_encoder is None:  # the actor reads it too
            self.critic_optimizer = self.make_optimizer(actor=encoder, critic=critics)
        else:
            self.critic_optimizer = self.make_optimizer(critic=[*critics, *encoder])
        return [self.actor_optimizer, self.critic_optimizer]

    def actor_features(self, obs: Observation) -> Tensor:
        """What the actor reads. The critics alone train a shared encoder (Yarats et al., 2021)."""
        trains_it = self.own_critic_encoder is not None and torch.is_grad_enabled()
        with torch.set_grad_enabled(trains_it):
            features: Tensor = self.policy.encoder(obs)
        return features

    def actor_loss_features(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """What the actor reads and what the critics read, for a loss that trains only the actor."""
        features = self.actor_features(obs)
        if self.own_critic_encoder is None:
            return features, features
        with torch.no_grad():
            return features, self.own_critic_encoder(obs)

    def update_targets(self) -> None:
        """Move the targets of the critics and their encoder towards the trained ones."""
        self.target_critics.follow(self.critics, self.tau)
        self.target_encoder.follow(self.critic_encoder, self.tau)

    def q_values(self, observation: Any, action: Any = None) -> Any:
        """Each critic's value of `action`, by default the policy's best: `[batch, critic]`.

        Observations are raw and actions are the environment's own, one or a batch.
        """
        return inspect_values(self, self._q_values, observation, action, None)

    def value(self, observation: Any) -> Any:
        """The lowest critic's value of the policy's best action."""
        return self.q_values(observation).min(-1)

    def _q_values(self, obs: Observation, action: Tensor | None, mask: Tensor | None) -> Tensor:
        if action is None:
            action = self.policy.actor.best(self.policy.encoder(obs))
        return self.expected(self.critics(self.critic_encoder(obs), action)).T

    def expected(self, outputs: Tensor) -> Tensor:
        """The `[critic, batch]` values that the critics' outputs stand for."""
        return outputs if self.critic_outputs == 1 else outputs.mean(2)


class DeterministicActorCritic(ActorCritic):
    """The same with a deterministic actor, which has a target too."""

    actor_kind = "deterministic"

    def build(self, spec: EnvSpec) -> None:
        super().build(spec)
        self.target_actor = Target(self.policy.actor)
        shared = self.own_critic_encoder is None
        self.target_actor_encoder = None if shared else Target(self.policy.encoder)

    def target_features(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """What the target actor reads and what the target critic reads."""
        for_critic, own = self.target_encoder(obs), self.target_actor_encoder
        return for_critic if own is None else own(obs), for_critic

    def update_actor_target(self) -> None:
        """Move the actor's target towards the trained actor."""
        self.target_actor.follow(self.policy.actor, self.tau)
        if self.target_actor_encoder is not None:
            self.target_actor_encoder.follow(self.policy.encoder, self.tau)


class OffPolicyActorCritic(ActorCritic, OffPolicyAlgorithm):
    """An actor and critics that learn from replay."""
