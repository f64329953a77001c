"""From stored steps to transitions: frame stacks, n-step returns, and changes to what was stored.

Every function takes a vector of slots on the storage's device.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from lightning_rl.data.replay.records import Window
from lightning_rl.data.replay.storage import Storage, take
from lightning_rl.functional import n_step_returns


class Transform:
    """Changes sampled steps before their n-step returns are summed, as hindsight replay does.

    A column that it makes with `storage.new_column` is not saved. Fill it in `added`, which also
    sees all the rows of a restored replay.
    """

    def attach(self, storage: Storage) -> None:
        """Called once, with the empty storage."""
        self.storage = storage

    def added(self, rows: range) -> None:
        """Called with the rows that the storage has just taken in."""

    def __call__(self, window: Window, rng: np.random.Generator) -> Window:
        """Return the window with other rewards, terminations or observations."""
        raise NotImplementedError


def observations(storage: Storage, slots: Tensor, names: Collection[str] = ()) -> dict[str, Tensor]:
    """The observations at which the steps' actions were chosen: all leaves, or those named."""
    return _stacks(storage, slots, slots, names or storage.frames)


def next_observations(
    storage: Storage, slots: Tensor, names: Collection[str] = ()
) -> dict[str, Tensor]:
    """The true observations that followed the steps, also where an episode ended."""
    following = storage.shifted(slots, 1)
    obs = _stacks(storage, following, slots, names or storage.frames, later=1)
    newest = {name: x.select(1, -1) if name in storage.stacked else x for name, x in obs.items()}
    ended = storage.columns["age"].take(following).logical_not()
    if not _reads_only_ends(storage):
        for name, x in newest.items():
            final = storage.finals.at(name, following)
            x.copy_(torch.where(ended.view(-1, *[1] * (x.ndim - 1)), final, x))
    elif (ends := ended.nonzero().view(-1)).numel():
        for name, x in newest.items():
            x.index_copy_(0, ends, storage.finals.at(name, following.take(ends)))
    return obs


def episode_ended(storage: Storage, slots: Tensor) -> Tensor:
    """True for a step that was the last of its episode. `slots` may have any shape."""
    return storage.columns["age"].take(storage.shifted(slots, 1)).logical_not()


def n_step_window(storage: Storage, slots: Tensor, steps: int) -> Window:
    """The steps at `slots`, each with the `steps - 1` that follow it."""
    slots = slots.unsqueeze(1)
    if steps > 1:
        slots = storage.shifted(slots, torch.arange(steps, device=slots.device))
    columns = storage.columns
    return Window(slots, columns["reward"].take(slots), columns["terminated"].take(slots), {})


def n_step_sum(storage: Storage, window: Window, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's discounted reward, the discount of what follows, and its last step's slot."""
    slots, reward, terminated, _ = window
    if slots.shape[1] == 1:
        discount = torch.full_like(reward, gamma).masked_fill_(terminated, 0)
        return reward.view(-1), discount.view(-1), slots.view(-1)
    newest = slots // storage.envs == (storage.head - 1) % storage.length
    last = episode_ended(storage, slots) | newest
    # In double precision, the order in which a device adds does not show in the result.
    total, discount, position = n_step_returns(reward.double(), terminated, last, gamma)
    return total.float(), discount.float(), slots.gather(1, position.unsqueeze(1)).view(-1)


def _stacks(
    storage: Storage, newest: Tensor, slots: Tensor, names: Collection[str], later: int = 0
) -> dict[str, Tensor]:
    """The observations that end on the frames at `newest`, which lie `later` steps after `slots`.

    A stack that would reach back past the start of its episode repeats the first frame.
    """
    if not storage.stacked:
        return {name: take(storage.frames[name], newest) for name in names}
    offsets = torch.arange(later + 1 - storage.depth, later + 1, device=slots.device)
    slots = slots.unsqueeze(1)
    stacks = storage.shifted(slots, torch.maximum(offsets, -storage.columns["age"].take(slots)))
    return {
        name: take(storage.frames[name], stacks.view(-1)).unflatten(0, stacks.shape)
        if name in storage.stacked
        else take(storage.frames[name], newest)
        for name in names
    }


def _reads_only_ends(storage: Storage) -> bool:
    """Finding the few episode ends saves a CPU from copying frames, but makes a GPU wait."""
    return storage.device.type == "cpu"
