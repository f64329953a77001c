"""The settings of a critic, and what the algorithms with action-value critics build alike."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.blueprint import Blueprint
from lightning_rl.config.imports import ComponentLike
from lightning_rl.networks.ensemble import Critics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.validation import NonNegative, Whole, validated


class CriticSettings:
    """A mixin that adds nothing but these settings to an algorithm.

    Args:
        critic_network: A bundled network or your own module, in place of each critic's perceptron.
        share_encoder: One encoder for actor and critic. By default true if they see the same keys.
        share_memory: One memory for actor and critic, instead of one each.
        critic_learning_rate: By default `learning_rate`.
        critic_weight_decay: By default `weight_decay`.
        critic_warmup: Steps at the start in which only the critics learn, as after `init_from`.
    """

    configure_critic: Callable[..., None]
    blueprint: Blueprint

    @validated("model.")
    def __init__(
        self,
        *,
        critic_network: ComponentLike | None = None,
        share_encoder: bool | None = None,
        share_memory: bool = False,
        critic_learning_rate: ScheduleLike | None = None,
        critic_weight_decay: NonNegative | None = None,
        critic_warmup: Whole = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.critic_warmup, self.blueprint.share_memory = critic_warmup, share_memory
        self.configure_critic(
            critic_learning_rate, critic_weight_decay, critic_network, share_encoder
        )


def make_critics(model: Algorithm) -> Critics:
    """`critic_count` networks from features and a continuous action to its value."""
    inputs = model.make_critic_encoder() + model.policy.actions.size
    return Critics(
        lambda: model.critic_choice.make(inputs, model.critic_outputs), model.critic_count
    )


def make_optimizers(model: Algorithm, critics: nn.Module) -> tuple[Optimizer, Optimizer]:
    """One for the actor, and one for the critics, which also trains an encoder that they share."""
    encoder = dict.fromkeys(model.critic_encoder.parameters())
    for_actor = model.make_optimizer(x for x in model.policy.parameters() if x not in encoder)
    # What the actor reads too waits with the actor.
    waiting = [x for x in model.policy.parameters() if x in encoder] if model.critic_warmup else []
    weights = [*critics.parameters(), *(x for x in encoder if x not in set(waiting))]
    return for_actor, model.make_optimizer(actor=waiting, critic=weights)
