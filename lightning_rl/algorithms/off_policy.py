"""Learning from replay."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.config.plain_values import plain
from lightning_rl.datasets import Dataset, DatasetSource
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.errors import InputError, RunError
from lightning_rl.experience.rollout import Rollout
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.policy.observations import Observation
from lightning_rl.replay import (
    MixedSampler,
    PrioritizedSampler,
    Replay,
    Sample,
    Sampler,
    Transform,
    UniformSampler,
)
from lightning_rl.replay.goal_rules import GoalRules, require_goals
from lightning_rl.replay.hindsight import Hindsight, hindsight_options
from lightning_rl.transfers import Array


class Transitions(NamedTuple):
    """The argument of an off-policy `update`.

    Attributes:
        obs: Ready for the encoder: normalized, scaled and augmented.
        action: `[batch, size]`: from -1 to 1, or the index of a discrete action.
        reward: `[batch]`, the discounted sum over `return_steps`.
        discount: `[batch]`, by which to weigh the value of `next_obs`. 0 after termination.
        next_obs: The true observation that followed, also where an episode ended.
        weight: `[batch]`, importance weights, or None without priorities.
        mask: `[batch, choice]`, the legal actions, or None.
        next_mask: Those of `next_obs`.
        actor_turn: False on the updates that `policy_delay` leaves to the critics.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Observation
    weight: Tensor | None = None
    mask: Tensor | None = None
    next_mask: Tensor | None = None
    actor_turn: bool = True


