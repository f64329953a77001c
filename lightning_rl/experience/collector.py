"""Stepping environments with a policy, and recording what happens, in arrays or tensors alike."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_rl.clock import Clock
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.step import FINAL_LOST, NO_ACTION
from lightning_rl.errors import RunError, notice
from lightning_rl.experience.episodes import EpisodeTally, Outcomes
from lightning_rl.experience.rollout import Rollout
from lightning_rl.optim.metrics import diverged
from lightning_rl.policy.player import Behavior, Player
from lightning_rl.transfers import Array, beside, blank_rows, download, stacked, write_rows


class Collector:
    """Holds the episodes in progress, and advances the clock as it steps them.

    Attributes:
        checks_actions: Stop at an action that is not finite, for a learner that reads its losses
            only later.
        acts_ahead: End each rollout by choosing the next one's first action. The environments then
            take that step while a GPU works on the updates in between.
        cost_keys: The keys of `info` that a rollout holds as its `cost`.
    """

    checks_actions = acts_ahead = _said_lost = False
    cost_keys: Sequence[str] = ()
    _chosen: Array | None
    _start: Array
    _zeros: Array
    _anew: bool
    _tally: EpisodeTally

    def __init__(
        self, envs: Environments, player: Player, behavior: Behavior, ranks: int, clock: Clock
    ) -> None:
        self.envs, self.player, self.behavior, self.clock = envs, player, behavior, clock
        self.steps_per_vector_step = envs.count * ranks
        self._clips_reward = bool(envs.env_config.atari and envs.env_config.atari["clip_reward"])
        self._forget_episodes()

    def collect(self, length: int) -> Rollout:
        """Step every environment `length` times."""
        envs, player, clock, before = self.envs, self.player, self.clock, self.clock.steps
        player.refresh()
        to_env, state = player.policy.actions.to_env, None
        if player.policy.memory is not None:
            state = player.state_at(self._start)
        # These say that no episode ends, so most steps write only an observation and a reward.
        obs = {name: blank_rows(x, length + 1, lazy=False) for name, x in envs.obs.items()}
        final_obs = {name: blank_rows(x, length) for name, x in envs.obs.items()}
        start, terminated = blank_rows(self._start, length + 1), blank_rows(self._start, length)
        valid = ~terminated
        reward, success, *info = blank_rows(self._zeros, 2 + len(envs.info_keys), length)
        logged, actions = dict(zip(envs.info_keys, info, strict=True)), []
        start[0] = self._start
        for name, x in envs.obs.items():
            obs[name][0] = x
        for t in range(length):
            actions.append(action := self._choose() if self._chosen is None else self._chosen)
            self._chosen = None
            clock.steps += self.steps_per_vector_step
            step = envs.step(to_env(action), clock.steps)
            for name, x in step.obs.items():
                obs[name][t + 1] = x
            for key, values in step.info.items():
                logged[key][t] = values
            reward[t], self._start = step.reward, step.done
            if step.any_ended:
                start[t + 1], valid[t], success[t] = step.done, step.valid, step.success
                terminated[t] = step.terminated | step.life_lost
                for name, x in step.final_obs.items():
                    write_rows(final_obs[name][t], x, step.done)
        if self.acts_ahead:
            self._chosen = self._choose()
        action = stacked(actions)
        faults = envs.faults(obs, final_obs, action, reward, terminated, logged)
        columns = {"reward": reward, "done": start[1:], "valid": valid, "success": success}
        counts = range(before, clock.steps + 1, self.steps_per_vector_step)[1:]
        costs = [logged[key].T for key in self.cost_keys]
        anew, self._anew = self._anew, False
        return Rollout(
            *(obs, start, action, np.sign(reward) if self._clips_reward else reward),
            *(terminated, valid, final_obs, state),
            stacked(costs).swapaxes(0, 2) if costs else None,
            outcomes=Outcomes(self._tally, columns, logged, faults, counts),
            starts_anew=anew,
            all_valid=envs.all_valid,
        )

    def all_have_ended(self) -> bool:
        """Whether each environment has ended an episode since they all started anew."""
        self._tally.catch_up()
        return bool(self._tally.has_ended.all())

    def restart(self, seed: int) -> None:
        """Drop the episodes in progress, and start new ones."""
        self.envs.reset(seed, self.clock.steps)
        self._forget_episodes()

    @contextlib.contextmanager
    def lent(self, seed: int) -> Iterator[None]:
        """Let others use the environments. Then continue the episodes, or start new ones."""
        state = copy.deepcopy(self.envs.state_dict())
        yield
        if self.envs.restore(state):
            self.restart(seed)

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress."""
        self._tally.catch_up()
        return {
            "envs": self.envs.state_dict(),
            "start": self._start,
            "returns": self._tally.returns,
            "lengths": self._tally.lengths,
            "state": self.player.state,
            "chosen": self._chosen,
            "anew": self._anew,
        }

    def restore(self, state: dict[str, Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        if reason := self.envs.restore(state["envs"]):
            return reason
        self._start, self._anew = beside(state["start"], self._start), state["anew"]
        self._tally.returns, self._tally.lengths = map(
            download, (state["returns"], state["lengths"])
        )
        self.player.state, self._chosen = state["state"], state["chosen"]
        return None

    def _choose(self) -> Array:
        action = self.player.follow(self.behavior, self.envs.obs, self._start)
        if self.checks_actions and not np.isfinite(action).all():
            raise diverged(NO_ACTION, self.clock.steps)
        return action

    def _forget_episodes(self) -> None:
        count, like = self.envs.count, next(iter(self.envs.obs.values()))
        self._start, self._zeros = beside(np.ones(count, bool), like), beside(np.zeros(count), like)
        self._tally, self._anew = EpisodeTally(count, self._report), True
        self.player.state = self._chosen = None

    def _report(self, faults: dict[str, np.ndarray], steps: range) -> None:
        """Raise for the earliest of the faults that a tensor environment has flagged."""
        if faults.pop(FINAL_LOST).any() and not self._said_lost:
            self._said_lost = True
            notice(
                "The environment gives no final observation, so a time limit is bootstrapped from "
                "the observation before it. To be exact, return info['final_obs']."
            )
        found: list[Any] = [
            (*np.argwhere(x)[0].tolist(), what) for what, x in faults.items() if x.any()
        ]
        if found:
            t, env, what = min(found, key=lambda fault: fault[0])
            if what == NO_ACTION:
                raise diverged(what, steps[t])
            raise RunError(
                f"Environment {env} returned {what} at step {steps[t]}. Fix the environment, then "
                "resume from the last checkpoint."
            )
