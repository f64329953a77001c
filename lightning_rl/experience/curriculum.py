"""Attributes of the training environments that follow schedules."""

from collections.abc import Mapping
from typing import Any

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.environments import Environments
from lightning_rl.errors import InputError
from lightning_rl.optim.schedules import Schedule
from lightning_rl.validation import Number


class Curriculum:
    """The `data.curriculum` setting: a number or a schedule for each attribute's name."""

    def __init__(self, setting: Any) -> None:
        if not isinstance(setting or {}, Mapping):
            raise InputError(
                "data.curriculum: expected attributes with their schedules, such as "
                f"{{difficulty: {{start: 0, end: 1}}}}, got {setting!r}."
            )
        self.schedules = {
            str(name): Schedule(f"data.curriculum.{name}", value, Number)
            for name, value in (setting or {}).items()
        }

    def begin(self, envs: Environments) -> None:
        """Set the first values, before the first reset."""
        for name, schedule in self.schedules.items():
            try:
                if callable(envs.ask(Request("get", name), only_first=True)[0]):
                    raise InputError("It is a method. Call it from a callback.")
                envs.ask(Request("set", name, (schedule.start,)))
            except InputError as error:
                raise InputError(f"data.curriculum.{name}: {error}") from error

    def advance(self, envs: Environments, step: int) -> None:
        """Set each attribute whose value has changed."""
        for name, schedule in self.schedules.items():
            if (value := schedule.at(step)) != envs.assigned.get(name):
                envs.ask(Request("set", name, (value,)))
