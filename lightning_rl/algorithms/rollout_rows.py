"""What the feeds without a replay share: a rollout's rows, and the checks of their number."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.feed import SEQUENCE_LENGTH, Feed
from lightning_rl.algorithms.footprint import Footprint
from lightning_rl.algorithms.rollout_memory import Blocks, Recalled, recall
from lightning_rl.datasets import DatasetSource
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.limits import Need
from lightning_rl.policy.remembering import History, Inputs, Remembering
from lightning_rl.transfers import is_host, selected_rows, upload

Columns = dict[str, Tensor]
_IMAGES_AT_ONCE = 256
_ROWS_AT_ONCE = 4096


class RolloutRows(Feed):
    """Learns from each rollout, and then drops it. A row is a step of the flat `[time, env]`."""

    model: Algorithm

    def valid_rows(self, rollout: Rollout) -> np.ndarray:
        """Every row once. A step that was spent on an autoreset becomes a random valid one."""
        valid = rollout.valid.ravel()
        if rollout.game_steps:  # many are no moves. A few repeats keep the shapes few.
            rows, size = np.flatnonzero(valid), self.model.batch_size or math.ceil(valid.size / 4)
            return np.append(rows, self.model.rng.choice(rows, -len(rows) % size))
        rows = np.arange(valid.size)
        if not valid.all() and valid.any():
            rows[~valid] = self.model.rng.choice(rows[valid], (~valid).sum())
        return rows

    def shuffled(self, rollout: Rollout) -> Iterator[np.ndarray]:
        """One epoch: the rows of each minibatch. With a memory, they are whole sequences."""
        size, rng = self.model.batch_size, self.model.rng
        if self.model.policy.memory is not None:
            return self.blocks(*rollout.valid.shape).shuffled(
                rollout.valid, size, rng, not rollout.game_steps
            )
        order = rng.permutation(self.valid_rows(rollout))
        return (order[first : first + size] for first in range(0, len(order), size))

    def blocks(self, steps: int, envs: int) -> Blocks:
        """How a rollout is cut into sequences."""
        longest = self.model.sequence_length or SEQUENCE_LENGTH
        return Blocks.even(steps, envs, min(longest, self.model.batch_size or longest))

    def located(self, rows: np.ndarray, steps: Experience) -> tuple[Tensor, ...]:
        """A minibatch's rows for `inputs`: on the device, and with a memory in their blocks."""
        found: tuple[np.ndarray, ...] = ()
        if steps.state is not None:
            blocks, is_whole = self.blocks(*steps.reward.shape), not self.model.batch_size
            found = blocks.around(
                rows, blocks.each * blocks.envs if is_whole else len(rows) // blocks.length
            )
        return tuple(upload(x, self.model.device) for x in (rows, *found))

    def inputs(self, obs: Columns, past: Any, located: Sequence[Tensor]) -> tuple[Inputs, Any]:
        """A minibatch's observations as an encoder takes them, and its masks."""
        obs, preprocessor = flatten(obs), self.model.policy.preprocessor
        mask = obs[MASK][located[0]] if MASK in obs else None
        if past is None:
            return preprocessor({name: x[located[0]] for name, x in obs.items()}), mask
        (_, numbers, grid, places), (previous, start, *states) = located, past
        steps = preprocessor({name: x[grid.flatten()] for name, x in obs.items()})
        before = tuple(state[numbers] for state in states)
        return History(steps, previous[grid], places, start[grid], before), mask

    @torch.no_grad()
    def recall(self, steps: Experience) -> tuple[list[Recalled], tuple[Tensor, ...]]:
        """Run the actor's memory over a rollout, and the critic's. Also gives `inputs` its past."""
        model, actor, critic = self.model, self.model.policy.memory, self.model.own_critic_encoder
        assert actor is not None and steps.state is not None
        own, blocks = actor.memory.state_size, self.blocks(*steps.reward.shape)
        taken = model.policy.actions.taken(steps.action)[..., : actor.action_size]
        previous = torch.cat([steps.state[None, :, own:], taken * ~steps.done[..., None]])
        features, state = self._encoded(actor, steps), steps.state[:, :own]
        found = [recall(actor, features, (previous, taken), steps, state, blocks)]
        if isinstance(critic, Remembering):
            if critic.encoder is not actor.encoder:
                features = self._encoded(critic, steps)
            state = state.new_zeros(blocks.envs, critic.memory.state_size)
            state = (
                state if model.critic_state is None else upload(model.critic_state, state.device)
            )
            found.append(recall(critic, features, (previous, taken), steps, state, blocks))
            model.critic_state = found[1].last
        return found, (previous.flatten(0, 1), steps.start.flatten(), *(x.states for x in found))

    def _encoded(self, memory: Remembering, steps: Experience) -> tuple[Tensor, Tensor]:
        """What a memory reads of the observations, and of the final ones that have a value."""

        def encoded(obs: Columns) -> Tensor:
            preprocessor = self.model.policy.preprocessor
            return joined([memory.encoder(preprocessor(x)).float() for _, x in self.pieces(obs)])

        features = encoded(flatten(steps.obs)).unflatten(0, steps.start.shape)
        final = torch.zeros_like(features[1:])
        if (rows := selected_rows(steps.truncated.flatten())) is not None:
            final.flatten(0, 1)[rows] = encoded(
                {n: x[rows] for n, x in flatten(steps.final_obs).items()}
            )
        return features, final

    def needed_rows(self, steps: Experience) -> Tensor | slice:
        """Those of the flat `[time + 1, env]` observations that belong to a valid step."""
        if not isinstance(selected_rows(~steps.valid), Tensor) or not steps.valid.any():
            return slice(None)
        return torch.cat([steps.valid, steps.valid[-1:]]).flatten()

    def pieces(self, obs: Columns) -> list[tuple[slice, Columns]]:
        """Rows in runs whose activations fit in memory, and on a CPU in its cache."""
        count = len(next(iter(obs.values())))
        size = _ROWS_AT_ONCE if is_host(self.model.device) else count
        size = _IMAGES_AT_ONCE if self.model.policy.preprocessor.images else size
        if count <= size:
            return [(slice(None), obs)]
        runs = [slice(first, first + size) for first in range(0, count, size)]
        return [(rows, {name: x[rows] for name, x in obs.items()}) for rows in runs]

    def check_dataset(self, source: DatasetSource | None) -> None:
        if source is not None:
            raise InputError(
                f"data.dataset: {type(self.model).__name__} learns only from its own rollouts. "
                "Clone the dataset with --model BC, and start from that run with --init_from."
            )

    def check_batches(self, obs: Leaves) -> None:
        size, steps = self.model.batch_size, self.model.steps_per_rollout
        self.require_sequences_fit(steps, "model.n_steps")
        self.require_sequences_fit(size or steps, "model.batch_size")
        if size > (steps := steps * len(next(iter(obs.values())))):
            raise InputError(
                f"model.batch_size: a minibatch of {size} is larger than the rollout of "
                f"{steps} (model.n_steps times data.num_envs). Lower it, or raise one of those."
            )

    def memory_needs(self, footprint: Footprint, obs: Leaves, from_tensors: bool) -> list[Need]:
        return [footprint.on_policy(self.model.steps_per_rollout, self.model.batch_size, obs)]

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        rows = steps_per_batch / ranks
        each = self.model.n_epochs * math.ceil(rows / (self.model.batch_size or rows))
        return steps / steps_per_batch * each


def flatten(columns: Columns) -> Columns:
    """Merge the `[time, env]` axes."""
    return {name: x.flatten(0, 1) for name, x in columns.items()}


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """The results of `pieces` as one tensor."""
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))


def spread(values: Tensor, rows: Tensor | slice) -> Tensor:
    """The `[row]` results of the `needed_rows` in their places, with zeros between them."""
    return (
        values
        if isinstance(rows, slice)
        else values.new_zeros(len(rows)).masked_scatter(rows, values)
    )
