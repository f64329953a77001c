"""Asking a trained model for its values, on a user's raw observations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.envs.spaces import MASK, Layout
from lightning_rl.errors import InputError
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.observations import Observation
from lightning_rl.policy.player import to_tensors

ValueFunction = Callable[[Observation, Tensor | None, Tensor | None], Tensor]
"""From prepared observations, actions or None, and masks or None, to `[batch, ...]` values."""


def inspect_values(
    model: Evaluator, values: ValueFunction, observation: Any, action: Any, action_masks: Any
) -> Any:
    """Run `values` in evaluation mode. The result is NumPy, in the units of the raw reward."""
    if not hasattr(model, "policy"):
        raise InputError("The model has no networks yet. Call fit, or load_from_checkpoint.")
    policy = model.policy
    leaves, single = policy.batch(observation, action_masks, Layout(policy.observation_space))
    obs = to_tensors(leaves, model.device)
    count = len(next(iter(leaves.values())))
    if not count:
        raise InputError("observation: the batch is empty.")
    taken = None if action is None else policy.from_env(action, count).to(model.device)
    with torch.no_grad(), evaluating(model):
        found = values(policy.preprocessor(obs), taken, obs.get(MASK))
        if (scaler := getattr(model, "reward_scaler", None)) is not None:
            found = found / scaler.scale
    return found.numpy(force=True)[0 if single else slice(None)]


# The methods `q_values` and `value`, for the two kinds of model that have action values.


def critics_q_values(
    model: Any, observation: Any, action: Any = None, action_masks: Any = None
) -> Any:
    """Each critic's value of `action`, by default the policy's best: `[batch, critic]`.

    Observations are raw and actions are the environment's own, one or a batch.
    """

    def values(obs: Observation, action: Tensor | None, mask: Tensor | None) -> Tensor:
        if action is None:
            model.policy.require_mask(action_masks)
            action = model.policy.actor.best(model.policy.encoder(obs), mask)
        return model.expected(model.critics(model.critic_encoder(obs), action)).T

    return inspect_values(model, values, observation, action, action_masks)


def critics_value(model: Any, observation: Any, action_masks: Any = None) -> Any:
    """The lowest critic's value of the policy's best action."""
    return critics_q_values(model, observation, None, action_masks).min(-1)


def greedy_q_values(
    model: Any, observation: Any, action: Any = None, action_masks: Any = None
) -> Any:
    """The value of every action, `[batch, action]`, or of the given one, `[batch]`.

    Observations are raw and actions are the environment's own, one or a batch.
    """

    def values(obs: Observation, action: Tensor | None, mask: Tensor | None) -> Tensor:
        found: Tensor = model.policy.actor(model.policy.encoder(obs), mask)
        if action is not None:
            return found.gather(1, action).squeeze(1)
        model.policy.require_mask(action_masks)
        return found

    return inspect_values(model, values, observation, action, action_masks)


def greedy_value(model: Any, observation: Any, action_masks: Any = None) -> Any:
    """The value of the best legal action."""
    return greedy_q_values(model, observation, None, action_masks).max(-1)
