"""The policy: everything between an environment's observation and its action."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from lightning_rl.envs.spaces import MASK, Layout, Leaves, action_choices
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError, first_line
from lightning_rl.policy import actors
from lightning_rl.policy.actions import ContinuousActions, DiscreteActions
from lightning_rl.policy.encoders import Stack, make_encoder
from lightning_rl.policy.memory import Memory
from lightning_rl.policy.networks import Dueling, Layers
from lightning_rl.policy.observations import Preprocessor
from lightning_rl.policy.player import Player, State
from lightning_rl.settings.imports import component
from lightning_rl.settings.values import plain


@dataclass(frozen=True)
class PolicyDesign:
    """The choices that, with an `EnvSpec`, make a policy. A checkpoint stores both."""

    actor: str
    """`deterministic`, `squashed`, `greedy`, or `stochastic` (Gaussian or categorical)."""
    widths: list[int]
    activation: Any
    weight_init: str
    encoder: Any = None
    convolutions: Stack | None = None
    image_top: str = "relu"
    dueling: bool = False
    state_dependent_std: bool = False
    log_std_init: float = 0.0
    squash: bool = False
    lstm_size: int = 0
    lstm_layers: int = 1


class Policy(nn.Module):
    """Normalizer, encoder, optional LSTM, actor and action scaling.

    Attributes:
        observation_space: What `predict` takes: the space after wrappers and frame stacking.
        action_space: The environment's own.
        encoder: Maps a prepared observation to `[batch, feature_size]`.
        actor: Maps features to an action, a distribution or action values.
    """

    def __init__(self, spec: EnvSpec, design: PolicyDesign) -> None:
        super().__init__()
        self.spec, self.design = spec, design
        self.observation_space, self.action_space = spec.observation_space, spec.action_space
        activation, arguments = component("model.activation", design.activation, "torch.nn")
        self.layers = Layers(functools.partial(activation, **arguments), design.weight_init)
        self.preprocessor = Preprocessor(spec)
        self.encoder, self.feature_size = make_encoder(
            self.preprocessor, design.encoder, design.convolutions, design.image_top, self.layers
        )
        self.memory = None
        if design.lstm_size:
            self.memory = Memory(self.feature_size, design.lstm_size, design.lstm_layers)
        self.actions: ContinuousActions | DiscreteActions
        if isinstance(self.action_space, spaces.Box):
            self.actions = ContinuousActions(self.action_space, design.squash)
        else:
            self.actions = DiscreteActions(self.action_space)
        self.actor = self._make_actor(design.lstm_size or self.feature_size)
        self._layout = Layout(self.observation_space)

    def describe(self) -> dict[str, Any]:
        """What rebuilds this policy without its learner, as plain data."""
        return {"spec": self.spec.describe(), "design": plain(vars(self.design))}

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, State | None]:
        """Act on one observation or a batch, by the protocol of Stable-Baselines3.

        Args:
            observation: In `observation_space`, with or without a leading batch axis.
            state: What the previous call returned, for a recurrent policy.
            episode_start: Where true, the state is cleared first.
            deterministic: Take the best action. Otherwise sample, from NumPy's global seed.
            action_masks: The legal actions.

        Returns:
            Actions in `action_space`, and the next state (None without an LSTM).
        """
        leaves, single = self._batch(observation)
        count = len(next(iter(leaves.values())))
        if action_masks is not None:
            leaves[MASK] = self._masks(action_masks, count)
        start = np.zeros(count, bool) | np.asarray(episode_start, bool).reshape(-1)
        player = Player(self)
        if self.memory is not None and state is not None:
            player.state = (np.asarray(state[0], np.float32), np.asarray(state[1], np.float32))
            if player.state[0].shape != (shape := (self.memory.layers, count, self.memory.size)):
                raise InputError(f"state: expected two arrays of {shape}, got {state[0].shape}.")
        rng = None if deterministic else np.random.default_rng(np.random.randint(2**31))
        action = self.actions.to_env(player.act(leaves, start, rng))
        return action[0] if single else action, player.state

    def _make_actor(self, inputs: int) -> actors.Actor:
        design, size = self.design, self.actions.size
        mlp = functools.partial(self.layers.mlp, inputs, design.widths)
        choices = action_choices(self.action_space)
        if design.actor == "deterministic":
            return actors.DeterministicActor(mlp(size))
        if design.actor == "squashed":
            return actors.SquashedActor(mlp(2 * size), size)
        if design.actor == "greedy" and design.dueling:
            streams = Dueling(inputs, design.widths, choices[0], self.layers)
            return actors.GreedyActor(streams, choices[0])
        if design.actor == "greedy":
            return actors.GreedyActor(mlp(choices[0]), choices[0])
        # A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
        if choices:
            return actors.CategoricalActor(mlp(sum(choices), 0.01), choices)
        network = mlp(2 * size if design.state_dependent_std else size, 0.01)
        return actors.GaussianActor(
            network, size, design.state_dependent_std, design.log_std_init, design.squash
        )

    def _batch(self, observation: Any) -> tuple[Leaves, bool]:
        try:
            leaves = self._layout.split(observation)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"observation: does not fit {self.observation_space} "
                f"({type(error).__name__}: {first_line(error)}). Pass the observation alone, "
                "without reset()'s info."
            ) from error
        name, leaf = next(iter(self._layout.spaces.items()))
        single = leaves[name].ndim <= len(leaf.shape)
        batch = leaves[name].shape[: 0 if single else 1]
        for name, leaf in self._layout.spaces.items():
            if leaves[name].shape != (*batch, *leaf.shape):
                raise InputError(
                    f"observation: {name!r} has shape {leaves[name].shape}, but the policy takes "
                    f"{leaf.shape} or a batch of those. Wrap and stack as in training."
                )
            if leaves[name].dtype.kind == "f" and not np.isfinite(leaves[name]).all():
                raise InputError(f"observation: {name!r} holds NaN or infinity.")
        return {name: x[None] if single else x for name, x in leaves.items()}, single

    def _masks(self, action_masks: Any, count: int) -> np.ndarray:
        sizes = action_choices(self.action_space)
        masks = np.asarray(action_masks, bool)
        if not sizes or masks.size != count * sum(sizes):
            raise InputError(
                f"action_masks: {count} observation(s) in {self.action_space} take "
                f"{count * sum(sizes)} entries, got {masks.size}."
            )
        masks = masks.reshape(count, -1)
        if not np.logical_or.reduceat(masks, np.cumsum([0, *sizes[:-1]]), axis=1).all():
            raise InputError("action_masks: a mask allows no action. Leave at least one legal.")
        return masks
