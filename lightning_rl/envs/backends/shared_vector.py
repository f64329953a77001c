"""One vector that serves training and evaluation, each with its own values of attributes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.step import Vector


class Lending:
    """Remembers what evaluation is to see of each attribute that training has set."""

    def __init__(self, vector: Vector) -> None:
        self._vector = vector
        self._theirs: dict[str, Any] = {}

    def note(self, name: str) -> None:
        """Call it before either of the two sets the attribute."""
        if name not in self._theirs and self._vector.ask(Request("has", name), True)[0]:
            self._theirs[name] = self._vector.ask(Request("get", name), True)[0]

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Evaluation's values hold in the block, and what is set there stays its own."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, value in self._theirs.items():
            self._theirs[name] = self._vector.ask(Request("get", name), True)[0]
            self._vector.ask(Request("set", name, (value,)), False)
