"""The global random generators of a worker, kept apart for each of its environments."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def seed_globals(entropy: Sequence[int], torch_only: bool = False) -> None:
    """Seed Python's and NumPy's generators, and torch's if an environment has imported it."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    if not torch_only:
        random.seed(seed)
        np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def global_states() -> dict[str, Any]:
    """The generators' states, in a form that a checkpoint can hold."""
    states: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
    return states


def restore_globals(states: dict[str, Any]) -> None:
    """Undo `global_states`."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if "torch" in states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(states["torch"]))


class GlobalStreams:
    """Gives each environment the generators as it left them, as if it had the process alone."""

    def __init__(self) -> None:
        self._user: int | None = None
        self._waiting: dict[int, dict[str, Any]] = {}

    def hand_to(self, index: int) -> None:
        """Put the last environment's states aside, and bring back those of this one."""
        if index != self._user:
            if self._user is not None:
                self._waiting[self._user] = global_states()
            if index in self._waiting:
                restore_globals(self._waiting[index])
            self._user = index
