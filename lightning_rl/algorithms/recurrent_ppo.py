"""PPO with LSTMs, trained by backpropagation through time from stored states."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.on_policy import (
    Distribution,
    Estimates,
    Minibatch,
    flatten,
    time_limits,
)
from lightning_rl.algorithms.ppo import PPO
from lightning_rl.data.rollout import Rollout
from lightning_rl.envs.spaces import MASK
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.policy.memory import Memory, Sequences


class RecurrentPPO(PPO):
    """For tasks in which one observation does not show the whole state.

    Args:
        lstm_hidden_size: The width of each LSTM.
        n_lstm_layers: Its depth.
        shared_lstm: Use one LSTM for actor and critic, trained by both, instead of one each.
        n_steps: Calls of the vector environment in one rollout.
        batch_size: Steps in one minibatch.
    """

    compiles = False  # nn.LSTM does not
    carried = ("critic_state",)

    def __init__(
        self,
        *,
        lstm_hidden_size: int = 256,
        n_lstm_layers: int = 1,
        shared_lstm: bool = False,
        n_steps: int = 128,
        batch_size: int = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(n_steps=n_steps, batch_size=batch_size, **kwargs)
        self.policy_options["lstm_size"] = checks.count("model.lstm_hidden_size", lstm_hidden_size)
        self.policy_options["lstm_layers"] = checks.count("model.n_lstm_layers", n_lstm_layers)
        self.shared_lstm = checks.flag("model.shared_lstm", shared_lstm)
        self.critic_state: np.ndarray | None = None

    def build(self, spec: EnvSpec) -> None:
        super().build(spec)
        design = self.policy.design
        self.critic_memory = None
        if not self.shared_lstm:
            self.critic_memory = Memory(
                self.policy.feature_size, design.lstm_size, design.lstm_layers
            )

    def assess(self, batch: Minibatch) -> tuple[Distribution, Tensor]:
        """Unroll each sequence from the state stored at its first step."""
        assert self.policy.memory and batch.states is not None and batch.sequences is not None
        features = self.policy.encoder(batch.obs)
        for_actor = for_critic = self.policy.memory.unroll(
            features, batch.states[:, 0], batch.sequences
        )
        if self.critic_memory is not None:
            for_critic = self.critic_memory.unroll(features, batch.states[:, 1], batch.sequences)
        return self.policy.actor(for_actor, batch.mask), self.critic(for_critic)[:, 0].float()

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, Sequences | None]]:
        """Cut the environments' steps, laid end to end, at a new offset in each epoch."""
        size, envs = rollout.valid.size, rollout.valid.shape[1]
        rows = np.arange(size).reshape(-1, envs).T[rollout.valid.T]
        begins = rollout.start[:-1].ravel() | (np.arange(size) < envs)
        count = -(-size // self.batch_size)
        rows = np.resize(rows if len(rows) else np.arange(size), max(len(rows), count))
        for _ in range(self.n_epochs):
            pieces = np.array_split(np.roll(rows, self.rng.integers(len(rows))), count)
            for index in self.rng.permutation(count):
                yield pieces[index], Sequences.split(begins[pieces[index]], self.device)

    def estimate(self, rollout: Rollout) -> Estimates:
        """Step the critic's LSTM through the rollout. The actor's states come from collection."""
        assert self.policy.memory and rollout.states is not None
        calls, envs = rollout.reward.shape
        features = self.encode(flatten(rollout.obs)).float().unflatten(0, (calls + 1, envs))
        with torch.autocast(self.device.type, enabled=False):
            stored = torch.as_tensor(rollout.states, device=self.device)
            state = tuple(stored.flatten(0, 1).permute(1, 2, 0, 3))
            for_actor = self.policy.memory(features[:-1].flatten(0, 1), state)[0]
            for_critic, after = self._walk_critic(rollout, features)
        mask = rollout.obs.get(MASK)
        masks = (
            None if mask is None else torch.as_tensor(mask[:-1], device=self.device).flatten(0, 1)
        )
        action = torch.as_tensor(rollout.action, device=self.device).flatten(0, 1)
        log_prob = self.policy.actor(for_actor, masks).log_prob(action).view(calls, envs)
        value = self.critic(for_critic)[..., 0].float().numpy(force=True)
        next_value = value[1:].copy()
        if (cut := time_limits(rollout)).any():
            # The final observation continues the episode that ended, from that episode's state.
            places = cut.nonzero()
            state = tuple(after[places].permute(1, 2, 0, 3))
            memory = self.critic_memory or self.policy.memory
            final = memory(self.encode(rollout.final_observations(cut)), state)[0]
            next_value[places] = self.critic(final)[:, 0].float().numpy(force=True)
        ends = after[:-1].numpy(force=True)
        critic_states = np.concatenate([self._first_state(rollout)[None], ends[:-1]])
        critic_states[rollout.start[:-1]] = 0
        self.critic_state = ends[-1].copy()
        states = np.stack([rollout.states, critic_states], 2)
        return Estimates(log_prob.numpy(force=True), value[:-1], next_value, states)

    def _first_state(self, rollout: Rollout) -> np.ndarray:
        assert rollout.states is not None
        if self.shared_lstm or self.critic_state is None:  # the actor's is blank at the first step
            return np.asarray(rollout.states[0])
        return self.critic_state

    def _walk_critic(self, rollout: Rollout, features: Tensor) -> tuple[Tensor, Tensor]:
        """The LSTM's output at each step, and its `[time, env, 2, layer, size]` state after it."""
        memory = self.critic_memory or self.policy.memory
        assert memory is not None
        goes_on = torch.as_tensor(~rollout.start, device=self.device)[:, :, None]
        h, c = torch.as_tensor(self._first_state(rollout), device=self.device).permute(1, 2, 0, 3)
        outputs, states = [], []
        for step, keep in zip(features, goes_on, strict=True):
            output, (h, c) = memory(step, (h * keep, c * keep))
            outputs.append(output)
            states.append(torch.stack([h, c]))
        return torch.stack(outputs), torch.stack(states).permute(0, 3, 1, 2, 4)
