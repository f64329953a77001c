"""A tuning file: what is fixed, and what is searched."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_rl.config.merging import Assignment
from lightning_rl.errors import InputError
from lightning_rl.studies.plan import Cell, assignments_in, base_settings, checked_seeds, mapping
from lightning_rl.validation import Count, Mode, Number, checked, completed, record_from

_RETURN = "eval/mean_reward"


class _Range(NamedTuple):
    low: Number
    high: Number
    log: bool = False
    type: Literal["int", "float"] | None = None


class SearchSpace:
    """A list is a set of choices. A range is whole if both its ends are, unless `type` says."""

    def __init__(self, config: Mapping[str, Any], path: Path) -> None:
        keys = {"base": None, "seeds": [0], "set": None, "trials": None, "search": None}
        fields = completed("tune", config, {**keys, "metric": _RETURN, "mode": "max"})
        self.metric = str(fields["metric"])
        self.mode = checked("mode", fields["mode"], Mode)
        self.path = path
        self.trials = checked("trials", fields["trials"], Count)
        self.seeds = checked_seeds(fields["seeds"])
        self.fixed = base_settings(fields["base"], path)
        self.fixed += assignments_in(mapping("set", fields["set"]), path)
        if (self.metric, self.mode) != (_RETURN, "max"):
            # Each trial then keeps its best policy by it, and stops at once if it is never logged.
            goal = {"trainer.monitor": {"metric": self.metric, "mode": self.mode}}
            self.fixed += assignments_in(goal, path)
        search = mapping("search", fields["search"])
        if not search:
            raise InputError("search: names no setting. Give one, as in model.gamma: [0.9, 0.99].")
        self.axes = {key: _axis(f"search.{key}", value) for key, value in search.items()}

    def extremes(self) -> list[dict[str, Any]]:
        """Points that hold every choice and every end of a range, one setting at a time."""
        values = {
            k: a if isinstance(a, list) else [a["low"], a["high"]] for k, a in self.axes.items()
        }
        first = {key: options[0] for key, options in values.items()}
        return [first, *({**first, k: v} for k, options in values.items() for v in options[1:])]

    def suggest(self, trial: Any) -> dict[str, Any]:
        """The settings of an Optuna trial. A trial that has them already gives the same again."""
        point = {}
        for key, axis in self.axes.items():
            if isinstance(axis, list):  # Optuna stores scalars, so each choice goes as its JSON
                point[key] = json.loads(trial.suggest_categorical(key, list(map(json.dumps, axis))))
            else:
                draw = trial.suggest_int if axis["type"] == "int" else trial.suggest_float
                point[key] = draw(key, axis["low"], axis["high"], log=axis["log"])
        return point

    def point_of(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a finished trial's parameters stand for."""
        return {
            k: json.loads(v) if isinstance(self.axes[k], list) else v for k, v in parameters.items()
        }

    def settings(self, point: Mapping[str, Any]) -> tuple[Assignment, ...]:
        """The fixed settings, with one point over them."""
        return (*self.fixed, *assignments_in(point, self.path))

    def cells(self, number: int, point: Mapping[str, Any]) -> list[Cell]:
        """One trial's runs."""
        name, shared = f"trial_{number}", self.settings(point)
        return [Cell(Path(name, f"seed_{seed}"), name, shared, seed) for seed in self.seeds]

    def identity(self) -> str:
        """What must stay the same for old trials to be compared with new ones."""
        fixed = {one.key: one.value for one in self.fixed}
        return json.dumps([fixed, self.seeds, self.axes], sort_keys=True)


def _axis(name: str, value: Any) -> Any:
    if isinstance(value, list) and value:
        return value
    low, high, log, kind = record_from(name, value, _Range)
    if low >= high or (log and low <= 0):
        raise InputError(f"{name}: needs low below high, and above 0 on a log scale.")
    whole = all(isinstance(value[end], int) for end in ("low", "high"))
    if whole and kind is None and (low, high) == (0, 1):
        raise InputError(
            f"{name}: could be the two whole numbers or all between. Write 0.0 and 1.0, or [0, 1]."
        )
    kind = kind or ("int" if whole else "float")
    return {"low": value["low"], "high": value["high"], "log": log, "type": kind}
