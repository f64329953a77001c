"""Distributions over actions, in float32 and in operations that compile.

`log_prob` and `entropy` are summed over an action's parts, to `[batch]`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian:
    """Independent normal distributions, `[batch, action]`."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_density((action - self.mean) * (-self.log_std).exp())

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).sum(1)

    def _log_density(self, noise: Tensor) -> Tensor:
        return (-0.5 * noise.square() - self.log_std - _HALF_LOG_2PI).sum(1)


class TanhGaussian(Gaussian):
    """The tanh of a Gaussian, appendix C of Haarnoja et al. (2018)."""

    def sample(self) -> tuple[Tensor, Tensor]:
        """An action that gradients flow through, and its log-probability."""
        noise = torch.randn_like(self.mean)
        raw = self.mean + self.log_std.exp() * noise
        return raw.tanh(), self._log_density(noise) - _log_tanh_slope(raw)

    def log_prob(self, action: Tensor) -> Tensor:
        """Takes the action before its tanh, which cannot be recovered once it saturates."""
        return super().log_prob(action) - _log_tanh_slope(action)

    def entropy(self) -> Tensor:
        """An estimate from one sample, since there is no closed form."""
        return -self.sample()[1]


class Categorical:
    """One choice for each part of the action, from logits `[batch, part, choice]`."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(2)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(2, action[..., None]).sum((1, 2))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((1, 2))


class Mixed:
    """Independent continuous and discrete parts. An action holds the continuous ones first."""

    def __init__(self, continuous: Gaussian, discrete: Categorical) -> None:
        self.continuous, self.discrete = continuous, discrete

    def log_prob(self, action: Tensor) -> Tensor:
        size = self.continuous.mean.shape[1]
        density = self.continuous.log_prob(action[:, :size])
        return density + self.discrete.log_prob(action[:, size:].long())

    def entropy(self) -> Tensor:
        return self.continuous.entropy() + self.discrete.entropy()


def _log_tanh_slope(raw: Tensor) -> Tensor:
    """log(1 - tanh(raw)^2), in a form that stays finite."""
    return (2 * (math.log(2) - raw - F.softplus(-2 * raw))).sum(1)
