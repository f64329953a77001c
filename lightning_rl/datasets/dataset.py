"""A dataset in memory. It is a replay that is filled once."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.datasets.compatibility import ValueCheck, holds_stacks
from lightning_rl.datasets.source import DatasetSource, Rows
from lightning_rl.envs.spaces import MASK, Layout, nest
from lightning_rl.envs.spec import EnvSpec, shortened
from lightning_rl.errors import notice
from lightning_rl.experience.constraints import Constraints
from lightning_rl.experience.rollout import Rollout
from lightning_rl.policy.policy import Policy
from lightning_rl.policy.remembering import Inputs
from lightning_rl.progress import progress_bar
from lightning_rl.replay import Replay, Sample, SequenceShape, Transform
from lightning_rl.replay.transforms import observations, step_values
from lightning_rl.transfers import download, upload

_BYTES_AT_ONCE = 2**22
_FEW_EPISODES = 10
_STRETCHES = 20


class LoggedSteps(NamedTuple):
    """The argument of an offline `update`.

    Attributes:
        obs: Ready for the encoder: normalized, scaled and augmented. With a memory, a `History`.
        action: `[batch, size]`: from -1 to 1, or the index of a discrete action.
        reward: `[batch]`.
        discount: `[batch]`, by which to weigh the value of `next_obs`. 0 after termination.
        next_obs: The true observation that followed, also where an episode ended.
        next_action: `[batch, size]`, the one that the dataset took at `next_obs`.
        continues: `[batch]`, false where the episode ended, so that `next_action` means nothing.
        mask: `[batch, choice]`, the legal actions, or None.
        actor_turn: False on the updates that `policy_delay` leaves to the critics.
    """

    obs: Inputs
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Inputs
    next_action: Tensor
    continues: Tensor
    mask: Tensor | None
    actor_turn: bool = True


class RawSteps(NamedTuple):
    """A sample of a dataset, with those fields of `LoggedSteps` that it lacks."""

    sample: Sample
    next_action: Tensor
    continues: Tensor


def stored_spec(source: DatasetSource, spec: EnvSpec) -> EnvSpec:
    """Whole stacks are stored whole, since the rows beside one need not hold its other frames."""
    if not holds_stacks(source, spec):
        return spec
    return replace(spec, preprocessing={**spec.preprocessing, "frame_stack": 1})


class Dataset:
    """All of a source's steps, checked. A step's slot in `replay` is its number in the source.

    Args:
        source: Its spaces must be known to fit the policy's.
        policy: Gives the spaces, and the units of actions.
        device: The learner's.
        gamma: The discount.
        return_steps: The n of n-step returns.
        transforms: Applied to what is sampled.
        sequences: Their shape, if a learner with a memory samples it.
        needs_ends: Whether to refuse a source in which no episode ends.
        constraints: Whose prices its samples are charged, if it holds their costs.
        speaks: Whether to show progress and notices.

    Attributes:
        checksum: Tells whether a resumed run has the same steps.
    """

    def __init__(
        self,
        source: DatasetSource,
        policy: Policy,
        device: torch.device,
        *,
        gamma: float,
        return_steps: int = 1,
        transforms: Sequence[Transform] = (),
        sequences: SequenceShape | None = None,
        needs_ends: bool = True,
        constraints: Constraints | None = None,
        speaks: bool = True,
    ) -> None:
        self._policy, spec = policy, policy.spec
        self.size, self.checksum = source.steps, 0
        self._stored = stored_spec(source, spec)
        if needs_ends and spec.masked and not (spec.mask_in_obs or source.has_masks()):
            raise source.refusal(
                "holds no action masks, so the values of illegal actions would be learned from. "
                "Record it with them, or add the columns `action_masks` and `next_action_masks`."
            )
        lacking = (
            [key for key in constraints.limits if key not in source.costs] if constraints else []
        )
        self.replay = Replay(
            self._stored,
            1,
            self.size,
            gamma=gamma,
            return_steps=return_steps,
            device=device,
            to_env=policy.actions.to_env,
            transforms=transforms,
            sequences=sequences,
            prices=constraints.prices if constraints and not lacking else None,
        )
        self._check, self._starts = ValueCheck(source, spec), True
        episodes = 0
        with progress_bar(self.size, unit=" steps", enabled=speaks, leave=False) as bar:
            for rows in source.rows(needs_ends or self._stored.frame_stack > 1 or bool(sequences)):
                self._add(self._check(rows))
                episodes = rows.place[-1, 0] + 1
                bar.update(len(rows.reward))
        self._ends = download(self.replay.storage.columns["age"][1 : self.size + 1, 0]) == 0
        said = f"Read {self.size:,} steps in {episodes:,} episode(s) from {source.path}."
        if (extra := self._ends.sum() - episodes) > 0:
            said += f" After {extra:,} of them the next row does not go on, which is a truncation."
        if spec.inferred_actions:
            said += f" Its actions are taken to lie in {shortened(spec.action_space)}."
        if lacking:
            said += (
                f" It has no column {lacking[0]}, so only new steps are charged for their costs."
            )
        if speaks:
            notice(said + source.remarks)

    def read(self, slots: np.ndarray) -> RawSteps:
        """The steps at `slots`, on the learner's device. Their observations are still raw."""
        storage, device = self.replay.storage, self.replay.device
        sample = self.replay.read(slots)
        slots = download(sample.slots)
        next_action = upload(step_values(storage, "action", slots + 1), device)
        continues = upload(~self._ends[slots], device)
        return RawSteps(sample._replace(slots=None), next_action, continues)

    def all_observations(self) -> Iterator[dict[str, Tensor]]:
        """Every raw observation, in pieces, on the learner's device."""
        storage = self.replay.storage
        size = max(1, _BYTES_AT_ONCE // (storage.bytes_per_step(self._stored) * storage.depth))
        for first in range(0, self.size, size):
            found = observations(storage, np.arange(first, min(first + size, self.size)))
            yield {name: upload(x, self.replay.device) for name, x in found.items()}

    def rewards(self) -> Rollout:
        """The rewards and the episodes' ends, as one rollout without observations."""
        reward = step_values(self.replay.storage, "reward", np.arange(self.size))[:, None]
        ends, start = self._ends[:, None], np.append(True, self._ends)[:, None]
        return Rollout({}, start, np.empty(0), reward, ends, np.ones_like(ends), {})

    def split(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The slots to train on, and about `fraction` to hold out. They are the same in any run.

        Neighbouring steps are alike, so it holds out whole episodes, or else long stretches.
        """
        slots, group = np.arange(self.size), self._ends.cumsum() - self._ends
        if group[-1] + 1 < _FEW_EPISODES:
            age = download(step_values(self.replay.storage, "age", slots))
            first = slots - age % (self.replay.sequences or (1,))[0]  # of a step's sequence
            group = np.unique(first * _STRETCHES // self.size, return_inverse=True)[1]
        groups = group[-1] + 1
        count = min(max(round(fraction * groups), fraction > 0), groups - 1)
        held_out = np.isin(group, np.random.default_rng(0).permutation(groups)[:count])
        return slots[~held_out], slots[held_out]

    def _add(self, rows: Rows) -> None:
        spec = self._policy.spec
        parts = (rows.action[name] for name in Layout(spec.action_space).spaces)
        action = self._policy.actions.from_env(nest(spec.action_space, parts))
        if spec.masked:
            self._check.require_legal(action, rows.obs[MASK])
        clips = (spec.preprocessing.get("atari") or {}).get("clip_reward")
        reward = (np.sign(rows.reward) if clips else rows.reward).astype(np.float32)
        obs = {n: np.concatenate([x, rows.next_obs[n][-1:]]) for n, x in rows.obs.items()}
        start = np.append(self._starts, rows.done)
        columns = (start, action, reward, rows.terminated)
        self.replay.add(
            Rollout(
                {name: x[:, None] for name, x in obs.items()},
                start[:, None],
                action[:, None],
                reward[:, None],
                rows.terminated[:, None],
                np.ones((len(reward), 1), bool),
                {name: x[:, None] for name, x in rows.next_obs.items()},
                None,
                None if rows.cost is None else rows.cost[:, None],
            )
        )
        self._starts = bool(rows.done[-1])
        newest = (x[:, -1] if spec.frame_stack > 1 and n != MASK else x for n, x in obs.items())
        for x in (*newest, *columns):
            self.checksum = zlib.crc32(x.tobytes(), self.checksum)
