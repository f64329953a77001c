"""What a learner must know about an environment before it can build its networks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from lightning_rl import checks
from lightning_rl.envs import spaces
from lightning_rl.errors import InputError

NORMALIZATIONS = ("normalize_obs", "normalize_images", "normalize_reward")
"""The `data` settings that give a model running statistics."""


@dataclass(frozen=True)
class EnvSpec:
    """The argument of an algorithm's `build`.

    Attributes:
        observation_space: The space after wrappers and frame stacking.
        action_space: The environment's own.
        masked: Whether the environment reports legal actions.
        normalize_obs: Whether the policy keeps running statistics of vectors.
        normalize_images: Whether it keeps them of pixels.
        normalize_reward: Whether the learner scales rewards.
        preprocessing: The `data` settings that turn the environment's output into observations.
        critic_only: Keys of a Dict observation that the actor never sees.
        actor_only: Those that the critic never sees.
        mask_in_obs: Whether the legal actions are read from the observation's `action_mask`.
        inferred_actions: Whether the action space is only what a dataset's values suggest.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    masked: bool = False
    normalize_obs: bool = False
    normalize_images: bool = False
    normalize_reward: bool = False
    preprocessing: dict[str, Any] = field(default_factory=dict)
    critic_only: Sequence[str] = ()
    actor_only: Sequence[str] = ()
    mask_in_obs: bool = False
    inferred_actions: bool = False

    @property
    def actor_space(self) -> Space[Any]:
        """The part of the observation that the actor sees."""
        return self._without("critic_only")

    @property
    def critic_space(self) -> Space[Any]:
        """The part that the critic sees."""
        return self._without("actor_only")

    @property
    def frame_stack(self) -> int:
        """How many frames one observation holds, along its first axis."""
        return int(self.preprocessing.get("frame_stack", 1))

    @property
    def has_images(self) -> bool:
        """Whether any part of the observation is an image."""
        return any(map(spaces.is_image, spaces.Layout(self.observation_space).spaces.values()))

    def describe(self) -> dict[str, Any]:
        """This spec as plain data."""
        both = ("observation_space", "action_space")
        return {**vars(self), **{key: spaces.describe(getattr(self, key)) for key in both}}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "EnvSpec":
        """Undo `describe`."""
        both = ("observation_space", "action_space")
        return cls(**{**description, **{key: spaces.rebuild(description[key]) for key in both}})

    def require_fit(self, other: "EnvSpec", setting: str = "data.env") -> None:
        """Refuse an environment on which networks made for this spec cannot act."""
        if _shapes(self.observation_space) != _shapes(other.observation_space):
            raise InputError(
                f"{setting}: the policy observes {shortened(self.observation_space)}, but the "
                f"environment gives {shortened(other.observation_space)}. Use the environment, "
                "wrappers and preprocessing that it was trained with."
            )
        serves = self.inferred_actions and _lies_within(self.action_space, other.action_space)
        if self.action_space != other.action_space and not serves:
            raise InputError(
                f"{setting}: the policy acts in {shortened(self.action_space)}, but the "
                f"environment takes {shortened(other.action_space)}. Use an environment with the "
                "same actions."
            )

    def require_same_layout(self, other: "EnvSpec", setting: str) -> None:
        """Refuse a spec under which this one's weights would mean something else."""
        advice = " It was trained without an environment: train it again with data.env."
        advice = advice if self.inferred_actions else ""
        if self.action_space != other.action_space and self.inferred_actions:
            raise InputError(
                f"{setting}: the policy took its actions to be {shortened(self.action_space)}, but "
                f"here they are {shortened(other.action_space)}.{advice}"
            )
        self.require_fit(other, setting)
        for name in ("actor_space", "action_space"):
            own, new = (list(spaces.Layout(getattr(one, name)).spaces) for one in (self, other))
            if own != new:
                raise InputError(
                    f"{setting}: the policy joins the parts {own} in that order, but here they are "
                    f"{new}. Give both the same keys, order and data.critic_only.{advice}"
                )

    def _without(self, setting: str) -> Space[Any]:
        space, hidden = self.observation_space, getattr(self, setting)
        if not hidden:
            return space
        if not isinstance(space, Dict):
            raise InputError(f"data.{setting}: needs a Dict observation, not {shortened(space)}.")
        checks.options(f"data.{setting}", dict.fromkeys(hidden), dict(space))
        if not (kept := [(key, part) for key, part in space.items() if key not in hidden]):
            raise InputError(
                f"data.{setting}: hides every key. Leave at least one of {list(space)}."
            )
        return Dict(kept)


def _shapes(space: Space[Any]) -> dict[str, Any]:
    return {
        name: (leaf.shape, spaces.action_choices(leaf), spaces.is_image(leaf))
        for name, leaf in spaces.Layout(space).spaces.items()
    }


def _lies_within(inferred: Space[Any], true: Space[Any]) -> bool:
    """Rounding up can nearly double an inferred bound."""
    own, others = (spaces.Layout(space).spaces for space in (inferred, true))
    kinds = [{n: (x.shape, isinstance(x, Box)) for n, x in one.items()} for one in (own, others)]
    if kinds[0] != kinds[1]:
        return False
    for name, leaf in own.items():
        (low, high), (least, most) = map(spaces.value_range, (leaf, others[name]))
        if isinstance(leaf, Box):
            least, most = np.minimum(2 * least, 0), np.maximum(2 * most, 0)
        if (low < least).any() or (high > most).any():
            return False
    return True


def shortened(space: Space[Any]) -> str:
    """A space as one short line."""
    text = " ".join(str(space).split())
    return text if len(text) < 160 else f"{text[:100]} ... {text[-50:]}"
