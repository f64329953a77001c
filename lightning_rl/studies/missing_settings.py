"""Settings that a run's files lack, because its release did not have them yet."""

import importlib
import inspect
from typing import Any

from lightning_rl.config.comparison import learning_settings
from lightning_rl.config.plain_values import ALGORITHMS, plain


def fill_missing(runs: list[dict[str, Any]]) -> None:
    """Give each run's learning settings the default of any that only other runs name.

    A new setting's default does what was done before, so such runs belong together. A user's own
    algorithm is never imported to read its defaults.
    """
    for model in {run["model"] for run in runs}:
        family = [run for run in runs if run["model"] == model]
        missing = set().union(*family) - set.intersection(*map(set, family))
        if not missing:
            continue
        arguments = _arguments(model) if model in ALGORITHMS else {}
        defaults = learning_settings(
            {"model": {"init_args": arguments}, "data": _arguments("EnvDataModule")}
        )
        for run in family:
            run.update({key: defaults[key] for key in (missing & defaults.keys()) - run.keys()})


def _arguments(name: str) -> dict[str, Any]:
    """The defaults of one of the package's classes, with those that it passes on to its bases."""
    cls = getattr(importlib.import_module("lightning_rl"), name)
    return {
        key: plain(parameter.default)
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("lightning_rl.")
        for key, parameter in inspect.signature(base.__init__).parameters.items()
        if parameter.default is not parameter.empty
    }
