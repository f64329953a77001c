"""What a learner must know about an environment before it can build its networks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gymnasium import Space
from gymnasium.spaces import Box, Dict

from lightning_rl.envs import spaces
from lightning_rl.envs.stacking import padding_frame
from lightning_rl.errors import InputError
from lightning_rl.validation import completed

SCALING = ("normalize_obs", "normalize_images", "normalize_reward", "clip_obs", "norm_obs_keys")
"""The `data` settings that give a model running statistics, and say how they are applied."""

OPEN_BY_DEFAULT = ("normalize_obs", "normalize_reward")
"""Where these are None, they are an earlier policy's, or else `EnvSpec.settled` decides."""

RewardScaling = bool | Literal["bounded"] | None

PREPROCESSING = ("action_repeat", "frame_stack", "stack_padding", "pixels", "atari")
"""The `data` settings that a policy needs in order to see what it was trained on."""


@dataclass(frozen=True)
class EnvSpec:
    """The argument of an algorithm's `build`.

    Attributes:
        observation_space: The space after wrappers and frame stacking.
        action_space: The environment's own.
        masked: Whether the environment reports legal actions.
        normalize_obs: Whether the policy keeps running statistics of vectors.
        normalize_images: Whether it keeps them of pixels.
        normalize_reward: Whether the learner scales rewards, and how.
        preprocessing: The `data` settings that turn the environment's output into observations.
        critic_only: Keys of a Dict observation that the actor never sees.
        actor_only: Those that the critic never sees.
        mask_in_obs: Whether the legal actions are read from the observation's `action_mask`.
        inferred_actions: Whether the action space is only what a dataset's values suggest.
        clip_obs: The bound on a standardized observation.
        norm_obs_keys: The only keys of a Dict observation that are standardized, or None for all.
        env_id: The environment's registered id, if it has one.
        wrappers: Those between the environment and the policy, from `chain.describe`, or None if
            they are unknown.
        is_strict: False in a run that began under laxer rules, and goes on under them: it may have
            wrappers that learn, a function's own time limit, or entries too fine for float32.
        seats: In a game, the name of this `policy`, its `agents`, and their own described
            `observation_space`, to which a seat and a state may have been added.
        columns: The names of the `observations` and `actions` in the table that it learned from.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    masked: bool = False
    normalize_obs: bool | None = False
    normalize_images: bool = False
    normalize_reward: RewardScaling = False
    preprocessing: dict[str, Any] = field(default_factory=dict)
    critic_only: Sequence[str] = ()
    actor_only: Sequence[str] = ()
    mask_in_obs: bool = False
    inferred_actions: bool = False
    clip_obs: float = 10.0
    norm_obs_keys: Sequence[str] | None = None
    env_id: str | None = None
    wrappers: Sequence[dict[str, Any]] | None = None
    is_strict: bool = True
    seats: dict[str, Any] | None = None
    columns: dict[str, Any] | None = None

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
    def padding(self) -> spaces.Leaves | None:
        """The frame that fills a stack before its episode's start. None repeats the first."""
        setting = self.preprocessing.get("stack_padding", "reset")
        return padding_frame(setting, self.observation_space) if self.frame_stack > 1 else None

    @property
    def has_images(self) -> bool:
        """Whether any part of the observation is an image."""
        return any(map(spaces.is_image, spaces.Layout(self.observation_space).spaces.values()))

    @property
    def has_vectors(self) -> bool:
        """Whether any part of the observation is a Box that is no image."""
        leaves = spaces.Layout(self.observation_space).spaces.values()
        return any(isinstance(leaf, Box) and not spaces.is_image(leaf) for leaf in leaves)

    def settled(self, scales_rewards: bool | None) -> "EnvSpec":
        """With the normalizers that make learning free of units, where the user has not chosen.

        A learner that reads no rewards gives None, and leaves their scale to the run after it.
        """
        is_clipped = (self.preprocessing.get("atari") or {}).get("clip_reward")
        reward = scales_rewards and not is_clipped and "bounded"
        usual: dict[str, Any] = {"normalize_obs": self.has_vectors, "normalize_reward": reward}
        return replace(self, **{k: v for k, v in usual.items() if getattr(self, k) is None})

    def as_agent(self) -> "EnvSpec":
        """With the observation that a game gives one agent."""
        if self.seats is None:
            return self
        hidden = [key for key in self.critic_only if key != spaces.STATE]
        own = spaces.rebuild(self.seats["observation_space"])
        return replace(self, observation_space=own, critic_only=hidden, seats=None)

    def describe(self) -> dict[str, Any]:
        """This spec as plain data."""
        both = ("observation_space", "action_space")
        return {**vars(self), **{key: spaces.describe(getattr(self, key)) for key in both}}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "EnvSpec":
        """Undo `describe`."""
        both = ("observation_space", "action_space")
        built: dict[str, Any] = {key: spaces.rebuild(description[key]) for key in both}
        steps = description["preprocessing"]  # they are applied as settings, so no other may pass
        built["preprocessing"] = {key: steps[key] for key in PREPROCESSING if key in steps}
        return cls(**{**description, **built})

    def normalizes(self, leaf: spaces.Leaf) -> bool:
        """Whether `normalize_obs` applies to this part of the observation."""
        keys = self.norm_obs_keys
        return bool(self.normalize_obs) and (keys is None or leaf.key in keys)

    def _without(self, setting: str) -> Space[Any]:
        space, hidden = self.observation_space, getattr(self, setting)
        if not hidden:
            return space
        if not isinstance(space, Dict):
            raise InputError(f"data.{setting}: needs a Dict observation, not {shortened(space)}.")
        keys = {spaces.key_name(key): key for key in space}
        hidden = dict.fromkeys(map(spaces.key_name, hidden))
        completed(f"data.{setting}", hidden, keys)
        if not (kept := [(key, space[key]) for name, key in keys.items() if name not in hidden]):
            raise InputError(
                f"data.{setting}: hides every key. Leave at least one of {list(space)}."
            )
        return Dict(kept)


def shortened(space: Space[Any]) -> str:
    """A space as one short line."""
    text = " ".join(str(space).split())
    return text if len(text) < 160 else f"{text[:100]} ... {text[-50:]}"
