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
