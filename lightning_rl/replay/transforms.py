"""From stored steps to transitions: frame stacks, n-step returns, and changes to what was stored.

Slots are a tensor or a NumPy array. Results are tensors on the storage's device.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from lightning_rl.experience.rollout import Rollout
from lightning_rl.functional import n_step_returns
from lightning_rl.replay.records import Window
from lightning_rl.replay.storage import Storage
from lightning_rl.transfers import Array, as_tensor, take, where


class Transform:
    """Changes sampled steps before their n-step returns are summed, as hindsight replay does.

    A column that it makes with `storage.new_column` is not saved. Fill it in `added`, which also
    sees all the rows of a restored replay.
    """

    def attach(self, storage: Storage) -> None:
        """Called once, with the empty storage."""
        self.storage = storage

    def check(self, steps: Rollout) -> None:
        """Called with steps that are about to be stored for the first time. It may refuse them."""

    def added(self, rows: range) -> None:
        """Called with the rows that the storage has just taken in."""

    def __call__(self, window: Window, rng: np.random.Generator) -> Window:
        """Return the window with other rewards, terminations or observations."""
        raise NotImplementedError


def observations(storage: Storage, slots: Array, names: Collection[str] = ()) -> dict[str, Tensor]:
    """The observations at which the steps' actions were chosen: all leaves, or those named."""
    slots = storage.array(slots)
    return _tensors(_stacks(storage, slots, slots, names or storage.frames))


def next_observations(
    storage: Storage, slots: Array, names: Collection[str] = ()
) -> dict[str, Tensor]:
    """The true observations that followed the steps, also where an episode ended."""
    slots = storage.array(slots)
    following = storage.shifted(slots, 1)
    obs = _stacks(storage, following, slots, names or storage.frames, later=1)
    newest = {name: x[:, -1] if name in storage.stacked else x for name, x in obs.items()}
    ended = take(storage.columns["age"], following) == 0
    if not storage.place.in_numpy:  # a GPU would have to wait for the number of episode ends
        for name, x in newest.items():
            final = storage.finals.at(name, following)
            x.copy_(torch.where(ended.view(-1, *[1] * (x.ndim - 1)), final, x))
    elif len(ends := ended.nonzero()[0]):
        for name, x in newest.items():
            x[ends] = storage.finals.at(name, following[ends])
    return _tensors(obs)


def step_values(storage: Storage, name: str, slots: Array) -> Tensor:
    """The steps' values in one of the storage's `columns`."""
    return as_tensor(take(storage.columns[name], storage.array(slots)))


def episode_ended(storage: Storage, slots: Array) -> Tensor:
    """True for a step that was the last of its episode."""
    return as_tensor(take(storage.columns["age"], storage.shifted(storage.array(slots), 1)) == 0)


def is_last(storage: Storage, slots: Tensor) -> Tensor:
    """True for a step that no other of its episode follows: for good, or for now."""
    newest = as_tensor(storage.array(slots) // storage.envs == storage.array(storage.newest))
    return episode_ended(storage, slots) | newest


def one_step_returns(storage: Storage, slots: Array, gamma: float) -> tuple[Tensor, Tensor]:
    """The steps' rewards, and the discounts of what follows, in fewer operations than a window."""
    goes_on = ~take(storage.columns["terminated"], storage.array(slots))
    return _charged(storage, slots, step_values(storage, "reward", slots)), as_tensor(
        goes_on
    ) * gamma


def n_step_window(storage: Storage, slots: Array, steps: int) -> Window:
    """The steps at `slots`, each with the `steps - 1` that follow it."""
    slots = storage.shifted(storage.array(slots)[:, None], storage.place.arange(0, steps))
    reward, terminated = (step_values(storage, name, slots) for name in ("reward", "terminated"))
    return Window(as_tensor(slots), reward, terminated, {})


def n_step_sum(storage: Storage, window: Window, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's discounted reward, the discount of what follows, and its last step's slot."""
    slots, reward, terminated, *_ = window
    last, reward = is_last(storage, slots), _charged(storage, slots, reward)
    # In double precision, the order in which a device adds does not show in the result.
    total, discount, position = n_step_returns(reward.double(), terminated, last, gamma)
    return total.float(), discount.float(), slots.gather(1, position.unsqueeze(1)).view(-1)


def _charged(storage: Storage, slots: Array, reward: Tensor) -> Tensor:
    if storage.prices is None:
        return reward
    return reward - (step_values(storage, "cost", slots) * storage.prices.to(reward)).sum(-1)


def _stacks(
    storage: Storage, newest: Array, slots: Array, names: Collection[str], later: int = 0
) -> dict[str, Array]:
    """The observations that end on the frames at `newest`, which lie `later` steps after `slots`.

    A stack that would reach back past the start of its episode is padded.
    """
    stacks = newest
    if storage.stacked:
        offsets = storage.place.arange(later + 1 - storage.depth, later + 1)
        age = take(storage.columns["age"], slots[:, None])
        stacks = storage.shifted(slots[:, None], (offsets + age).clip(0) - age)
    found = {
        name: take(storage.frames[name], stacks if name in storage.stacked else newest)
        for name in names
    }
    for name in storage.padding.keys() & found.keys():
        early = (offsets + age < 0).reshape(*stacks.shape, *[1] * storage.padding[name].ndim)
        found[name] = where(early, storage.padding[name], found[name])
    return found


def _tensors(leaves: dict[str, Array]) -> dict[str, Tensor]:
    return {name: as_tensor(x) for name, x in leaves.items()}