class OffPolicyAlgorithm(Algorithm):
    """Stores each rollout, and updates on samples of all that is stored.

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

    replay: Replay
    goal_rules: GoalRules

    def __init__(
        self,
        *,
        gamma: ScheduleLike = 0.99,
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        learning_starts: int = 1_000,
        train_freq: int = 1,
        gradient_steps: int = 1,
        tau: float = 0.005,
        return_steps: int = 1,
        prioritized: bool | dict[str, Any] = False,
        random_shift: int = 0,
        hindsight: bool | dict[str, Any] = False,
        dataset_fraction: float | None = None,
        **kwargs: Any,
    ) -> None:
        discount = Schedule("model.gamma", gamma, 0, 1)
        super().__init__(gamma=discount.end, **kwargs)
        self.gamma_schedule = discount
        self.buffer_size = checks.count("model.buffer_size", buffer_size)
        self.batch_size = checks.count("model.batch_size", batch_size)
        self.learning_starts = checks.count("model.learning_starts", learning_starts, 0)
        self.steps_per_rollout = checks.count("model.train_freq", train_freq)
        self.gradient_steps = checks.count("model.gradient_steps", gradient_steps, -1)
        self.tau = checks.positive("model.tau", tau, 1)
        self.return_steps = checks.count("model.return_steps", return_steps)
        self.random_shift = checks.count("model.random_shift", random_shift, 0)
        self.hindsight = hindsight_options(hindsight)
        self.dataset_fraction = dataset_fraction
        if dataset_fraction is not None:
            self.dataset_fraction = checks.number("model.dataset_fraction", dataset_fraction, 0, 1)
        self._priorities = fields = _priority_options(prioritized)
        self.priority_alpha = None if prioritized is False else fields["alpha"]
        self.priority_beta = Schedule("model.prioritized.beta", fields["beta"], 0, 1)

    def update(self, batch: Transitions) -> Metrics:
        """Take one step of learning, and return its metrics."""
        raise NotImplementedError

    def behavior(self, obs: Leaves, start: Array) -> Array:
        if self.steps < self.warm_up_end and not self.critic_warmup:
            return self.policy.actions.uniform(len(start), obs.get(MASK), self.rng)
        return self.explore(obs, start)

    def start_replay(self, envs: Environments) -> None:
        """Begin a run with an empty replay."""
        self.updates = self.warm_up_from = 0
        alpha = self.priority_alpha
        sampler: Sampler = UniformSampler() if alpha is None else PrioritizedSampler(alpha)
        fraction = 0.5 if self.dataset_fraction is None else self.dataset_fraction
        if self.dataset is not None and fraction:
            sampler = MixedSampler(sampler, self.dataset.replay.sample, fraction)
        self.replay = Replay(
            self.policy.spec,
            envs.count,
            self.buffer_size,
            gamma=self.gamma,
            return_steps=self.return_steps,
            sampler=sampler,
            device=self.device,
            to_env=self.policy.actions.to_env,
            transforms=self._transforms(),
            from_tensors=envs.tensors is not None,
        )

    def check_dataset(self, source: DatasetSource | None) -> None:
        if source is not None:
            source.require_all_columns(type(self).__name__)
        elif self.dataset_fraction:
            raise InputError("model.dataset_fraction: needs data.dataset, which is not set.")

    def load_dataset(
        self, source: DatasetSource, envs: Environments | None, device: torch.device, speaks: bool
    ) -> Dataset:
        return Dataset(
            source,
            self.policy,
            device,
            gamma=self.gamma,
            return_steps=self.return_steps,
            transforms=self._transforms(),
            speaks=speaks,
        )

    def _transforms(self) -> list[Transform]:
        return [Hindsight(self.goal_rules, **self.hindsight)] if self.hindsight else []

    def learn(self, rollout: Rollout) -> None:
        """Store the rollout, and after the warm-up make a round of updates."""
        replay, steps = self.replay, self.steps
        replay.add(rollout)
        if steps <= self.warm_up_end:
            return
        self.updater.advance(steps)
        count = self.gradient_steps if self.gradient_steps >= 0 else rollout.size
        turns = [(self.updates + i + 1) % self.policy_delay == 0 for i in range(count)]
        if self.gamma_schedule.varies:  # a graph would keep the discount that it first saw
            replay.gamma = self.gamma_schedule.at(steps)
            if self.dataset is not None:
                self.dataset.replay.gamma = replay.gamma
        elif replay.reads_in_graph and self.updater.fast_path.compiled:
            self.updates += count
            slots = replay.draw(count, self.batch_size, self.rng)
            return self.updater.run_each(self._update_on_slots, steps, slots, turns)
        beta = self.priority_beta.at(steps) if self.priority_alpha is not None else 0.0
        for turn in turns:
            sample = replay.sample(self.batch_size, self.rng, beta)
            self.updates += 1
            _, errors = self.updater.run(self._update_on, steps, sample._replace(slots=None), turn)
            if sample.weight is not None:
                if errors is None:
                    raise RunError(
                        "model.prioritized: the update gave no errors. Pass batch.weight to "
                        "self.regression(), or call self.record(td_errors=...)."
                    )
                replay.update_priorities(sample, errors)

    def _update_on_slots(self, slots: Tensor, actor_turn: bool) -> Any:
        return self._update_on(self.replay.read(slots), actor_turn)

    def _update_on(self, sample: Sample, actor_turn: bool) -> Any:
        batch = Transitions(
            self.policy.preprocessor(sample.obs, self.random_shift),
            sample.action,
            self.scale_rewards(sample.reward),
            sample.discount,
            self.policy.preprocessor(sample.next_obs, self.random_shift),
            sample.weight,
            sample.obs.get(MASK),
            sample.next_obs.get(MASK),
            actor_turn,
        )
        return self.outputs(self.update(batch))

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        per_step = self.gradient_steps / steps_per_batch if self.gradient_steps >= 0 else 1 / ranks
        return (steps - self.learning_starts) * per_step

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        self.check_sampling(self.batch_size, self.random_shift)
        if self.hindsight:
            require_goals(self.policy.spec)

    @property
    def warm_up_end(self) -> int:
        """The step up to which actions are random and nothing is learned."""
        return self.warm_up_from + self.learning_starts

    def diagnostics(self) -> dict[str, float]:
        return {**super().diagnostics(), "n_updates": self.updates}

    def settings(self) -> dict[str, Any]:
        """Priorities are spelled out, so that their schedule's length is saved like any other."""
        settings = super().settings()
        if self.priority_alpha is not None and "prioritized" in settings["init_args"]:
            settings["init_args"]["prioritized"] = plain(self._priorities)
        return settings


def _priority_options(setting: Any) -> dict[str, Any]:
    name = "model.prioritized"
    given = {} if isinstance(setting, bool) else setting
    fields = checks.options(name, given, {"alpha": 0.6, "beta": 0.4})
    beta = fields["beta"]
    if not isinstance(beta, dict):
        beta = {"start": checks.number(f"{name}.beta", beta, 0, 1), "end": 1.0}
    return {"alpha": checks.number(f"{name}.alpha", fields["alpha"], 0), "beta": beta}
