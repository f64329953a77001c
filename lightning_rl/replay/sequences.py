"""Sampled steps with their past, for a learner that has a memory.

Each episode is cut into stretches of `length` steps. A drawn step brings its whole stretch, so a
sequence never leaves its episode, and needs no mask. It gives `length` rows, which go round the
stretch from the drawn step on. A short stretch is drawn less often and repeats its steps more
often, so every step is as likely in a batch as any other.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_rl.replay.records import Past, Sample, Window
from lightning_rl.replay.storage import Storage
from lightning_rl.replay.transforms import (
    is_last,
    n_step_sum,
    n_step_window,
    next_observations,
    observations,
    step_values,
)
from lightning_rl.transfers import Array, as_tensor


class SequenceShape(NamedTuple):
    """The steps that are learned from, and the most before them that only fill the memory."""

    length: int
    burn_in: int


def read_sequences(
    storage: Storage,
    drawn: Array,
    shape: SequenceShape,
    return_steps: int,
    gamma: float,
    transform: Callable[[Window], Window],
) -> Sample:
    """A sequence for each slot. `transform` gets a window for each, from its stretch's start."""
    length, span = shape.length, shape.length + return_steps - 1
    drawn = as_tensor(drawn)[:, None]
    times = torch.arange(shape.burn_in + span + 1, device=storage.device)
    age = step_values(storage, "age", drawn).long()
    stored = torch.minimum(age, (drawn // storage.envs - storage.oldest) % storage.length)
    # Places in the sequence: of the drawn step, of its stretch, and past the episode's last step.
    place = torch.minimum(age % length + shape.burn_in, stored)
    begin = (place - age % length).clamp(min=0)
    slots = storage.shifted(drawn, times - place)
    count = 1 + torch.where(is_last(storage, slots), times, len(times) - 2).amin(1, keepdim=True)
    end = torch.minimum(place - age % length + length, count)
    rows = (place - begin + times[:length]) % (end - begin)

    whole = transform(n_step_window(storage, slots.gather(1, begin)[:, 0], span))
    each = (rows[:, :, None] + times[:return_steps]).flatten(1)
    window = Window._make(
        [*(x.gather(1, each).view(-1, return_steps) for x in whole[:3]), {}, None]
    )
    reward, discount, last = n_step_sum(storage, window, gamma)
    chosen = window.slots[:, 0]
    further = ((last - chosen) % storage.slot_count // storage.envs).view_as(rows)
    places = torch.stack([begin + rows, begin + rows + further + 1], 1)

    # The final observation follows the steps. Then they repeat, as BatchNorm must see no zeros.
    slots = slots.gather(1, times % count)
    obs = observations(storage, slots.flatten())
    sequence = torch.arange(len(drawn), device=storage.device)
    for name, x in next_observations(storage, slots.gather(1, count - 1)[:, 0]).items():
        obs[name] = obs[name].unflatten(0, slots.shape)
        obs[name][sequence, count[:, 0]] = x
    replaced = {name: x[:, None] for name, x in whole.replaced.items()}
    obs = whole._replace(replaced=replaced).rewritten(obs)
    past = Past(step_values(storage, "action", slots[:, :-1]), places)
    return Sample(
        obs, step_values(storage, "action", chosen), reward, discount, {}, None, chosen, past
    )
