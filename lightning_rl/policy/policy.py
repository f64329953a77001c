"""The policy: everything between an environment's observation and its action."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from lightning_rl.config.plain_values import plain
from lightning_rl.envs.backends.returned_values import MisfitError
from lightning_rl.envs.masks import ObservedMask, as_flags, in_order
from lightning_rl.envs.spaces import MASK, SEAT, Layout, Leaves, action_choices, nest
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.networks.description import describe_layers
from lightning_rl.networks.dueling import Dueling
from lightning_rl.networks.modes import evaluating
from lightning_rl.networks.noisy import with_noise
from lightning_rl.policy import actors
from lightning_rl.policy.actions import make_actions
from lightning_rl.policy.design import PolicyDesign
from lightning_rl.policy.distributions import TanhGaussian
from lightning_rl.policy.encoders import make_encoder
from lightning_rl.policy.observations import Preprocessor
from lightning_rl.policy.player import Player, to_tensors
from lightning_rl.policy.remembering import Remembering

State = tuple[np.ndarray, ...]
"""What `predict` hands back to be passed in again. Only the memory knows what it holds."""

_INSIDE_BOUNDS = 1 - 1e-6


class Policy(nn.Module):
    """Normalizer, encoder, optional memory, actor and action scaling.

    Attributes:
        observation_space: What `predict` takes: the space after wrappers and frame stacking.
        action_space: The environment's own.
        encoder: Maps a batch's `obs` to `[batch, feature_size]`. It holds any memory.
        actor: Maps features to an action, a distribution or action values.
        inputs: The leaves of the observation that it reads.
        observed_mask: Reads the legal actions from those leaves, if they hold them.
    """

    def __init__(self, spec: EnvSpec, design: PolicyDesign) -> None:
        super().__init__()
        self.spec, self.design = spec, design
        self.observation_space, self.action_space = spec.observation_space, spec.action_space
        self.preprocessor = Preprocessor(spec, grids=design.convolutions is not None)
        self._layout = Layout(spec.actor_space)
        self.inputs = list(self._layout.spaces)
        observed = ObservedMask(spec.actor_space, spec.action_space, spec.frame_stack)
        self.observed_mask = observed if spec.mask_in_obs and observed.names else None
        self.encoder, self.feature_size = make_encoder(self.preprocessor, design, self.inputs)
        self.actions = make_actions(self.action_space, design.squash)
        if design.memory is not None:
            sizes = (self.feature_size, design, self.actions.taken_size)
            self.encoder = Remembering(self.encoder, *sizes, role=0)
            self.feature_size = self.encoder.size
        self.actor = self._make_actor(self.feature_size)
        self._as_built = (self._outline(), repr(self.actor.network))

    @property
    def memory(self) -> Remembering | None:
        """The encoder, if it has a memory."""
        encoder = self._modules["encoder"]
        return encoder if isinstance(encoder, Remembering) else None

    def act(
        self,
        obs: Mapping[str, Tensor],
        state: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The definition of acting, which collection, `predict` and export all follow.

        Args:
            obs: Raw leaves, `[batch, ...]`, with the action mask if there is one.
            state: `[batch, size]`, if there is a memory. Zeros start an episode.
            noise: From `actor.noise`, for a sample. Without it the action is the best one.

        Returns:
            `[batch, size]` actions before their scaling, and the next state.
        """
        features, state = self.features(obs, state)
        action, memory = self.actor.act(features, obs.get(MASK), noise), self.memory
        if memory is not None and memory.action_size and state is not None:
            state = torch.cat([state, self.actions.taken(action)], 1)
        return action, state

    def features(
        self, obs: Mapping[str, Tensor], state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """What the actor reads, from raw leaves, and the memory's part of the next state."""
        if self.memory is None:
            return self.encoder(self.preprocessor(obs)), None
        return self.memory.step(self.preprocessor(obs), state)

    def seated(self, agent: str | None) -> "Policy":
        """A game's policy as an ordinary one, which takes the observation of one of its agents."""
        if self.spec.seats is None:
            return self
        seated, agents = copy.deepcopy(self), self.spec.seats["agents"]
        if SEAT in self.inputs:
            if agent not in agents:
                raise InputError(
                    "agent: the policy is told which agent it plays. Name one of "
                    f"{', '.join(agents)}, with agent= or --agent."
                )
            seated.preprocessor.seat = agents.index(agent)
        seated.spec = self.spec.as_agent()
        seated.observation_space = seated.spec.observation_space
        seated._layout = Layout(seated.spec.actor_space)
        return seated

    def describe(self) -> dict[str, Any]:
        """What rebuilds this policy without its learner, as plain data.

        If a subclass has changed the actor's network, `layers` describes it. If that is not
        possible, or it has changed more, `needs_learner` says that only the subclass can build it.
        """
        description = {"spec": self.spec.describe(), "design": plain(vars(self.design))}
        outline, network = self._as_built
        if outline == self._outline() and network == repr(self.actor.network):
            return description
        layers = describe_layers(self.actor.network) if outline == self._outline() else None
        return {**description, **({"layers": layers} if layers else {"needs_learner": True})}

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, State | None]:
        """Act on one observation or a batch, by the protocol of Stable-Baselines3.

        Args:
            observation: In `observation_space`, with or without a leading batch axis.
            state: What the previous call returned, for a policy with a memory.
            episode_start: Where true, the state is cleared first.
            deterministic: Take the best action. Otherwise sample, from NumPy's global seed.
            action_masks: The legal actions, unless the observation holds them.

        Returns:
            Actions in `action_space`, and the next state (None without a memory).
        """
        leaves, single = self.batch(observation, action_masks)
        count = len(next(iter(leaves.values())))
        self.require_mask(action_masks)
        start = np.zeros(count, bool) | np.asarray(episode_start, bool).reshape(-1)
        player = Player(self)
        player.state = self._state(state, count)
        rng = None if deterministic else np.random.default_rng(np.random.randint(2**31))
        action = self.actions.to_env(player.act(leaves, start, rng))
        after = None
        if self.memory is not None:
            after = tuple(map(np.copy, self.memory.parts(player.state).values()))
        return tree_map(lambda x: x[0], action) if single else action, after

    def log_prob(
        self, observation: Any, action: Any, state: State | None = None, action_masks: Any = None
    ) -> Any:
        """The log-probability of the environment's own actions, for one observation or a batch.

        A continuous action has a density, in the units of `action_space` and before any clipping.
        The other arguments are those of `predict`.
        """
        if isinstance(self.actor, actors.DeterministicActor | actors.GreedyActor):
            raise InputError("log_prob: this policy is deterministic, so its actions have none.")
        leaves, single = self.batch(observation, action_masks)
        self.require_mask(action_masks)
        count, device = len(next(iter(leaves.values()))), next(self.parameters()).device
        obs, taken = to_tensors(leaves, device), self.from_env(action, count).to(device)
        before = self._state(state, count)
        memory = None if before is None else before.to(device)
        with torch.no_grad(), evaluating(self):
            found = self.actor(self.features(obs, memory)[0], obs.get(MASK))
            if isinstance(found, TanhGaussian):
                taken = taken.clamp(-_INSIDE_BOUNDS, _INSIDE_BOUNDS).atanh()
            values = found.log_prob(taken).numpy(force=True)
        values = values - self.actions.log_scale
        return values[0] if single else values

    def require_mask(self, action_masks: Any) -> None:
        """Refuse a call without a mask, if training had one that the observation lacks."""
        if action_masks is None and self.spec.masked and self.observed_mask is None:
            raise InputError(
                "action_masks: this policy was trained with them, and has never learned to avoid "
                "an illegal action. Pass action_masks=, with all ones if every action is legal."
            )

    def from_env(self, action: Any, count: int) -> Tensor:
        """`count` of the environment's own actions as `[count, size]`, in the network's units."""
        parts = []
        for leaf in Layout(self.action_space).leaves:
            try:
                parts.append(given := np.asarray(leaf.find(action)))
            except MisfitError:
                raise InputError(f"action: has no part {leaf.name!r}.") from None
            if given.size != count * math.prod(leaf.shape) or given.dtype.kind not in "biuf":
                raise InputError(
                    f"action: expected {count} in {leaf.space}, got the shape {given.shape}."
                )
        return torch.from_numpy(self.actions.from_env(nest(self.action_space, iter(parts))))

    def batch(
        self, observation: Any, action_masks: Any = None, layout: Layout | None = None
    ) -> tuple[Leaves, bool]:
        """A user's observation as checked `[batch, ...]` leaves, and whether it was just one."""
        layout = layout or self._layout
        try:
            leaves = layout.split(observation)
        except MisfitError as error:
            is_reset = isinstance(observation, tuple) and dict in map(type, observation[1:])
            advice = " Pass the observation alone, without reset()'s info." if is_reset else ""
            raise InputError(
                f"observation: does not fit {self.observation_space}: {error}.{advice}"
            ) from error
        name, leaf = next(iter(layout.spaces.items()))
        single = leaves[name].ndim <= len(leaf.shape)
        batch = leaves[name].shape[: 0 if single else 1]
        for name, leaf in layout.spaces.items():
            if leaves[name].shape != (*batch, *leaf.shape):
                raise InputError(
                    f"observation: {name!r} has shape {leaves[name].shape}, but the policy takes "
                    f"{leaf.shape} or a batch of those. Wrap and stack as in training."
                )
            if leaves[name].dtype.kind == "f" and not np.isfinite(leaves[name]).all():
                raise InputError(f"observation: {name!r} holds NaN or infinity.")
        leaves = {name: x[None] if single else x for name, x in leaves.items()}
        if action_masks is not None:
            leaves[MASK] = self._masks(action_masks, len(leaves[name]))
        elif self.observed_mask is not None:
            leaves[MASK] = self.observed_mask.read(leaves)
        return leaves, single

    def _make_actor(self, inputs: int) -> actors.Actor:
        design, size = self.design, self.actions.size
        make, choices = design.network.make, action_choices(self.action_space)
        if design.actor == "deterministic":
            return actors.DeterministicActor(make(inputs, size))
        if design.sde:
            sde = actors.SquashedSdeActor if design.actor == "squashed" else actors.SdeActor
            network = make(inputs, size, 1.0 if design.actor == "squashed" else 0.01)
            return sde(network, design.log_std_init, design.squash or design.actor == "squashed")
        if design.actor == "squashed":
            kind = actors.SmoothSquashedActor if design.smooth_std else actors.SquashedActor
            return kind(make(inputs, 2 * size), size)
        if design.actor == "greedy":
            value = make(inputs, design.quantiles) if design.dueling else None
            network = make(inputs, design.quantiles * choices[0])
            network = network if value is None else Dueling(value, network)
            greedy = actors.QuantileActor if design.quantiles > 1 else actors.GreedyActor
            return greedy(with_noise(network) if design.noisy else network, choices[0])
        # A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
        continuous = size - len(choices)
        network = make(inputs, sum(choices) + continuous * (1 + design.state_dependent_std), 0.01)
        options = (continuous, design.state_dependent_std, design.log_std_init, design.squash)
        if not continuous:
            return actors.CategoricalActor(network, choices)
        if not choices:
            return actors.GaussianActor(network, *options)
        gaussian = actors.GaussianActor(nn.Identity(), *options)
        return actors.MixedActor(network, gaussian, actors.CategoricalActor(nn.Identity(), choices))

    def _outline(self) -> tuple[Any, ...]:
        """All of its structure but the actor's network."""
        return repr(self.encoder), type(self.actor)

    def _state(self, state: State | None, count: int) -> Tensor | None:
        if self.memory is None or state is None:
            return None
        blank = self.memory.parts(torch.zeros(count, self.memory.state_size)).values()
        parts = [torch.tensor(np.asarray(part, np.float32)) for part in state]
        wanted, given = ([tuple(x.shape) for x in one] for one in (blank, parts))
        if given != wanted:
            raise InputError(f"state: expected arrays of {wanted}, as predict gives, got {given}.")
        return self.memory.joined(parts)

    def _masks(self, action_masks: Any, count: int) -> np.ndarray:
        sizes = action_choices(self.action_space)
        try:
            action_masks = in_order(action_masks, self.action_space)
            parts = _arrays_in(action_masks, [(count, size) for size in sizes])
        except MisfitError as error:
            raise InputError(f"action_masks: {error}.") from error
        by_part = count > 1 and [part.shape for part in parts] == [(count, size) for size in sizes]
        masks = np.concatenate(parts, 1) if by_part else np.concatenate(parts, None)
        if not sizes or masks.size != count * sum(sizes):
            raise InputError(
                f"action_masks: {count} observation(s) in {self.action_space} take "
                f"{count * sum(sizes)} entries, got {masks.size}."
            )
        masks = masks.reshape(count, -1)
        if not np.logical_or.reduceat(masks, np.cumsum([0, *sizes[:-1]]), axis=1).all():
            raise InputError("action_masks: a mask allows no action. Leave at least one legal.")
        return masks


def _arrays_in(masks: Any, part_shapes: list[tuple[int, int]]) -> list[np.ndarray]:
    """A mask may be one array, or lists of one for each observation or each part of the action."""
    if isinstance(masks, list | tuple) and masks and not np.isscalar(masks[0]):
        found = [_arrays_in(part, []) for part in masks]
        shapes = [(len(rows), *{len(np.atleast_1d(row)) for row in rows}) for rows in found]
        # Lists of rows are parts, unless they could be one list of parts for each observation.
        if shapes == part_shapes and len(masks) != part_shapes[0][0]:
            return [np.stack(rows) for rows in found]
        return [array for rows in found for array in rows]
    return [as_flags(masks)]
