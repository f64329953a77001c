"""How much memory a learner's settings ask for.

Each figure counts only arrays that are alive at the same time, and none inside a user's own module.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from gymnasium import spaces

from lightning_rl.config.plain_values import plain
from lightning_rl.envs.spaces import Layout, Leaves, is_image
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.limits import Need, require_memory, usable_memory
from lightning_rl.networks.choice import NetworkChoice
from lightning_rl.networks.convolutions import TOP_WIDTHS, convolution_plan
from lightning_rl.networks.memory_choice import memory_sizes
from lightning_rl.policy.design import PolicyDesign
from lightning_rl.policy.observations import Image
from lightning_rl.replay import SequenceShape

_FLOAT = 4
_BYTES_PER_VECTOR_STEP = 1000  # the Python objects of one step, until the rollout is stacked
_BYTES_PER_RETURN_STEP = 32  # the indices, rewards and discounts of an n-step window
_SMALLER = "Use smaller layers, or smaller observations (data.frame_stack, data.pixels)."


class Block(NamedTuple):
    """The layers that one setting decides.

    Attributes:
        weights: How many they have.
        outputs: The width of each layer's output, for one sample.
    """

    setting: str
    what: str
    weights: int
    outputs: list[int]


class Footprint:
    """The needs of one model's networks, rollouts and minibatches, found without building them.

    Args:
        spec: The spaces.
        design: The policy's layers.
        critics: What will make each critic.
        critic_outputs: How many numbers each critic gives.
    """

    def __init__(
        self,
        spec: EnvSpec,
        design: PolicyDesign,
        critics: Sequence[NetworkChoice],
        critic_outputs: int = 1,
    ) -> None:
        self._spec, self._design = spec, design
        self._blocks: list[Block] = []
        self._inputs = self._float64s = features = 0
        for name, leaf in Layout(spec.observation_space).spaces.items():
            size = spaces.flatdim(leaf)
            self._inputs += size
            if is_image(leaf):
                self._float64s += 3 * size * spec.normalize_images
                if design.encoder is None:
                    size = self._add_convolutions(Image(name, leaf, spec.frame_stack > 1, None))
            elif isinstance(leaf, spaces.Box):
                self._float64s += 2 * size * bool(spec.normalize_obs)
            features += size
        features = features if design.encoder is None else 1
        if design.memory is not None:
            features = self._add_memory(features)
        actions = spaces.flatdim(spec.action_space) * design.quantiles
        actor = [features, *design.network.known_widths(), actions]
        perceptrons = [actor, *([features, *one.known_widths(), critic_outputs] for one in critics)]
        largest = max(perceptrons, key=_weights)
        widths, choice = largest[1:-1], [design.network, *critics][perceptrons.index(largest)]
        setting = "model.net_arch" if choice.network is None else choice.setting
        what = f"training the widths {widths} on {features:,} inputs"
        if largest[-1] > max(largest[:-1]) and max(critic_outputs, design.quantiles) > 1:
            setting = "model.n_bins" if design.smooth_std else "model.n_quantiles"
            what = f"training {largest[-1]:,} outputs"
        outputs = [width for sizes in perceptrons for width in sizes[1:]]
        self._blocks.append(Block(setting, what, sum(map(_weights, perceptrons)), outputs))

    def networks(self, copies: int) -> list[Need]:
        """`copies` of every weight: the weight itself, its gradient, or an optimizer's moment."""
        return [
            Need(block.setting, block.what, copies * _FLOAT * block.weights, None, _SMALLER, True)
            for block in self._blocks
        ]

    def rollout(self, setting: str, steps: int, obs: Leaves, per_step: int = 0) -> Need:
        """Collecting `steps` vector steps, and then using `per_step` more bytes for each step."""
        envs, raw = len(next(iter(obs.values()))), _row_bytes(obs)
        # Beside the rollout lie in turn the steps that it is stacked from, what learning makes
        # of it, and a normalizer's temporaries.
        beside = max(raw + _BYTES_PER_VECTOR_STEP // envs, per_step, 8 * self._float64s)
        what = f"a rollout of {steps:,} steps in {envs:,} environment(s)"
        advice = "Lower it and data.num_envs."
        return Need(setting, what, steps * envs * (raw + beside), steps, advice)

    def on_policy(self, n_steps: int, batch_size: int, obs: Leaves) -> Need:
        """A rollout that is evaluated at once and then learned from, whole or in minibatches."""
        design = self._design
        widest = max(width for block in self._blocks for width in block.outputs)
        in_pieces = self._spec.has_images and design.memory is None
        per_step = 0 if in_pieces else 2 * _FLOAT * widest  # before and after its activation
        rollout = self.rollout("model.n_steps", n_steps, obs, per_step)
        rows = batch_size or n_steps * len(next(iter(obs.values())))
        update = self._update(rows, obs)
        if not batch_size:
            update = update._replace(setting="model.n_steps", value=n_steps)
        return max(rollout, update, key=lambda need: need.size)

    def replay_batch(
        self, batch_size: int, return_steps: int, obs: Leaves, sequences: SequenceShape | None
    ) -> Need:
        """Sampling from the replay, and the update on that sample."""
        update = self._update(batch_size, obs, observations=2)
        if sequences is not None:
            length, burn_in = sequences
            update = self._update(batch_size * (burn_in + length + return_steps) // length, obs)
            update = update._replace(value=batch_size)
            if burn_in > batch_size:
                update = update._replace(setting="model.burn_in", value=burn_in)
        windows = batch_size * return_steps * _BYTES_PER_RETURN_STEP
        if windows > update.size and return_steps > batch_size:
            what = f"sampling {batch_size:,} returns of {return_steps:,} steps"
            return Need("model.return_steps", what, windows, return_steps)
        return update._replace(size=max(update.size, windows))

    def _update(self, rows: int, obs: Leaves, observations: int = 1) -> Need:
        """A minibatch with `observations` in each row, and the activations of its layers."""
        outputs = sum(width for block in self._blocks for width in block.outputs)
        size = rows * (
            observations * max(_row_bytes(obs), _FLOAT * self._inputs) + _FLOAT * outputs
        )
        return Need("model.batch_size", f"an update on {rows:,} steps", size, rows, _SMALLER, True)

    def _add_convolutions(self, image: Image) -> int:
        plan = convolution_plan(image.shape, self._design.convolutions)
        weights = sum(layer.inputs * layer.kernel**2 * layer.output[0] for layer in plan)
        outputs = [math.prod(layer.output) for layer in plan]
        if top := self._design.image_features or TOP_WIDTHS.get(self._design.image_top):
            weights, outputs = weights + outputs[-1] * top, [*outputs, top]
        what = f"training {[layer.output[0] for layer in plan]} channels on {image.shape} images"
        self._blocks.append(Block("model.convolutions", what, weights, outputs))
        return outputs[-1]

    def _add_memory(self, features: int) -> int:
        design = self._design
        inputs = features + spaces.flatdim(self._spec.action_space) * design.previous_action
        weights, computed, outputs = memory_sizes(design.memory, inputs)
        what = f"training the memory {plain(design.memory)} on {inputs:,} inputs"
        self._blocks.append(Block("model.memory", what, weights, [computed]))
        return outputs + features * design.memory_bypass


def require_room(needs: Sequence[Need], processes: int = 1) -> None:
    """Refuse a learner that fits neither this machine's memory nor that and a GPU's together."""
    if sum(need.size for need in needs) > usable_memory(processes):
        # Asked only now, because the question initializes CUDA.
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        require_memory(needs, processes, max((gpu.total_memory for gpu in gpus), default=0))


def _weights(sizes: Sequence[int]) -> int:
    return sum(before * after for before, after in pairwise(sizes))


def _row_bytes(obs: Leaves) -> int:
    return sum(x[0].nbytes for x in obs.values())
