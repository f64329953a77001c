"""Whether a dataset's spaces and values are those of the environment."""

import contextlib
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch.utils._pytree import tree_leaves

from lightning_rl.datasets.source import DatasetSource, Rows
from lightning_rl.envs.backends.float32_check import Resolution
from lightning_rl.envs.masks import ObservedMask
from lightning_rl.envs.spaces import (
    MASK,
    SINGLE,
    Layout,
    Leaf,
    Leaves,
    action_choices,
    is_image,
    value_range,
)
from lightning_rl.envs.spec import EnvSpec, shortened
from lightning_rl.errors import InputError
from lightning_rl.validation import Count, checked

_ROUNDING = 1e-5
"""The share of a bound by which an action may pass it, as after a change of precision."""


def spec_of(source: DatasetSource, stacking: dict[str, Any]) -> EnvSpec:
    """The spec of a run that has no environment. `stacking` holds the settings that were given."""
    frame, actions = source.spaces()
    recorded = {"frame_stack": 1, **(source.preprocessing or {}), **stacking}
    depth = checked("data.frame_stack", recorded["frame_stack"], Count)
    observed = batch_space(frame, depth) if depth > 1 else frame
    masked = bool(action_choices(actions)) and source.has_masks()
    in_obs = bool(ObservedMask(observed, actions, depth).names)
    return EnvSpec(
        observed,
        actions,
        masked or in_obs,
        preprocessing=recorded,
        env_id=source.env_id,
        mask_in_obs=in_obs,
        inferred_actions=not source.declares_spaces and source.action_bounds is None,
    )


def with_column_names(
    spec: EnvSpec, source: DatasetSource | None, earlier: EnvSpec | None
) -> EnvSpec:
    """A table's, or else those of the policy it starts from, which must keep their order."""
    own, before = source and source.column_names, earlier and earlier.columns
    for key in ("observations", "actions") if own and before else ():
        assert own and before
        new, old = (
            [name.casefold() for name in tree_leaves(_sorted(x[key]))] for x in (own, before)
        )
        if new != old and sorted(new) == sorted(old):
            raise InputError(f"data.dataset.{key}: the policy learned on the order {before[key]}.")
    return replace(spec, columns=own or before or None)


def require_same_env(source: DatasetSource, spec: EnvSpec) -> None:
    """Refuse steps from another registered environment. Another version of it serves."""
    ids = (source.env_id, spec.env_id)
    if all(ids) and len({re.sub(r"^.*/|-v\d+$", "", str(one)) for one in ids}) > 1:
        raise source.refusal(
            f"was recorded in {ids[0]}, but data.env is {ids[1]}. If you mean to learn from it "
            "all the same, set data.check_dataset_env: false."
        )


def holds_stacks(source: DatasetSource, spec: EnvSpec) -> bool:
    """Whether each of its observations is a whole stack, and not a single frame."""
    shapes, leaves = source.shapes()[0], Layout(spec.observation_space).leaves
    whole = (math.prod(shapes.get(leaf.name, ())) == math.prod(leaf.shape) for leaf in leaves)
    return spec.frame_stack > 1 and all(whole)


