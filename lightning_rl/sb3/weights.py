"""Copying the weights and statistics of a Stable-Baselines3 (SB3) model into a built model."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.envs.spaces import Layout, is_image
from lightning_rl.networks.ensemble import BatchedLinear
from lightning_rl.networks.target import Target
from lightning_rl.policy.normalizer import EPSILON, Normalizer
from lightning_rl.sb3.hyperparameters import action_radius
from lightning_rl.sb3.saved_model import SavedModel
from lightning_rl.sb3.stack import Stack

Layer = tuple[Tensor, Tensor]
"""A weight, `[output, input, ...]`, and a bias."""


@torch.no_grad()
def copy_weights(stack: Stack, model: Algorithm) -> None:
    """The targets start as copies of the trained networks."""
    copier, saved = _Copier(stack), stack.saved
    if saved.algorithm == "DQN":
        copier.encoder(model.policy.encoder, saved.model.q_net.features_extractor)
        copier.network(model.policy.actor, _layers(saved.model.q_net.q_net))
    elif saved.is_on_policy:
        _copy_on_policy(copier, saved.model.policy, model)
    else:
        _copy_off_policy(copier, saved.model, model)
    for target in [module for module in model.modules() if isinstance(module, Target)]:
        target.catch_up()
    if saved.statistics is not None:
        _copy_statistics(stack, model)


class _Copier:
    """Copies layers so that they read observations as they are laid out and scaled here."""

    def __init__(self, stack: Stack) -> None:
        self._saved: SavedModel = stack.saved
        self._leaves = Layout(stack.saved.model.observation_space).spaces
        places: list[int] = []
        for name, leaf in self._leaves.items():
            if name in self._saved.image_nets:
                own = np.arange(self._saved.image_nets[name].features_dim)
            elif isinstance(leaf, spaces.Box):
                own = stack.places(name).ravel()
            else:
                own = np.arange(spaces.flatdim(leaf))
            places += (own + len(places)).tolist()
        self._places = places

    def encoder(self, module: nn.Module, extractor: Any) -> None:
        """Bytes are always divided by 255 here, which the first convolution can undo."""
        layers, divides = [], self._saved.model.policy.normalize_images
        for name in self._saved.image_nets:
            net = extractor.extractors[name] if hasattr(extractor, "extractors") else extractor
            (weight, bias), *rest = _layers(net)
            takes_bytes = is_image(self._leaves[name]) and not divides
            layers += [(weight * 255 if takes_bytes else weight, bias), *rest]
        self._put(module, layers)

    def network(self, module: nn.Module, layers: list[Layer]) -> None:
        """A perceptron that reads the encoder's features."""
        self._put(module, self.rearranged(layers))

    def rearranged(self, layers: list[Layer]) -> list[Layer]:
        """With the first layer's inputs in the order that they have here. An action comes last."""
        (weight, bias), *rest = layers
        return [
            (weight[:, [*self._places, *range(len(self._places), weight.shape[1])]], bias),
            *rest,
        ]

    def log_std(self, owner: Any, layers: list[Layer]) -> Tensor:
        """gSDE has one for each input of the last layer, and its own way to make it positive."""
        log_std: Tensor = owner.log_std
        if owner.use_sde:
            log_std = owner.action_dist.get_std(log_std).log()
        return log_std[self._places] if owner.use_sde and len(layers) == 1 else log_std

    def _put(self, module: nn.Module, layers: list[Layer]) -> None:
        own, given = ([x for layer in one for x in layer] for one in (_layers(module), layers))
        if (shapes := [x.shape for x in given]) != [x.shape for x in own]:
            self._saved.refuse(
                f"has layers of {[tuple(shape) for shape in shapes[::2]]}, where its observations "
                f"call for {[tuple(x.shape) for x in own[::2]]} here"
            )
        for target, values in zip(own, given, strict=True):
            target.copy_(values)


