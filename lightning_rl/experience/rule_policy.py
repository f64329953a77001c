"""A baseline that is evaluated like a policy: a function, a class, or an object."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_rl.copies import generators_in, own_copy
from lightning_rl.envs.backends.returned_values import MisfitError, numbers
from lightning_rl.envs.chain import all_layers
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Layout, Leaf, Leaves, nest
from lightning_rl.errors import InputError, exit_refused, summary
from lightning_rl.transfers import Array, beside, download

Chooser = Callable[[Leaves, Array, np.random.Generator | None], Any]
"""From observations, which of them start an episode, and a generator or None for the best
action, to a batch of the environment's own actions."""


class Rule:
    """Acts on NumPy observations, in the environment's own terms.

    Args:
        source: What is called with one observation for one action, or has the `predict` of
            Stable-Baselines3, which gets batches. Either is given `action_masks` if it has such an
            argument. No episode sees another's state: a class is built anew for each, and an
            object is copied, but for its random generators, or every episode would draw the same.
    """

    def __init__(self, source: Any) -> None:
        self._source, self._predicts = source, hasattr(source, "predict")
        built = _fresh(source, []) if inspect.isclass(source) else source
        if not callable(call := built.predict if self._predicts else built):
            raise InputError(
                "policy: expected a policy, a function from an observation to an action, or a "
                f"class or an object with __call__() or predict(), got {source!r}."
            )
        self.may_remember = not inspect.isfunction(source)
        self._takes_masks = "action_masks" in inspect.signature(call).parameters

    def chooser(self, envs: Environments) -> Chooser:
        """For one episode in each environment. It carries the state that `predict` returns."""
        names, parts = list(Layout(envs.observation_space).spaces), Layout(envs.action_space).leaves
        state, live = None, all_layers(envs.first)
        own = [_fresh(self._source, live) for _ in range(1 if self._predicts else envs.count)]

        def call(obs: Leaves, rows: Any, **options: Any) -> Any:
            if self._takes_masks and MASK in obs:
                options["action_masks"] = obs[MASK][rows]
            act = own[0].predict if self._predicts else own[rows]
            return act(nest(envs.observation_space, (obs[n][rows] for n in names)), **options)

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
            except SystemExit as error:
                raise exit_refused(error) from error
            return nest(envs.action_space, (beside(x, start) for x in checked))

        return choose


def _fresh(source: Any, live: list[Any]) -> Any:
    """A rule as it was given. It may read the `live` environments, so those are not copied."""
    if inspect.isclass(source):
        try:
            return source()
        except Exception as error:
            raise InputError(
                f"policy: a class is built without arguments, which failed: {summary(error)}. "
                "Name an object of it instead."
            ) from error
    if inspect.ismethod(source) and not inspect.isclass(source.__self__):
        return source.__func__.__get__(_fresh(source.__self__, live))
    # Stable-Baselines3's models hand their state back, and may hold a replay of gigabytes.
    is_sb3 = any(base.__module__.startswith("stable_baselines3") for base in type(source).__mro__)
    if is_sb3 or inspect.isroutine(source) or any(source is layer for layer in live):
        return source
    parts = vars(source).values() if hasattr(source, "__dict__") else [source]
    live = [*live, *(one for part in parts for one in generators_in(part, live))]
    if (twin := own_copy(source, live)) is source and hasattr(source, "__dict__"):
        twin = copy.copy(source)  # it holds something that has no copy
        vars(twin).update(own_copy(vars(source), live))
    return twin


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