def require_same_spaces(source: DatasetSource, spec: EnvSpec) -> None:
    """The dataset may hold single frames or whole stacks of them, and keys that are not read."""
    observed = Layout(spec.observation_space).spaces
    with contextlib.suppress(InputError):  # it has parts that only `keep` can leave aside
        if not observed.keys() <= source.shapes()[0].keys():
            observed = source.shapes()[0]  # so that the refusal shows all that it holds
    source.keep(list(observed))
    wanted = (spec.observation_space, spec.action_space)
    stacked = (spec.frame_stack > 1 and not holds_stacks(source, spec), False)
    declared = source.spaces() if source.declares_spaces else (None, None)
    for kind, space, is_frame, shapes, own in zip(
        ("observations", "actions"), wanted, stacked, source.shapes(), declared, strict=True
    ):
        leaves = Layout(space).spaces
        fits = shapes.keys() == leaves.keys() and all(
            _axes(shapes[name]) == _axes(leaf.shape[is_frame:]) for name, leaf in leaves.items()
        )
        if fits and own is not None:
            pairs = ((part, leaves[name]) for name, part in Layout(own, leaves).spaces.items())
            fits = all(_is_alike(*pair, bounds=kind == "actions") for pair in pairs)
        if not fits:
            held = shortened(own) if own else f"rows of the shape {shapes.get(SINGLE, shapes)}"
            raise source.refusal(
                f"its {kind} are {held}, but the environment's are {shortened(space)}. Use the "
                "environment, wrappers and preprocessing that it was recorded with."
            )
    if source.action_bounds is not None:
        stated = source.spaces()[1]
        both = zip(*(Layout(x).spaces.values() for x in (stated, spec.action_space)), strict=True)
        if not all(_is_alike(a, b, bounds=True) for a, b in both):
            raise InputError(
                f"data.dataset.action_bounds: gives {shortened(stated)}, but the actions are "
                f"{shortened(spec.action_space)}. Remove it."
            )
    recorded, own_steps = (_step_lengths(one.preprocessing or {}) for one in (source, spec))
    for name in recorded.keys() & own_steps.keys():
        if recorded[name] != own_steps[name]:
            raise source.refusal(
                f"was recorded with {name} {recorded[name]}, not {own_steps[name]}."
            )


def _sorted(names: Any) -> Any:
    return dict(sorted(names.items())) if isinstance(names, dict) else names