def _copy_on_policy(copier: _Copier, theirs: Any, model: Any) -> None:
    policy, space = model.policy, model.policy.action_space
    layers = _layers(theirs.mlp_extractor.policy_net, theirs.action_net)
    weight, bias = layers[-1]
    if isinstance(space, spaces.MultiBinary):  # one logit there, and here one for each value
        weight, bias = (torch.stack([0 * x, x], 1).flatten(0, 1) for x in (weight, bias))
    if isinstance(space, spaces.Box):
        scale, shift = torch.ones(len(bias)), torch.zeros(len(bias))
        if not theirs.squash_output:  # SB3 acts in the environment's units
            shift = policy.from_env(np.zeros(space.shape), 1)[0]
            scale = torch.from_numpy(1 / action_radius(space)).float()
        weight, bias = weight * scale[:, None], bias * scale + shift
        policy.actor.log_std.copy_(copier.log_std(theirs, layers) + scale.log())
    copier.encoder(policy.encoder, theirs.pi_features_extractor)
    copier.network(policy.actor, [*layers[:-1], (weight, bias)])
    copier.encoder(model.critic_encoder, theirs.vf_features_extractor)
    copier.network(model.critic, _layers(theirs.mlp_extractor.value_net, theirs.value_net))


def _copy_off_policy(copier: _Copier, saved: Any, model: Any) -> None:
    actor, critic = saved.policy.actor, saved.policy.critic
    layers = _layers(getattr(actor, "latent_pi", nn.Identity()), actor.mu)
    if isinstance(log_std := getattr(actor, "log_std", None), nn.Linear):
        weight, bias = layers.pop()
        layers.append((torch.cat([weight, log_std.weight]), torch.cat([bias, log_std.bias])))
    elif log_std is not None:
        model.policy.actor.log_std.copy_(copier.log_std(actor, layers))
    copier.encoder(model.policy.encoder, actor.features_extractor)
    copier.network(model.policy.actor, layers)
    copier.encoder(model.critic_encoder, critic.features_extractor)
    joined = [layer for layer in model.critics.modules() if isinstance(layer, BatchedLinear)]
    for index, member in enumerate(critic.q_networks):
        for own, (weight, bias) in zip(joined, copier.rearranged(_layers(member)), strict=True):
            assert own.bias is not None
            own.weight[index], own.bias[index] = weight.T, bias
    if getattr(saved, "log_ent_coef", None) is not None:
        model.log_alpha.copy_(saved.log_ent_coef.squeeze())


def _copy_statistics(stack: Stack, model: Algorithm) -> None:
    preprocessor, statistics = model.policy.preprocessor, stack.saved.statistics
    if model.reward_scaler is not None:
        returns = statistics.ret_rms
        variance = returns.var + statistics.epsilon
        _set(model.reward_scaler.normalizer, returns.count, returns.mean, variance)
    state = preprocessor.state_dict()
    for place, name in enumerate(preprocessor.names):
        prefix = f"parts.{place}.normalizer."
        if name in stack.saved.moments and f"{prefix}mean" in state:
            if name in preprocessor.images:
                stack.saved.refuse(f"has VecNormalize over the pixels of the image {name!r}")
            own, (mean, variance) = Normalizer(state[f"{prefix}mean"].shape), stack.moments(name)
            _set(own, stack.saved.moments[name].count, mean, variance + statistics.epsilon)
            state |= own.state_dict(prefix=prefix)
    preprocessor.load_state_dict(state)


def _set(normalizer: Normalizer, count: float, mean: Any, variance: Any) -> None:
    """`variance` includes SB3's epsilon."""
    normalizer.count.fill_(count)
    normalizer.epsilon.fill_(EPSILON)
    normalizer.mean.copy_(torch.as_tensor(mean).view_as(normalizer.mean))
    normalizer.variance.copy_(torch.as_tensor(variance).view_as(normalizer.mean) - EPSILON)
    normalizer.shift.copy_(normalizer.mean * normalizer.center)
    normalizer.scale.copy_((normalizer.variance + EPSILON).rsqrt())


def _layers(*modules: nn.Module) -> list[Layer]:
    found = (layer for module in modules for layer in module.modules())
    kinds = (nn.Linear, nn.Conv2d)
    return [(x.weight, x.bias) for x in found if isinstance(x, kinds) and x.bias is not None]
