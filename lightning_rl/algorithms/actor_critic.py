"""The networks that DDPG, TD3 and SAC have in common."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.optim.targets import Target
from lightning_rl.policy.networks import Critics
from lightning_rl.policy.observations import Observation


class OffPolicyActorCritic(OffPolicyAlgorithm):
    """An actor and critics with targets, over one encoder that the critics alone train.

    Args:
        critic_learning_rate: By default `learning_rate`.
        critic_weight_decay: By default `weight_decay`.
    """

    actor_kind: str

    def __init__(
        self,
        *,
        critic_learning_rate: ScheduleLike | None = None,
        critic_weight_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.configure_critic(critic_learning_rate, critic_weight_decay)

    def build(self, spec: EnvSpec) -> None:
        self.require_bounded_actions(spec)
        self.policy = self.make_policy(spec, self.actor_kind, [256, 256], image_top="layer_norm")
        inputs = self.policy.feature_size + self.policy.actions.size
        widths = self.widths("qf", [256, 256])
        self.critics = Critics(self.critic_count, inputs, widths, self.policy.layers)
        self.target_critics = Target(self.critics)
        self.target_encoder = Target(self.policy.encoder)

    def configure_optimizers(self) -> list[Optimizer]:
        self.actor_optimizer = self.make_optimizer(actor=self.policy.actor.parameters())
        self.critic_optimizer = self.make_optimizer(
            critic=[*self.critics.parameters(), *self.policy.encoder.parameters()]
        )
        return [self.actor_optimizer, self.critic_optimizer]

    def actor_features(self, obs: Observation) -> Tensor:
        """Features through which no gradient reaches the encoder (Yarats et al., 2021)."""
        with torch.no_grad():
            features: Tensor = self.policy.encoder(obs)
        return features

    def update_targets(self) -> None:
        """Move the targets towards the trained networks."""
        self.target_critics.follow(self.critics, self.tau)
        self.target_encoder.follow(self.policy.encoder, self.tau)
