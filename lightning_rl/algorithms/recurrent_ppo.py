"""PPO with LSTMs, trained by backpropagation through time from stored states."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.latest_rollout import flatten
from lightning_rl.algorithms.on_policy import Estimates, Minibatch
from lightning_rl.algorithms.ppo import PPO
from lightning_rl.envs.spaces import MASK
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.networks.lstm import Memory, Sequences
from lightning_rl.policy.observations import Observation


class RecurrentPPO(PPO):
    """For tasks in which one observation does not show the whole state.

    Args:
        lstm_hidden_size: The width of each LSTM.
        n_lstm_layers: The number of layers in each LSTM.
        shared_lstm: Use one LSTM for actor and critic, trained by both, instead of one each.
        n_steps: Vector steps in one rollout.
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
        self.critic_state: Tensor | None = None

    def build(self, spec: EnvSpec) -> None:
        super().build(spec)
        design = self.policy.design
        self.critic_memory = None
        if not self.shared_lstm:
            size = self.critic_feature_size
            self.critic_memory = Memory(size, design.lstm_size, design.lstm_layers)
        elif self.own_critic_encoder is not None:
            raise InputError(
                "model.shared_lstm: one LSTM needs one encoder, but the critic has its own. Remove "
                "this setting, or model.share_encoder, data.critic_only and data.actor_only."
            )

    def minibatch_features(self, batch: Minibatch) -> tuple[Tensor, Tensor]:
        """Unroll each sequence from the state stored at its first step."""
        assert self.policy.memory and batch.states is not None and batch.sequences is not None
        for_actor, for_critic = self.encode_for_both(batch.obs)
        for_actor = self.policy.memory.unroll(for_actor, batch.states[:, 0], batch.sequences)
        if self.critic_memory is None:
            return for_actor, for_actor
        return for_actor, self.critic_memory.unroll(for_critic, batch.states[:, 1], batch.sequences)

    def minibatches(self, rollout: Rollout) -> Iterator[tuple[np.ndarray, Sequences | None]]:
        """Each epoch cuts the environments' steps, laid end to end, at a new offset."""
        valid, start = rollout.valid, rollout.start
        size, envs = valid.size, valid.shape[1]
        rows = np.arange(size).reshape(-1, envs).T[valid.T]
        begins = start[:-1].ravel() | (np.arange(size) < envs)
        count = -(-size // self.batch_size)
        rows = np.resize(rows if len(rows) else np.arange(size), max(len(rows), count))
        for _ in range(self.n_epochs):
            pieces = np.array_split(np.roll(rows, self.rng.integers(len(rows))), count)
            for index in self.rng.permutation(count):
                yield pieces[index], Sequences.split(begins[pieces[index]], self.device)

    @torch.no_grad()
    def estimate(self, experience: Experience) -> Estimates:
        """Step the critic's LSTM through the rollout. The actor's states come from collection."""
        assert self.policy.memory and experience.states is not None
        obs, start = flatten(experience.obs), experience.start
        rows = experience.reward.numel()  # the observations after the last step follow them
        for_actor, for_critic = (
            x.float() for x in self.encode_for_both(self.policy.preprocessor(obs))
        )
        first = experience.states[0]  # the actor's, which is blank at a run's first step
        if not self.shared_lstm and self.critic_state is not None:
            first = torch.as_tensor(self.critic_state, device=self.device)
        with torch.autocast(self.device.type, enabled=False):
            for_actor = self.policy.memory(for_actor[:rows], experience.states.flatten(0, 1))[0]
            for_critic, after = self._walk_critic(
                for_critic.unflatten(0, start.shape), start, first
            )
        mask = obs[MASK][:rows] if MASK in obs else None
        log_prob = self.policy.actor(for_actor, mask).log_prob(experience.action.flatten(0, 1))
        value = self.critic(for_critic.flatten(0, 1)).float().view(start.shape)
        next_value = value[1:]
        if (cut := experience.truncated).any():
            # The final observation continues the episode that ended, from that episode's state.
            final = self.policy.preprocessor({n: x[cut] for n, x in experience.final_obs.items()})
            next_value = next_value.masked_scatter(cut, self._value(final, after[:-1][cut]))
        critic_states = torch.cat([first[None], after[:-2]]) * ~start[:-1, :, None]
        self.critic_state = after[-2].clone()
        states = torch.stack([experience.states, critic_states], 2)
        return Estimates(log_prob.view_as(next_value), value[:-1], next_value, states)

    def _value(self, obs: Observation, state: Tensor | None = None) -> Tensor:
        value: Tensor = self.critic(self._critics_lstm(self.critic_encoder(obs), state)[0])
        return value[:, 0].float()

    @property
    def _critics_lstm(self) -> Memory:
        memory = self.critic_memory or self.policy.memory
        assert memory is not None
        return memory

    def _walk_critic(self, features: Tensor, start: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The LSTM's output at each step, and its `[time, env, size]` state after it."""
        memory, outputs, states = self._critics_lstm, [], [first]
        for step, goes_on in zip(features, ~start[:, :, None], strict=True):
            output, state = memory(step, states[-1] * goes_on)
            outputs.append(output)
            states.append(state)
        return torch.stack(outputs), torch.stack(states[1:])
