"""Learning from a replay: the batch, the settings, and the feed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.feed import Feed
from lightning_rl.algorithms.footprint import Footprint
from lightning_rl.config.plain_values import plain
from lightning_rl.datasets import Dataset, DatasetSource
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.errors import InputError, RunError, notice
from lightning_rl.experience.rollout import Rollout
from lightning_rl.limits import Need
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.policy.remembering import Inputs
from lightning_rl.replay import (
    MixedSampler,
    PrioritizedSampler,
    Replay,
    ReplayFiles,
    Sample,
    Sampler,
    Transform,
    UniformSampler,
)
from lightning_rl.replay.goal_rules import GoalRules, require_goals
from lightning_rl.replay.hindsight import Hindsight, HindsightOptions
from lightning_rl.replay.samplers import priority_options
from lightning_rl.storage.chunks import MissingRowsError
from lightning_rl.transfers import Array
from lightning_rl.validation import (
    Count,
    CountOrAll,
    Fraction,
    PositiveFraction,
    Whole,
    record_from,
    validated,
)


class Transitions(NamedTuple):
    """The argument of an off-policy `update`.

    Attributes:
        obs: Ready for the encoder: normalized, scaled and augmented. With a memory, a `History`.
        action: `[batch, size]`: from -1 to 1, or the index of a discrete action.
        reward: `[batch]`, the discounted sum over `return_steps`.
        discount: `[batch]`, by which to weigh the value of `next_obs`. 0 after termination.
        next_obs: The true observation that followed, also where an episode ended.
        weight: `[batch]`, importance weights, or None without priorities.
        mask: `[batch, choice]`, the legal actions, or None.
        next_mask: Those of `next_obs`.
        actor_turn: False on the updates that `policy_delay` leaves to the critics.
    """

    obs: Inputs
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Inputs
    weight: Tensor | None = None
    mask: Tensor | None = None
    next_mask: Tensor | None = None
    actor_turn: bool = True


class OffPolicyAlgorithm(Algorithm):
    """An algorithm that a `ReplayFeed` gives `Transitions`.

    Args:
        gamma: The discount: a number or a schedule.
        buffer_size: Steps of replay on each rank.
        batch_size: Transitions in one update.
        learning_starts: Steps of uniform random actions before the first update.
        train_freq: Vector steps between rounds of updates.
        gradient_steps: Updates in a round. -1 makes one for each step collected.
        tau: How far target networks move towards the trained ones.
        return_steps: The n of n-step returns.
        prioritized: Sample by error: true, or `{alpha: 0.6, beta: 0.4}`. A number as `beta` rises
            to 1 over the run.
        random_shift: Pixels by which sampled images are moved at random.
        hindsight: Relabel goals with what was achieved: true, or `{strategy: future, goals: 4}`.
        dataset_fraction: The share of each batch that comes from `data.dataset`. By default half.
    """

    feed: "ReplayFeed"

    @validated("model.")
    def __init__(
        self,
        *,
        gamma: ScheduleLike = 0.99,
        buffer_size: Count = 1_000_000,
        batch_size: Count = 256,
        learning_starts: Whole = 1_000,
        train_freq: Count = 1,
        gradient_steps: CountOrAll = 1,
        tau: PositiveFraction = 0.005,
        return_steps: Count = 1,
        prioritized: bool | dict[str, Any] = False,
        random_shift: Whole = 0,
        hindsight: bool | dict[str, Any] = False,
        dataset_fraction: Fraction | None = None,
        **kwargs: Any,
    ) -> None:
        discount = Schedule("model.gamma", gamma, Fraction)
        super().__init__(gamma=discount.end, **kwargs)
        self.gamma_schedule, self.tau, self.return_steps = discount, tau, return_steps
        self.buffer_size, self.batch_size = buffer_size, batch_size
        self.learning_starts, self.random_shift = learning_starts, random_shift
        self.steps_per_rollout, self.gradient_steps = train_freq, gradient_steps
        self.dataset_fraction = dataset_fraction
        self.hindsight = self.priorities = None
        if hindsight not in (False, None):
            self.hindsight = record_from("model.hindsight", hindsight, HindsightOptions)
        if prioritized is not False:
            self.priorities = priority_options(prioritized)
            self.priority_beta = Schedule("model.prioritized.beta", self.priorities.beta, Fraction)
            # Spelled out, so that the length of its schedule is saved like any other.
            self._resolved["prioritized"] = plain(self.priorities._asdict())
        self.feed = ReplayFeed(self)

    @property
    def replay(self) -> Replay:
        """The stored steps of the latest run."""
        return self.feed.replay


class ReplayFeed(Feed):
    """Stores each rollout, and updates on samples of all that is stored.

    Attributes:
        updates: How many the run has made.
        warm_up_from: The step at which the replay was empty.
        dataset_rows: How many rows at the end of each batch come from the dataset.
    """

    acts_ahead = stores = True
    model: OffPolicyAlgorithm
    replay: Replay
    updates = warm_up_from = dataset_rows = 0

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        super().__init__(model)
        self._goal_rules: GoalRules | None = None
        self._errors: list[Tensor] = []

    # From a rollout to updates.

    def behavior(self, obs: Leaves, start: Array) -> Array:
        """Uniform actions in the warm-up, unless the critics are to learn about a given actor."""
        model = self.model
        if model.steps < self.warm_up_end and not model.critic_warmup:
            return model.policy.actions.uniform(len(start), obs.get(MASK), model.rng)
        return model.explore(obs, start)

    def learn(self, rollout: Rollout) -> None:
        """Store the rollout, and after the warm-up make a round of updates."""
        model, replay, steps = self.model, self.replay, self.model.steps
        if len(rollout.steps.reward):  # in a game, no episode may have ended
            replay.add(rollout)
        if steps <= self.warm_up_end or not replay.storage.rows:
            return
        count = model.gradient_steps if model.gradient_steps >= 0 else rollout.size
        turns = [(self.updates + i + 1) % model.policy_delay == 0 for i in range(count)]
        self.updates += count
        if model.gamma_schedule.varies:  # a graph that read the replay would keep its first one
            self._set_discount(model.gamma_schedule.at(steps))
        elif replay.reads_in_graph and model.updater.fast_path.compiled:  # as on a GPU
            slots = replay.draw(count, self._draws, model.rng)
            return model.updater.run_each(self._update_on_slots, steps, slots, turns)
        beta = model.priority_beta.at(steps) if model.priorities else 0.0
        samples = replay.samples(count, self._draws, model.rng, beta)
        for turn, sample in zip(turns, samples, strict=True):
            # This calls `_update_on`: directly, or as one compiled graph.
            _, errors = model.updater.run(self._update_on, steps, sample._replace(slots=None), turn)
            if sample.weight is not None:
                replay.update_priorities(sample, _required(errors))

    def _update_on(self, sample: Sample, actor_turn: bool) -> Any:
        """Prepare a sample, and update. Returns the metrics, and any errors that the loss gave."""
        model = self.model
        obs, next_obs, *masks = self.inputs_of(sample, model.random_shift)
        numbers = (sample.action, model.scale_rewards(sample.reward), sample.discount)
        batch = Transitions._make((obs, *numbers, next_obs, sample.weight, *masks, actor_turn))
        # With `batch.weight`, the loss's `regression` or `weighted` calls `take_errors`.
        return *model.run_update(batch), self._errors.pop() if self._errors else None

    def _update_on_slots(self, slots: Tensor, actor_turn: bool) -> Any:
        return self._update_on(self.replay.read(slots), actor_turn)

    def take_errors(self, errors: Tensor) -> None:
        self._errors.clear()
        self._errors.append(errors.detach())

    def schedules_at(self, before: int, after: int) -> int:
        return after if after > self.warm_up_end else self.warm_up_from

    @property
    def warm_up_end(self) -> int:
        return self.warm_up_from + self.model.learning_starts

    def diagnostics(self) -> dict[str, float]:
        return {"n_updates": self.updates}

    def _set_discount(self, gamma: float) -> None:
        self.replay.gamma = gamma
        if self.dataset is not None:
            self.dataset.replay.gamma = gamma

    # Before a run starts.

    def check_dataset(self, source: DatasetSource | None) -> None:
        if source is not None:
            source.require_all_columns(type(self.model).__name__)
            if self.sequences and self.draws == 1 and self.model.dataset_fraction not in (0, 1):
                raise InputError(
                    "model.sequence_length: a batch holds one sequence, so the dataset and the "
                    "replay cannot share it. Lower it, or raise model.batch_size."
                )
        elif self.model.dataset_fraction:
            raise InputError("model.dataset_fraction: needs data.dataset, which is not set.")
        holds = getattr(self.model, "bc_schedule", None)
        if holds is not None and (source is None or self.model.dataset_fraction == 0):
            raise InputError("model.bc_coef: needs data.dataset, and a dataset_fraction above 0.")

    def check_batches(self, obs: Leaves) -> None:
        self.require_samples_fit(self.model.batch_size, self.model.random_shift)
        stored = self.model.buffer_size // len(next(iter(obs.values())))
        self.require_sequences_fit(stored, "model.buffer_size for each environment")
        if self.model.hindsight:
            require_goals(self.model.policy.spec)

    def memory_needs(self, footprint: Footprint, obs: Leaves, from_tensors: bool) -> list[Need]:
        model, size = self.model, self.model.buffer_size
        step = Replay.bytes_per_step(model.policy.spec, bool(model.priorities), from_tensors)
        return [
            Need("model.buffer_size", f"a replay of {size:,} steps", size * step, size),
            footprint.rollout("model.train_freq", model.steps_per_rollout, obs),
            footprint.replay_batch(model.batch_size, model.return_steps, obs, self.sequences),
        ]

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        each = self.model.gradient_steps
        per_step = each / steps_per_batch if each >= 0 else 1 / ranks
        return (steps - self.model.learning_starts) * per_step

    def open(
        self,
        envs: Environments | None,
        source: DatasetSource | None,
        device: torch.device,
        speaks: bool,
    ) -> None:
        model = self.model
        if envs and envs.roster and model.hindsight:
            raise InputError("model.hindsight: cannot be used in a game.")
        self._goal_rules = GoalRules(envs) if envs and model.hindsight else None
        self.dataset = None
        if source is not None:
            options: dict[str, Any] = {"gamma": model.gamma, "return_steps": model.return_steps}
            self.dataset = Dataset(
                source,
                model.policy,
                device,
                **options,
                transforms=self._transforms(),
                sequences=self.sequences,
                speaks=speaks,
                constraints=model.constraints,
            )

    def start(self, envs: Environments | None) -> None:
        assert envs is not None
        model, self.updates, self.warm_up_from = self.model, 0, 0
        spec = model.policy.spec
        sampler: Sampler = UniformSampler()
        if model.priorities:
            sampler = PrioritizedSampler(model.priorities.alpha)
        if self.dataset is not None:
            self.start_statistics(self.dataset)
            if model.constraints and self.dataset.replay.storage.prices is not None:
                self.dataset.replay.storage.prices = model.constraints.prices  # now on the device
            if fraction := 0.5 if model.dataset_fraction is None else model.dataset_fraction:
                sampler = mixed = MixedSampler(sampler, self.dataset.replay.sample, fraction)
                self.dataset_rows = mixed.share_of(self.draws) * (self.sequences or (1,))[0]
        self.replay = Replay(
            spec if envs.roster else replace(spec, masked=MASK in envs.obs),  # as it is this time
            1 if envs.roster else envs.count,
            model.buffer_size,
            gamma=model.gamma,
            return_steps=model.return_steps,
            sampler=sampler,
            device=model.device,
            to_env=model.policy.actions.to_env,
            transforms=self._transforms(),
            from_tensors=envs.tensors is not None,
            sequences=self.sequences,
            prices=model.constraints.prices if model.constraints else None,
        )
        self._draws = self.draws
        self._files = ReplayFiles(self.replay, model.ranks.rank + model.place)

    def detours(self) -> Iterator[str]:
        if self.replay.storage.device != self.replay.device:
            yield (
                "The replay needs over half of the GPU's free memory, so it lies on the host and "
                "each batch is copied over. A smaller model.buffer_size would be faster."
            )

    def _transforms(self) -> list[Transform]:
        rules, options = self._goal_rules, self.model.hindsight
        return [Hindsight(rules, *options)] if rules and options else []

    # Between launches.

    def state_dict(self, folder: Path) -> dict[str, Any]:
        state = {"updates": self.updates, "warm_up_from": self.warm_up_from}
        goals = {"goals_seen": self._goal_rules.seen} if self._goal_rules else {}
        return {**super().state_dict(folder), **state, **goals, "replay": self._files.save(folder)}

    def load_state_dict(self, state: dict[str, Any], folder: Path) -> None:
        """Without its files, the replay starts empty, with a new warm-up."""
        self.updates, self.warm_up_from = state["updates"], state["warm_up_from"]
        if self._goal_rules is not None:
            self._goal_rules.seen = state.get("goals_seen", self._goal_rules.seen)
        problem = None
        try:
            self._files.load(folder, state["replay"])
        except MissingRowsError as error:
            problem = str(error)
        # Every rank must make the same updates, so all wait for one that lost its replay.
        if problem := next(filter(None, self.model.ranks.gather(problem)), None):
            self.warm_up_from = self.model.steps
            notice(
                f"Warning: the replay cannot be restored: {problem}. It fills again from here, "
                f"with a new warm-up of {self.model.learning_starts:,} steps."
            )

    def after_save(self, folder: Path) -> None:
        self._files.prune(folder)


def _required(errors: Tensor | None) -> Tensor:
    if errors is None:
        raise RunError(
            "model.prioritized: the update gave no errors. Pass batch.weight to "
            "self.regression(), or call self.record(td_errors=...)."
        )
    return errors
