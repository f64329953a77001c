"""The networks that a model's settings ask for, from before they are built."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymnasium import spaces
from torch import nn

from lightning_rl.algorithms.footprint import Footprint, require_room
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.matching import require_fit
from lightning_rl.envs.spaces import Layout
from lightning_rl.envs.spec import OPEN_BY_DEFAULT, SCALING, EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.networks.choice import NetworkChoice
from lightning_rl.policy.actions import is_bounded
from lightning_rl.policy.design import PolicyDesign, built_like
from lightning_rl.policy.encoders import make_encoder
from lightning_rl.policy.policy import Policy
from lightning_rl.policy.remembering import Remembering
from lightning_rl.storage.size_guard import sized_by


@dataclass
class Blueprint:
    """Makes a policy and a critic's encoder, unless they cannot fit in memory.

    Attributes:
        actor_widths: With `critic_widths`, what `net_arch` gives.
        design: The fields of a `PolicyDesign` that the settings decide.
        inherited: Describes the policy that this one goes on from, and is built like.
        inherited_changes: The settings that this overrules, with the values that count.
    """

    actor_widths: list[int] | None
    critic_widths: list[int] | None
    design: dict[str, Any]
    critic_network: ComponentLike | None = None
    share_encoder: bool | None = None
    share_memory: bool = False
    inherited: dict[str, Any] | None = None
    inherited_from: Path | None = None
    inherited_changes: dict[str, Any] = field(default_factory=dict)
    footprint: Footprint = field(init=False)

    def choices(
        self, actor: str, widths: list[int], **design: Any
    ) -> tuple[PolicyDesign, NetworkChoice]:
        """What makes the policy and what makes a critic. `widths` yields to `net_arch`."""
        for_actor, for_critic = (
            widths if own is None else own for own in (self.actor_widths, self.critic_widths)
        )
        chosen = PolicyDesign(actor, for_actor, **self.design, **design)
        layers = (for_critic, chosen.activation, chosen.weight_init)
        return chosen, NetworkChoice("model.critic_network", self.critic_network, *layers)

    def policy(
        self,
        spec: EnvSpec,
        design: PolicyDesign,
        critics: Sequence[NetworkChoice],
        critic_outputs: int,
        moments: int,
    ) -> Policy:
        """A policy that leaves room for its critics, and for an optimizer's `moments`."""
        if self.inherited is not None:
            spec, design, self.inherited_changes = built_like(self.inherited, spec, design)
        self.footprint = Footprint(spec, design, critics, critic_outputs)
        require_room(self.footprint.networks(2 + moments))
        with sized_by(self.inherited_from):
            return Policy(spec, design)

    def critic_encoder(self, policy: Policy) -> tuple[nn.Module | None, int]:
        """The critic's own encoder, or None if it shares the policy's, and its feature count.

        With a memory of its own it has one, though the layers before that may be the policy's.
        """
        inputs, memory = list(Layout(policy.spec.critic_space).spaces), policy.memory
        shares = inputs == policy.inputs and self.share_encoder is not False
        if self.share_encoder and not shares:
            raise InputError(
                "model.share_encoder: actor and critic see different keys, so each needs its own "
                "encoder. Remove this setting, or data.critic_only and data.actor_only."
            )
        if memory is not None and self.share_memory and not shares:
            raise InputError(
                "model.share_memory: one memory needs one encoder, but the critic has its own. "
                "Remove this setting, or model.share_encoder, data.critic_only and data.actor_only."
            )
        if shares and (memory is None or self.share_memory):
            return None, policy.feature_size
        if shares and memory is not None:
            encoder, size = memory.encoder, memory.features
        else:
            encoder, size = make_encoder(policy.preprocessor, policy.design, inputs)
        if memory is None:
            return encoder, size
        own = Remembering(encoder, size, policy.design, policy.actions.taken_size, role=1)
        return own, own.size

    def require_same(self, policy: Policy, spec: EnvSpec) -> None:
        """Refuse a spec for which it would not have built `policy`."""
        require_fit(policy.spec, spec)
        if self.inherited is not None:
            spec = built_like(self.inherited, spec, policy.design)[0]
        for name in (*SCALING, "critic_only", "actor_only"):
            if name in OPEN_BY_DEFAULT and getattr(spec, name) is None:
                continue
            if (getattr(policy.spec, name) or None) != (getattr(spec, name) or None):
                raise InputError(f"data.{name}: must be as in the model's last run.")


def require_bounded_actions(space: spaces.Space[Any], needer: str) -> None:
    """Refuse an action space that is not a Box with finite bounds."""
    if not isinstance(space, spaces.Box):
        others = "DQN, SAC, PPO or A2C" if isinstance(space, spaces.Discrete) else "PPO or A2C"
        raise InputError(
            f"data.env: {needer} needs continuous (Box) actions, but the environment takes "
            f"{space}. Use {others}."
        )
    if not is_bounded(space):
        raise InputError(
            f"data.env: {needer} needs finite action bounds, got low={space.low.tolist()} and "
            f"high={space.high.tolist()}. Give action_space finite bounds, or use plain PPO."
        )


def require_discrete_actions(space: spaces.Space[Any], needer: str) -> None:
    """Refuse an action space that is not Discrete."""
    if not isinstance(space, spaces.Discrete):
        others = "SAC, TD3 or PPO" if isinstance(space, spaces.Box) else "PPO or A2C"
        raise InputError(
            f"data.env: {needer} needs Discrete actions, but the environment takes {space}. "
            f"Use {others}."
        )
