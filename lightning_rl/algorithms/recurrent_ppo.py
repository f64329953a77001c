"""PPO with LSTMs, trained by backpropagation through time from stored states."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.algorithms.on_policy import Estimates, Minibatch, RolloutFeed
from lightning_rl.algorithms.ppo import PPO
from lightning_rl.algorithms.rollout_rows import flatten
from lightning_rl.envs.spaces import MASK
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.networks.lstm import Memory, Sequences
from lightning_rl.policy.observations import Observation
from lightning_rl.validation import Count, validated


class RecurrentPPO(PPO):
    """For tasks in which one observation does not show the whole state.

    Args:
        lstm_hidden_size: The width of each LSTM.
        n_lstm_layers: The number of layers in each LSTM.
        shared_lstm: Use one LSTM for actor and critic, trained by both, instead of one each.
    """

    compiles = False  # nn.LSTM does not
    carried = ("critic_state",)

    @validated("model.")
    def __init__(
        self,
        *,
        lstm_hidden_size: Count = 256,
        n_lstm_layers: Count = 1,
        shared_lstm: bool = False,
        n_steps: Count = 128,
        batch_size: Count = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(n_steps=n_steps, batch_size=batch_size, **kwargs)
        self.blueprint.design |= {"lstm_size": lstm_hidden_size, "lstm_layers": n_lstm_layers}
        self.shared_lstm, self.feed = shared_lstm, SequenceFeed(self)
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


class SequenceFeed(RolloutFeed):
    """Runs the LSTMs over a rollout and its minibatches."""

    model: RecurrentPPO

    def minibatch_features(self, batch: Minibatch) -> tuple[Tensor, Tensor]:
        """Unroll each sequence from the state stored at its first step."""
        model = self.model
        assert model.policy.memory and batch.states is not None and batch.sequences is not None
        for_actor, for_critic = self.features(batch.obs)
        for_actor = model.policy.memory.unroll(for_actor, batch.states[:, 0], batch.sequences)
        if model.critic_memory is None:
            return for_actor, for_actor
        return for_actor, model.critic_memory.unroll(
            for_critic, batch.states[:, 1], batch.sequences
        )

    @torch.no_grad()
    def estimate(self, experience: Experience) -> Estimates:
        """Step the critic's LSTM through the rollout. The actor's states come from collection."""
        model = self.model
        assert model.policy.memory and experience.states is not None
        obs, start = flatten(experience.obs), experience.start
        rows = experience.reward.numel()  # the observations after the last step follow them
        for_actor, for_critic = (x.float() for x in self.features(model.policy.preprocessor(obs)))
        first = experience.states[0]  # the actor's, which is blank at a run's first step
        if not model.shared_lstm and model.critic_state is not None:
            first = torch.as_tensor(model.critic_state, device=model.device)
        with torch.autocast(model.device.type, enabled=False):
            for_actor = model.policy.memory(for_actor[:rows], experience.states.flatten(0, 1))[0]
            for_critic, after = self._walk_critic(
                for_critic.unflatten(0, start.shape), start, first
            )
        mask = obs[MASK][:rows] if MASK in obs else None
        log_prob = model.policy.actor(for_actor, mask).log_prob(experience.action.flatten(0, 1))
        value = model.critic(for_critic.flatten(0, 1)).float().view(start.shape)
        next_value = value[1:]
        if (cut := experience.truncated).any():
            # The final observation continues the episode that ended, from that episode's state.
            final = model.policy.preprocessor({n: x[cut] for n, x in experience.final_obs.items()})
            next_value = next_value.masked_scatter(cut, self.value(final, after[:-1][cut]))
        critic_states = torch.cat([first[None], after[:-2]]) * ~start[:-1, :, None]
        model.critic_state = after[-2].clone()
        states = torch.stack([experience.states, critic_states], 2)
        return Estimates(log_prob.view_as(next_value), value[:-1], next_value, states)

    def value(self, obs: Observation, state: Tensor | None = None) -> Tensor:
        model = self.model
        value: Tensor = model.critic(self._critics_lstm(model.critic_encoder(obs), state)[0])
        return value[:, 0].float()

    @property
    def _critics_lstm(self) -> Memory:
        memory = self.model.critic_memory or self.model.policy.memory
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
