"""A baseline that is evaluated like a policy: a plain function, or an object with `predict`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_rl.envs.spaces import MASK, Layout, Leaf, Leaves, nest
from lightning_rl.envs.values import MisfitError, numbers
from lightning_rl.envs.vector import Environments
from lightning_rl.errors import InputError
from lightning_rl.transfers import Array, beside, download

Chooser = Callable[[Leaves, Array, np.random.Generator | None], Any]
"""From observations, which of them start an episode, and a generator or None for the best
action, to a batch of the environment's own actions."""


class Rule:
    """Acts on NumPy observations, in the environment's own terms.

    Args:
        source: A function from one observation to one action, or an object with the `predict` of
            Stable-Baselines3, which gets batches. Either is given `action_masks` if it has such an
            argument.
    """

    def __init__(self, source: Any) -> None:
        self._predicts = hasattr(source, "predict")
        self._call = source.predict if self._predicts else source
        if not callable(self._call) or inspect.isclass(source):
            raise InputError(
                "policy: expected a policy, a function from an observation to an action, or an "
                f"object with predict(), got {source!r}."
            )
        self._takes_masks = "action_masks" in inspect.signature(self._call).parameters

    def chooser(self, envs: Environments) -> Chooser:
        """For one evaluation. It carries the state that `predict` returns."""
        names, parts = list(Layout(envs.observation_space).spaces), Layout(envs.action_space).leaves
        state = None

        def call(obs: Leaves, rows: Any, **options: Any) -> Any:
            if self._takes_masks and MASK in obs:
                options["action_masks"] = obs[MASK][rows]
            return self._call(
                nest(envs.observation_space, (obs[n][rows] for n in names)), **options
            )

        def choose(obs: Leaves, start: Array, rng: np.random.Generator | None) -> Any:
            nonlocal state
            obs = {name: download(x).copy() for name, x in obs.items()}
            try:
                if self._predicts:
                    options = {"episode_start": download(start), "deterministic": rng is None}
                    batch, state = call(obs, slice(None), state=state, **options)
                    columns = [part.find(batch) for part in parts]
                else:
                    actions = [call(obs, row) for row in range(envs.count)]
                    columns = [[part.find(action) for action in actions] for part in parts]
                checked = [_checked(*pair, envs.count) for pair in zip(parts, columns, strict=True)]
            except MisfitError as error:
                raise InputError(
                    f"policy: returned {error.value}, which is no action in {envs.action_space}."
                ) from error
            return nest(envs.action_space, (beside(x, start) for x in checked))

        return choose


def _checked(part: Leaf, column: Any, count: int) -> np.ndarray:
    """A rule's mistake must not pass for its score, so nothing is clipped or rounded."""
    space, rows = part.space, []
    if len(column) != count:
        raise MisfitError(column, "the action", "")
    for value in column:
        array = numbers(value, "the action")
        fits = array.size == np.prod(part.shape) and np.isfinite(array).all()
        action = array.astype(space.dtype).reshape(part.shape) if fits else array
        is_exact = np.dtype(space.dtype).kind == "f" or np.array_equal(
            action.ravel(), array.ravel()
        )
        if not (fits and is_exact and action in space):
            raise MisfitError(value, "the action", "")
        rows.append(action)
    return np.stack(rows)
