"""The adapter for a `VectorEnv` that takes and returns tensors.

It looks at shapes, types and devices, but never at a value, so the host does not wait for a GPU.
It is imported only once such an environment is met, which keeps torch out of the workers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_rl.envs.backends.array_vector import FINAL_KEYS, UserVector, final_info
from lightning_rl.envs.backends.returned_values import MisfitError, numbers
from lightning_rl.envs.masks import MASK_KEY, in_order, mask_parts
from lightning_rl.envs.spaces import MASK, Leaf, Leaves, action_choices, value_range
from lightning_rl.envs.step import FINAL_LOST, NO_ACTION, SUCCESS_KEYS, Step
from lightning_rl.transfers import upload


class TensorVector(UserVector):
    """A tensor environment in any autoreset mode, as a `Vector`.

    Attributes:
        device: That of its first observation.
        last: The latest frames, which stand in for a final observation that is lost.
    """

    def __init__(self, vector: Any, log_info: Sequence[str], resume_env: str | None) -> None:
        super().__init__(vector, log_info, resume_env, watched=False)
        self._types = {
            leaf: torch.from_numpy(np.empty(0, leaf.dtype)).dtype for leaf in self._layout.leaves
        }
        self._takes_tensors: bool | None = None

    @property
    def skips_steps(self) -> bool:
        """Whether it spends a step on each reset."""
        return self._mode is AutoresetMode.NEXT_STEP

    @torch.no_grad()
    def reset(self, seed: int) -> Leaves:
        """Start every environment anew."""
        observation, info = self._vector.reset(seed=seed)
        self.device: torch.device = self._layout.leaves[0].find(observation).device
        self._none = torch.zeros(self.count, dtype=torch.bool, device=self.device)
        self._every = ~self._none
        self._ranges = {
            leaf: [upload(np.array(end).ravel(), self.device) for end in value_range(leaf.space)]
            for leaf in self._layout.leaves
            if leaf.is_category
        }
        self._no_value = torch.full((self.count,), torch.nan, device=self.device)
        self._masked = self._action_masks is not None or (self._mask_size > 0 and MASK_KEY in info)
        self.resetting, self.last = None, self._observed(observation, info)
        return self.last

    @torch.no_grad()
    def step(self, actions: Any) -> Step:
        """Step every environment."""
        if len(result := self._apply(actions)) != 5:
            reason = "it must be (observation, reward, terminated, truncated, info)"
            raise MisfitError(f"{len(result)} values", "the result of step()", reason)
        observation, reward, terminated, truncated, info = result
        reward = self._tensor(reward, "the reward", (), torch.float64)
        terminated = self._tensor(terminated, "the terminated flag", (), torch.bool)
        truncated = self._tensor(truncated, "the truncated flag", (), torch.bool)
        obs = self._observed(observation, info)
        final_obs = dict(obs)
        done, valid, lost = terminated | truncated, self._every, self._none
        logged = {key: self._values(info, key) for key in self._log_info}
        success = self._values(info, *SUCCESS_KEYS)
        given = next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)
        if not self._declares_mode and (given is not None or done.any()):
            self._learn_mode(given is not None)
            self.resetting = None
        if self._mode is AutoresetMode.SAME_STEP:
            if given is None:
                lost = truncated & ~terminated
            final = self.last if given is None else self._final(given, final_info(info))
            final_obs = _chosen(done, final, obs)
        elif self._mode is AutoresetMode.DISABLED:
            if done.any():
                first = self._observed(*self._vector.reset(options={"reset_mask": done}))
                obs = _chosen(done, first, obs)
        else:
            skipped, self.resetting = self.resetting, done
            if self._masked:
                obs = {**obs, MASK: obs[MASK] | done[:, None]}
            if skipped is not None:
                valid, terminated, done = ~skipped, terminated | skipped, done | skipped
        self.last = obs
        ends = (terminated, truncated, done, self._none, valid, success)
        return Step(obs, reward, {**logged, FINAL_LOST: lost}, final_obs, True, *ends)

    def faults(
        self,
        obs: Leaves,
        final_obs: Leaves,
        action: Tensor,
        reward: Tensor,
        terminated: Tensor,
        info: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        """A rollout's `[time, env]` flags under what they mean, in the order of a step."""
        faults = {
            NO_ACTION: ~_rows(action).sum(2).isfinite(),
            "NaN or infinity in the reward": ~reward.isfinite(),
        }
        for leaf in self._layout.leaves:
            seen, final = _rows(obs[leaf.name][1:]), _rows(final_obs[leaf.name])
            if seen.is_floating_point():
                faults[f"NaN or infinity in {leaf.place}"] = ~(
                    seen.sum(2) + final.sum(2)
                ).isfinite()
            elif leaf.is_category:  # nothing is learned from a terminal state
                (low, high), used = self._ranges[leaf], final if self.skips_steps else seen
                wrong = ((used < low) | (used > high)).any(2)
                faults[f"a value outside {leaf.space} in {leaf.place}"] = wrong & ~terminated
        if self._masked:
            parts = mask_parts(obs[MASK][1:], action_choices(self.action_space))
            legal = torch.stack([part.any(2) for part in parts]).all(0)
            faults["an action mask that allows no action, or has an entry below 0,"] = ~legal
        return {**faults, FINAL_LOST: info.pop(FINAL_LOST)}

    def moved(self, leaves: Leaves) -> Leaves:
        """Arrays as tensors on the environment's device."""
        return {name: upload(x, self.device) for name, x in leaves.items()}

    def take_back(self, obs: Leaves, stacked: bool) -> Leaves:
        """Continue from a saved observation, and return it on the environment's device."""
        obs = self.moved(obs)
        self.last = {name: x[:, -1] if stacked and name != MASK else x for name, x in obs.items()}
        if self.resetting is not None:
            self.resetting = upload(self.resetting, self.device)
        return obs

    def _apply(self, actions: Any) -> Any:
        """A vector that returns tensors on the CPU may still want its actions in NumPy."""
        if self._takes_tensors is None and self.device.type == "cpu":
            try:
                result = self._vector.step(actions)
                self._takes_tensors = True
                return result
            except (TypeError, AttributeError) as error:
                self._takes_tensors = False
                try:
                    return self._apply(actions)
                except Exception:
                    raise error from None  # so NumPy was not what it lacked
        if self._takes_tensors is False:
            actions = tree_map(Tensor.numpy, actions)
        return self._vector.step(actions)

    def _observed(self, observation: Any, info: Mapping[str, Any]) -> Leaves:
        obs = {leaf.name: self._leaf(leaf, observation) for leaf in self._layout.leaves}
        if self._resolution.looks_left:
            self._resolution.watch(observation)
        if self._masked:
            obs[MASK] = self._mask(
                self._action_masks() if self._action_masks else info.get(MASK_KEY)
            )
        return obs

    def _final(self, given: Any, info: Mapping[str, Any]) -> Leaves:
        if isinstance(given, np.ndarray) and given.dtype.hasobject:  # one for each, or None
            last = {name: x.numpy(force=True) for name, x in self.last.items()}
            present = np.array([one is not None for one in given])
            found = self._final_obs(last, {"final_obs": given}, present)
            return self.moved(found)
        try:
            final = {leaf.name: self._leaf(leaf, given) for leaf in self._layout.leaves}
        except MisfitError as error:
            error.place += " of info['final_obs']"
            raise
        return {**final, MASK: self._mask(info.get(MASK_KEY))} if self._masked else final

    def _leaf(self, leaf: Leaf, observation: Any) -> Tensor:
        value, dtype = leaf.find(observation), self._types[leaf]
        if isinstance(value, Tensor) and np.dtype(leaf.space.dtype).kind != "f":
            is_whole = not (value.is_floating_point() or value.is_complex())
            if not is_whole or (dtype == torch.uint8 and value.dtype.itemsize > 1):
                reason = f"observation_space says {leaf.space.dtype}"
                raise MisfitError(f"a tensor of {value.dtype}", leaf.place, reason)
        return self._tensor(value, leaf.place, leaf.shape, dtype)

    def _mask(self, given: Any) -> Tensor:
        """Where there is no mask, every action is legal."""
        if given is None:
            return self._every[:, None].repeat(1, self._mask_size)
        given = in_order(given, self.action_space)
        mask = self._tensor(given, "the action mask", (self._mask_size,), torch.float32)
        # A row of 0 and -inf would come out inverted. It forbids all instead, which is reported.
        return (mask > 0) & (mask >= 0).all(1, keepdim=True)

    def _tensor(self, value: Any, place: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A checked copy, since simulators write into the tensors that they have returned."""
        if not isinstance(value, Tensor):
            value = upload(np.array(numbers(value, place)), self.device)
        if value.device != self.device:
            reason = f"the first observation was on {self.device}, so all must be"
            raise MisfitError(f"a tensor on {value.device}", place, reason)
        whole = (self.count, *shape)
        if value.shape != whole and _squeezed(value.shape) != _squeezed(whole):
            reason = f"for {self.count:,} environments it must have the shape {whole}"
            raise MisfitError(f"a tensor of shape {tuple(value.shape)}", place, reason)
        copy: Tensor = value.reshape(whole).to(dtype, copy=True)
        return copy

    def _values(self, info: Mapping[str, Any], *keys: str) -> Tensor:
        """`[env]` values of the first of `keys` in `info`, with NaN where there are none."""
        values = self._no_value
        # Isaac Lab and mjlab report means over their environments, under `log`.
        for part, rows in (
            (info.get("log", {}), None),
            (info, None),
            (final_info(info), "_final_info"),
        ):
            key = next((key for key in keys if _entry(part, key) is not None), None)
            if key is None:
                continue
            given = part[key]
            if not isinstance(given, Tensor):
                given = np.array(numbers(given, f"info[{key!r}]"), np.float32)
            given = upload(given, self.device).float()
            each = given.shape[:1] == (self.count,)
            given = given.reshape(self.count, -1).mean(1) if each else given.mean()
            present = upload(part.get(f"_{key}", info.get(rows or "", self._every)), self.device)
            values = torch.where(present, given, values)
        return values


def _entry(part: Any, key: str) -> Any:
    return part.get(key) if isinstance(part, Mapping) else None


def _rows(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _chosen(rows: Tensor, chosen: Leaves, otherwise: Leaves) -> Leaves:
    return {
        name: torch.where(rows.view(-1, *[1] * (x.ndim - 1)), chosen[name], x)
        for name, x in otherwise.items()
    }
