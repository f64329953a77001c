"""Reading, setting and calling the attributes of a run's environments."""

import contextlib
from collections.abc import Collection
from typing import Any

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.environments import Environments
from lightning_rl.errors import InputError
from lightning_rl.experience.curriculum import Curriculum


class EnvAccess:
    """The part of the data module that callbacks use, and that a resume sets again."""

    envs: Environments | None
    eval_envs: Environments | None
    scenario_envs: dict[str, Environments]
    curriculum: Curriculum
    _last_assignments: dict[str, dict[str, Any]]

    def call(self, name: str, /, *args: Any, evaluation: bool = False, **kwargs: Any) -> list[Any]:
        """Call a method of every training environment of this rank, and list the results.

        It is looked up through the wrappers, and runs in the workers if there are any. A vector
        that is one object gives one result. With `evaluation`, the evaluation environments are
        called instead, and then those of each scenario.
        """
        return self._ask(Request("call", name, args, kwargs), evaluation)

    def get_attr(self, name: str, evaluation: bool = False) -> list[Any]:
        """An attribute of every environment, as in `call`. Dots lead into it: `cfg.mass`."""
        return self._ask(Request("get", name), evaluation)

    def set_attr(self, name: str, value: Any, evaluation: bool = False) -> None:
        """Set an attribute of every environment, as in `call`. A resumed run sets it again."""
        if name in self.curriculum.schedules and not evaluation:
            raise InputError(f"set_attr: data.curriculum already sets {name!r}. Use one of them.")
        self._require_unshared(name, "set_attr")
        self._ask(Request("set", name, (value,)), evaluation)

    def assignments(self) -> dict[str, dict[str, Any]]:
        """The attributes that have been set, in each set of environments."""
        found = {role: envs.assignments() for role, envs in self._opened().items()}
        if self.envs is not None and self.eval_envs is self.envs:
            found["eval"] = self.envs.assigned_when_lent
        return found or self._last_assignments

    def assign_again(self, saved: dict[str, dict[str, Any]], dropped: Collection[str]) -> None:
        """Undo `assignments`, but for the attributes that an earlier curriculum set."""
        for role, envs in self._opened().items():
            for name, value in saved.get(role, {}).items():
                if name not in dropped or name in self.curriculum.schedules:
                    envs.ask(Request("restore", name, (value,)))
        if self.envs is not None and self.eval_envs is self.envs:
            with self.envs.lent():
                for name, value in saved.get("eval", {}).items():
                    self.envs.ask(Request("restore", name, (value,)))

    def _opened(self) -> dict[str, Environments]:
        found = {
            "train": self.envs,
            "eval": None if self.eval_envs is self.envs else self.eval_envs,
        }
        found |= {f"eval/{name}": envs for name, envs in self.scenario_envs.items()}
        return {role: envs for role, envs in found.items() if envs is not None}

    def _ask(self, request: Request, evaluation: bool) -> list[Any]:
        asked = [self.eval_envs, *self.scenario_envs.values()] if evaluation else [self.envs]
        if asked[0] is None:
            kind = "evaluation" if evaluation else "training"
            raise InputError(
                f"{request.name}: there are no {kind} environments now. They exist during a run, "
                "so reach them from a callback."
            )
        borrows = evaluation and asked[0] is self.envs and not asked[0].is_lent
        with asked[0].lent() if borrows else contextlib.nullcontext():
            return [found for envs in asked if envs is not None for found in envs.ask(request)]

    def _require_unshared(self, name: str, setting: str) -> None:
        """Refuse to set what a training and an evaluation environment hold in common."""
        owners = [id(envs.owner_of(name) or envs) for envs in self._opened().values()]
        if len(set(owners)) < len(owners):
            raise InputError(
                f"{setting}: training and evaluation share the object that holds {name!r}, so "
                "setting it would change both. Have each environment copy it in __init__, or "
                "pass it through data.env_kwargs."
            )
