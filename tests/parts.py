"""Code that a user might write."""

import signal

import torch
from lightning.pytorch import Callback
from torch import nn

from lightning_rl import SAC


class Tiny(nn.Module):
    def __init__(self, observation_space, width=8, batch_norm=False, dropout=0.0):
        super().__init__()
        norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], width), norm, nn.Tanh())
        if dropout:
            self.layers.append(nn.Dropout(dropout))

    def forward(self, obs):
        return self.layers(obs)


class CautiousSAC(SAC):
    def __init__(self, penalty: float = 0.1, **kwargs):
        super().__init__(**kwargs)
        self.penalty = penalty

    def actor_loss(self, batch):
        features = self.actor_features(batch.obs)
        action, log_prob = self.policy.actor(features).sample()
        self.record(effort=action.square().mean())
        value = self.critics(features, action).amin(0)
        return torch.mean(self.alpha * log_prob - value + self.penalty * action.square().sum(1))


class SignalAt(Callback):
    """Sends this process a real SIGTERM once a step is reached, or in the evaluation there."""

    def __init__(self, step: int, in_evaluation: bool = False):
        self.step, self.in_evaluation = step, in_evaluation

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.step and not self.in_evaluation:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_start(self, trainer, *_):
        if trainer.global_step >= self.step:
            signal.raise_signal(signal.SIGTERM)


class StopAfterUpdates(Callback):
    def __init__(self, updates: int = 200):
        self.updates = updates

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if module.feed.planned_updates(trainer.global_step, batch.size, 1) >= self.updates:
            trainer.should_stop = True


class Batches(Callback):
    def __init__(self):
        self.seen, self.steps = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen.append(batch)
        self.steps.append(trainer.global_step)


class FailAt(Callback):
    """Ends the run without a save, as a crash does."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.step:
            raise ZeroDivisionError


class Leaky(torch.nn.Module):
    """A memory that is a running average."""

    state_size = 4

    def __init__(self, inputs):
        super().__init__()
        self.layer = torch.nn.Linear(inputs, 4)

    def forward(self, x, state):
        state = 0.7 * state + self.layer(x).tanh()
        return state, state