def _step_lengths(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide how much time passes in one step."""
    game = preprocessing.get("atari")
    found = {
        "data.action_repeat": preprocessing.get("action_repeat"),
        "data.atari.frame_skip": game.get("frame_skip") if isinstance(game, dict) else None,
    }
    return {name: value for name, value in found.items() if value is not None}


class ValueCheck:
    """Brings rows into the shapes and types of a spec, and refuses the first wrong value."""

    def __init__(self, source: DatasetSource, spec: EnvSpec) -> None:
        self._source, self._spec = source, spec
        self._observed = Layout(spec.observation_space).leaves
        self._whole = holds_stacks(source, spec) or spec.frame_stack == 1
        self._resolution = Resolution(
            self._observed if spec.is_strict else (), f"data.dataset: {source.path}"
        )
        self._acted = Layout(spec.action_space).leaves
        self._choices = action_choices(spec.action_space)
        self._mask = ObservedMask(spec.observation_space, spec.action_space, spec.frame_stack)

    def __call__(self, rows: Rows) -> Rows:
        """The rows. Single frames that are to be stacked come as stacks of one."""
        self._place = rows.place
        obs = self._observations(rows.obs, "observation")
        action = {leaf.name: self._action(leaf, rows.action[leaf.name]) for leaf in self._acted}
        self._refuse(rows.reward, ~_is_finite(rows.reward), "the reward", "it must be finite")
        next_obs = self._observations(rows.next_obs, "next observation")
        for leaf in self._observed:
            ends = (
                one[leaf.name].reshape(obs[leaf.name].shape) for one in (rows.obs, rows.next_obs)
            )
            self._resolution.compare(leaf, *ends)
        if self._spec.masked:  # where a game is over, nothing may be legal
            next_obs[MASK] = next_obs[MASK] | ~next_obs[MASK].any(1, keepdims=True)
        return rows._replace(obs=obs, action=action, next_obs=next_obs)

    def require_legal(self, action: np.ndarray, masks: np.ndarray) -> None:
        """`action` is `[step, size]` as the network gives it, with the discrete parts last."""
        chosen = action[:, -len(self._choices) :].astype(int)
        legal = np.take_along_axis(masks, chosen + np.cumsum([0, *self._choices[:-1]]), 1)
        self._refuse(chosen, ~legal, "the action's index", "its mask says that it is illegal")

    def _observations(self, given: Leaves, what: str) -> Leaves:
        found = {}
        for leaf in self._observed:
            shape = leaf.shape if self._whole else (1, *leaf.shape[1:])
            found[leaf.name] = self._typed(leaf, self._shaped(given[leaf.name], shape), what)
        if self._spec.masked:
            count, size = len(self._place), sum(self._choices)
            if self._spec.mask_in_obs:
                found[MASK] = self._mask.read(found)
            else:
                masks = given.get(MASK, np.ones((count, size)))
                found[MASK] = self._shaped(masks, (size,), "action mask") != 0
        return found

    def _action(self, leaf: Leaf, values: np.ndarray) -> np.ndarray:
        values = self._shaped(values, leaf.shape, "action")
        typed = self._typed(leaf, values, "action")
        if not isinstance(space := leaf.space, spaces.Box):
            return typed
        low, high = space.low.astype(float), space.high.astype(float)
        outside = (values < low - _ROUNDING * abs(low)) | (values > high + _ROUNDING * abs(high))
        reason = (
            f"it is out of the bounds of {shortened(space)}. Clip what was logged, as was applied"
        )
        self._refuse(values, outside, _named("action", leaf), reason, leaf.name)
        return values.clip(low, high)

    def _shaped(
        self, values: np.ndarray, shape: tuple[int, ...], what: str = "observation"
    ) -> np.ndarray:
        if _axes(values.shape[1:]) != _axes(shape):
            raise self._source.refusal(
                f"episode {self._place[0, 0]}: each {what} must have the shape {shape}, "
                f"not {values.shape[1:]}."
            )
        return values.reshape(len(values), *shape)

    def _typed(self, leaf: Leaf, values: np.ndarray, what: str) -> np.ndarray:
        space, name = leaf.space, _named(what, leaf)
        if values.dtype.kind == "f":
            self._refuse(values, ~_is_finite(values), name, "it must be finite", leaf.name)
        with np.errstate(invalid="ignore"):
            typed = values.astype(leaf.dtype, copy=False)
        if np.dtype(space.dtype).kind != "f":
            wrong = typed != values
            if not isinstance(space, spaces.Box):
                low, high = value_range(space)
                frames = slice(-1, None) if typed.shape[1:] != leaf.shape else ...
                wrong |= (typed < low[frames]) | (typed > high[frames])
            self._refuse(values, wrong, name, f"it is not in {shortened(space)}", leaf.name)
        return typed

    def _refuse(
        self, values: np.ndarray, wrong: np.ndarray, what: str, reason: str, leaf: str = ""
    ) -> None:
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0])
            cause = f"holds {str(values[index]).replace('nan', 'NaN')}, but {reason}."
            raise self._source.refusal_at(self._place[index[0]], what, (leaf, *index[1:]), cause)


def _is_alike(own: Any, wanted: Any, bounds: bool) -> bool:
    if isinstance(wanted, spaces.Box) and not bounds:  # as a stack of categories is, too
        return own.dtype == np.uint8 or not is_image(wanted)
    if isinstance(own, spaces.Box) != isinstance(wanted, spaces.Box):
        return False
    ends = zip(value_range(own), value_range(wanted), strict=True)
    return all(np.allclose(np.ravel(a), np.ravel(b)[-np.size(a) :]) for a, b in ends)


def _is_finite(values: np.ndarray) -> np.ndarray:
    """In float32, which is how the values are kept."""
    return np.abs(values) <= np.finfo(np.float32).max


def _axes(shape: tuple[int, ...]) -> list[int]:
    """Axes of length 1 change no value."""
    return [size for size in shape if size != 1]


def _named(what: str, leaf: Leaf) -> str:
    return f"the {what} {leaf.name!r}" if leaf.path else f"the {what}"
