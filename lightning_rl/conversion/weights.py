"""Copying the weights and statistics of a Stable-Baselines3 (SB3) model into a built model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.conversion.saved_model import SavedModel
from lightning_rl.errors import InputError
from lightning_rl.networks.ensemble import BatchedLinear
from lightning_rl.networks.target import Target
from lightning_rl.policy.normalizer import EPSILON, Normalizer

Layer = tuple[Tensor, Tensor]
"""A weight, `[output, input, ...]`, and a bias."""


@torch.no_grad()
def copy_weights(saved: SavedModel, model: Algorithm) -> None:
    """The targets start as copies of the trained networks."""
    theirs = saved.model.policy
    if saved.algorithm == "DQN":
        _put(model.policy.encoder, _layers(theirs.q_net.features_extractor))
        _put(model.policy.actor, _layers(theirs.q_net.q_net))
    elif saved.algorithm in ("A2C", "PPO"):
        _copy_on_policy(theirs, model)
    else:
        _copy_off_policy(saved.model, model)
    for target in [module for module in model.modules() if isinstance(module, Target)]:
        target.catch_up()
    if saved.statistics is not None:
        _copy_statistics(saved.statistics, model)


def _copy_on_policy(theirs: Any, model: Any) -> None:
    policy, space = model.policy, model.policy.action_space
    weight, bias = theirs.action_net.weight, theirs.action_net.bias
    if isinstance(space, spaces.MultiBinary):  # one logit there, and here one for each value
        weight, bias = (torch.stack([0 * x, x], 1).flatten(0, 1) for x in (weight, bias))
    if isinstance(space, spaces.Box):
        scale, shift = torch.ones(len(bias)), torch.zeros(len(bias))
        if not theirs.squash_output:  # SB3 acts in the environment's units
            shift, one = (policy.from_env(np.full(space.shape, x), 1)[0] for x in (0.0, 1.0))
            scale = one - shift
        weight, bias = weight * scale[:, None], bias * scale + shift
        policy.actor.log_std.copy_(theirs.log_std + scale.log())
    _put(policy.encoder, _layers(theirs.pi_features_extractor))
    _put(policy.actor, [*_layers(theirs.mlp_extractor.policy_net), (weight, bias)])
    _put(model.critic_encoder, _layers(theirs.vf_features_extractor))
    _put(model.critic, _layers(theirs.mlp_extractor.value_net, theirs.value_net))


def _copy_off_policy(saved: Any, model: Any) -> None:
    actor, critic = saved.policy.actor, saved.policy.critic
    layers = _layers(getattr(actor, "latent_pi", nn.Identity()), actor.mu)
    if isinstance(log_std := getattr(actor, "log_std", None), nn.Linear):
        weight, bias = layers.pop()
        layers.append((torch.cat([weight, log_std.weight]), torch.cat([bias, log_std.bias])))
    elif log_std is not None:
        model.policy.actor.log_std.copy_(log_std)
    _put(model.policy.encoder, _layers(actor.features_extractor))
    _put(model.policy.actor, layers)
    _put(model.critic_encoder, _layers(critic.features_extractor))
    joined = [layer for layer in model.critics.modules() if isinstance(layer, BatchedLinear)]
    for index, member in enumerate(critic.q_networks):
        for own, (weight, bias) in zip(joined, _layers(member), strict=True):
            assert own.bias is not None
            own.weight[index], own.bias[index] = weight.T, bias
    if getattr(saved, "log_ent_coef", None) is not None:
        model.log_alpha.copy_(saved.log_ent_coef.squeeze())


def _copy_statistics(statistics: Any, model: Algorithm) -> None:
    preprocessor = model.policy.preprocessor
    if model.reward_scaler is not None:
        _set(model.reward_scaler.normalizer, statistics.ret_rms, statistics.epsilon)
    if not statistics.norm_obs:
        return
    state, moments = preprocessor.state_dict(), statistics.obs_rms
    for place, name in enumerate(preprocessor.names):
        if (mean := state.get(f"parts.{place}.normalizer.mean")) is not None:
            own = Normalizer(mean.shape)
            own.freeze()  # for a key that SB3 left as it is
            if found := moments.get(name) if isinstance(moments, dict) else moments:
                _set(own, found, statistics.epsilon, model.policy.spec.frame_stack)
            state |= own.state_dict(prefix=f"parts.{place}.normalizer.")
    preprocessor.load_state_dict(state)


def _set(normalizer: Normalizer, moments: Any, epsilon: float, depth: int = 1) -> None:
    """The statistics may be of single frames, which every frame of a stack then shares."""
    mean, variance = (torch.as_tensor(x).flatten() for x in (moments.mean, moments.var))
    if (size := normalizer.mean.numel()) not in (len(mean), len(mean) * depth):
        raise InputError(
            f"--vecnormalize: it describes {len(mean)} values, but the model observes {size}."
        )
    copies, shape = size // len(mean), normalizer.mean.shape
    normalizer.count.fill_(moments.count)
    normalizer.mean.copy_(mean.repeat(copies).view(shape))
    normalizer.variance.copy_(variance.repeat(copies).view(shape) + (epsilon - EPSILON))
    normalizer.shift.copy_(normalizer.mean * normalizer.center)
    normalizer.scale.copy_((normalizer.variance + EPSILON).rsqrt())


def _layers(*modules: nn.Module) -> list[Layer]:
    found = (layer for module in modules for layer in module.modules())
    kinds = (nn.Linear, nn.Conv2d)
    return [(x.weight, x.bias) for x in found if isinstance(x, kinds) and x.bias is not None]


def _put(module: nn.Module, layers: Iterable[Layer]) -> None:
    own, given = ([x for layer in one for x in layer] for one in (_layers(module), layers))
    if (shapes := [x.shape for x in given]) != [x.shape for x in own]:
        raise InputError(
            f"The model has layers of {[tuple(shape) for shape in shapes[::2]]}, where its "
            f"observations call for {[tuple(x.shape) for x in own[::2]]} here. Check --env and the "
            "wrappers. Images convert only with CnnPolicy or MultiInputPolicy."
        )
    for target, values in zip(own, given, strict=True):
        target.copy_(values)
