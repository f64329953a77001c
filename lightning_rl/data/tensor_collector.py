"""Collecting from a tensor environment, without reading a value."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightning_rl.data.collector import Collector
from lightning_rl.data.rollout import Experience
from lightning_rl.data.tensor_rollout import TensorRollout, UnreadOutcomes
from lightning_rl.envs.masks import mask_parts
from lightning_rl.envs.spaces import MASK, Layout, Leaves, action_choices
from lightning_rl.envs.step import FINAL_LOST, Step
from lightning_rl.envs.tensor_vector import TensorVector
from lightning_rl.errors import RunError, notice
from lightning_rl.optim.metrics import diverged
from lightning_rl.policy.actions import Constants
from lightning_rl.transfers import download, upload

_ACTION = "The policy's action is not finite"


class TensorCollector(Collector):
    """The same steps as a `Collector` takes, in tensors on the environments' device."""

    _lengths: Tensor
    _anew: bool
    _said_lost = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._leaves = Layout(self.envs.observation_space).leaves
        self._bounds = {leaf.name: _bounds(leaf.space) for leaf in self._leaves if leaf.is_category}

    @property
    def _vector(self) -> TensorVector:
        assert self.envs.tensors is not None
        return self.envs.tensors

    def collect(self, vector_steps: int) -> TensorRollout:
        """Step every environment `vector_steps` times."""
        envs, player, clock, device = self.envs, self.player, self.clock, self._vector.device
        player.refresh()
        to_env, memory = player.policy.actions.to_env, player.policy.memory
        first_obs, first_start, before = envs.obs, self._start, clock.steps
        steps: list[Step] = []
        actions, states, returns, lengths = [], [], [], []
        for _ in range(vector_steps):
            if memory is not None:
                state = torch.stack(
                    [upload(x, device) for x in player.state or memory.blank(envs.count)]
                )
                states.append((state * ~self._start[:, None]).permute(2, 0, 1, 3))
            actions.append(upload(self.behavior(envs.obs, self._start), device))
            clock.steps += self.steps_per_vector_step
            steps.append(step := envs.step(to_env(actions[-1]), clock.steps))
            returns.append(self._returns + step.reward)
            lengths.append(self._lengths + 1)
            self._start = step.done
            self._returns = returns[-1].masked_fill(step.done, 0)
            self._lengths = lengths[-1].masked_fill(step.done, 0)
        experience = Experience(
            _stacked([first_obs, *(step.obs for step in steps)]),
            torch.stack([first_start, *(step.done for step in steps)]),
            torch.stack(actions),
            torch.stack([step.reward for step in steps]),
            torch.stack([step.terminated for step in steps]),
            torch.stack([step.valid for step in steps]),
            _stacked([step.final_obs for step in steps]),
            torch.stack(states) if states else None,
        )
        columns = {
            "finished": experience.done & experience.valid,
            "return": torch.stack(returns),
            "length": torch.stack(lengths),
            "success": torch.stack([step.success for step in steps]),
        }
        info = _stacked([step.info for step in steps])
        faults = {**self._faults(experience), FINAL_LOST: info.pop(FINAL_LOST)}
        logged = {key: x.where(experience.valid, torch.nan) for key, x in info.items()}
        counts = range(before, clock.steps + 1, self.steps_per_vector_step)[1:]
        outcomes = UnreadOutcomes(columns, logged, faults, counts, self._report)
        anew, self._anew = self._anew, False
        self._vector_steps += vector_steps
        return TensorRollout(experience, outcomes, anew, not self._vector.skips_steps)

    def all_have_ended(self) -> bool:
        """Whether each environment has ended an episode since they all started anew."""
        return bool((download(self._lengths) < self._vector_steps).all())

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "lengths": self._lengths, "anew": self._anew}

    def restore(self, state: dict[str, Any]) -> str | None:
        if reason := self.envs.restore(state["envs"]):
            return reason
        saved = (
            upload(state[name], self._vector.device) for name in ("start", "returns", "lengths")
        )
        self._start, self._returns, self._lengths = saved
        self.player.state, self._anew = state["lstm"], state.get("anew", False)
        return None

    def _forget_episodes(self) -> None:
        super()._forget_episodes()
        blank = (upload(x, self._vector.device) for x in (self._start, self._returns, self._began))
        self._start, self._returns, self._lengths = blank
        self._anew = True

    def _faults(self, experience: Experience) -> dict[str, Tensor]:
        """`[time, env]` flags under what they mean, in the order in which a step meets them."""
        faults = {
            _ACTION: ~_rows(experience.action).sum(2).isfinite(),
            "NaN or infinity in the reward": ~experience.reward.isfinite(),
        }
        for leaf in self._leaves:
            obs, final = (
                _rows(experience.obs[leaf.name][1:]),
                _rows(experience.final_obs[leaf.name]),
            )
            if obs.is_floating_point():
                faults[f"NaN or infinity in {leaf.place}"] = ~(obs.sum(2) + final.sum(2)).isfinite()
            elif leaf.is_category:  # nothing is learned from a terminal state
                low, high = self._bounds[leaf.name].on(obs.device)
                used = final if self._vector.skips_steps else obs
                wrong = ((used < low) | (used >= high)).any(2)
                what = f"a value outside {leaf.space} in {leaf.place}"
                faults[what] = wrong & ~experience.terminated
        if MASK in experience.obs:
            parts = mask_parts(experience.obs[MASK][1:], action_choices(self.envs.action_space))
            legal = torch.stack([part.any(2) for part in parts]).all(0)
            faults["an action mask that allows no action, or has an entry below 0,"] = ~legal
        return faults

    def _report(self, faults: dict[str, np.ndarray], steps: range) -> None:
        """Raise for the earliest fault."""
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
            if what == _ACTION:
                raise diverged(what, steps[t])
            raise RunError(
                f"Environment {env} returned {what} at step {steps[t]}. Fix the environment, then "
                "resume from the last checkpoint."
            )


def _bounds(space: Any) -> Constants:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return Constants(np.ravel(space.start), np.ravel(space.start + sizes))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1)


def _stacked(steps: list[Leaves]) -> dict[str, Tensor]:
    return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
