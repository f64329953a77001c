"""What every kind of dataset file offers."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError


class Rows(NamedTuple):
    """Consecutive steps as a file holds them, not yet checked. Each array is `[step, ...]`.

    Attributes:
        obs: By leaf, with the legal actions under `MASK` if the file has them.
        action: By leaf, in the environment's own units.
        next_obs: What followed each step, also where an episode ended.
        done: True for the last step of an episode.
        place: `[step, 2]`: the number of each step's episode and its own, for messages.
        cost: `[step, cost]`, if the source has `costs`.
    """

    obs: Leaves
    action: Leaves
    reward: np.ndarray
    next_obs: Leaves
    terminated: np.ndarray
    done: np.ndarray
    place: np.ndarray
    cost: np.ndarray | None = None


class DatasetSource:
    """A dataset on disk.

    Attributes:
        steps: How many it holds.
        missing: Those of the columns beyond observations and actions that it lacks.
        reading_bytes: The memory that reading it takes for a while.
        preprocessing: The `data` settings that it was recorded with, where they are known.
        env_id: The id of the environment that it was recorded in, where that is known.
        declares_spaces: False where `spaces` can only infer them from the values.
        action_bounds: `[2, size]`, if the user has stated them.
        costs: Those of the wanted keys of `info` that it holds.
        remarks: What reading it has shown, for the user.
    """

    steps: int
    missing: tuple[str, ...] = ()
    reading_bytes = 0
    preprocessing: dict[str, Any] | None = None
    env_id: str | None = None
    declares_spaces = True
    action_bounds: np.ndarray | None = None
    costs: Sequence[str] = ()
    remarks = ""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def column_names(self) -> dict[str, Any] | None:
        """Those of its observations and its actions, if it is a table."""
        return None

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """Those of its observations and its actions."""
        raise NotImplementedError

    def shapes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        """The shape of one step of each leaf, of the observations and of the actions."""
        raise NotImplementedError

    def keep(self, names: Collection[str]) -> None:
        """Leave aside every part of its observations but those with these dotted keys."""
        raise NotImplementedError

    def has_masks(self) -> bool:
        """Whether it holds the legal actions."""
        raise NotImplementedError

    def rows(self, needs_ends: bool) -> Iterator[Rows]:
        """All its steps, in order. With `needs_ends`, refuse it if no episode ends."""
        raise NotImplementedError

    def require_all_columns(self, algorithm: str) -> None:
        """Refuse a dataset that holds only what cloning needs."""
        if self.missing:
            raise self.refusal(f"has no `{'`, `'.join(self.missing)}`, which {algorithm} needs.")

    def refusal(self, cause: str) -> InputError:
        """An error that names the setting and the file."""
        return InputError(f"data.dataset: {self.path}: {cause}")

    def refusal_at(
        self, place: np.ndarray, what: str, entry: tuple[Any, ...], cause: str
    ) -> InputError:
        """That of one value. `entry` is its leaf's name, and then its index in the leaf."""
        return self.refusal(f"episode {place[0]}, step {place[1]}: {what} {cause}")

    def no_ends(self) -> InputError:
        """The refusal of a dataset whose flags are all false."""
        return self.refusal(
            "episode 0 never ends: terminations and truncations are false in every row. Mark the "
            "last step of each episode: as terminated if no reward can follow, else as truncated."
        )
