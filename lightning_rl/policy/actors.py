"""The last part of a policy: a network, and the meaning of its output.

`forward` serves learning, `best` gives the deterministic action in torch for export, and `choose`
acts in NumPy, which is several times faster on a single observation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.policy.distributions import Categorical, Gaussian, TanhGaussian

ILLEGAL = -1e9
"""The logit or value of an illegal action. It is finite, so that zero times it is zero."""

LOG_STD_RANGE = (-20.0, 2.0)

Rng = np.random.Generator | None
"""Where an action's randomness comes from. None asks for the deterministic action."""


class Actor(nn.Module):
    """Maps features to actions."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def best(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """The deterministic action."""
        raise NotImplementedError

    def choose(self, output: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        """An action, from the network's output."""
        raise NotImplementedError

    def mirror(self) -> None:
        """Take the NumPy views of parameters that `choose` reads."""


class DeterministicActor(Actor):
    """One action from -1 to 1."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.tanh(self.network(features).float())

    def best(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return self.forward(features)

    def choose(self, output: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        return np.tanh(output)


class GaussianActor(Actor):
    """A Gaussian whose spread is a free parameter, or the second half of the network's output.

    With `squash`, actions are the samples before their tanh, which the action scaling applies.
    """

    def __init__(
        self,
        network: nn.Module,
        size: int,
        state_dependent: bool,
        log_std_init: float,
        squash: bool,
    ) -> None:
        super().__init__(network)
        self.size, self.squash, self.log_std_init = size, squash, log_std_init
        self.log_std = None if state_dependent else nn.Parameter(torch.full((size,), log_std_init))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Gaussian:
        return self.distribution(self.network(features).float(), mask)

    def distribution(self, output: Tensor, mask: Tensor | None) -> Gaussian:
        """What the network's output stands for."""
        if self.log_std is None:
            mean = output[:, : self.size]
            log_std = (output[:, self.size :] + self.log_std_init).clamp(*LOG_STD_RANGE)
        else:
            mean, log_std = output, self.log_std.expand_as(output)
        return TanhGaussian(mean, log_std) if self.squash else Gaussian(mean, log_std)

    def best(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return self.forward(features).mean

    def choose(self, output: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        with_spread = output.shape[1] > self.size
        mean = output[:, : self.size] if with_spread else output
        if rng is None:
            return mean
        if with_spread:
            log_std = (output[:, self.size :] + self.log_std_init).clip(*LOG_STD_RANGE)
        else:
            log_std = self._log_std_array
        return mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)

    def mirror(self) -> None:
        if self.log_std is not None:
            self._log_std_array = self.log_std.numpy(force=True)[None]


class SquashedActor(GaussianActor):
    """SAC's policy: actions are samples after their tanh."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__(network, size, state_dependent=True, log_std_init=0.0, squash=True)

    def best(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return super().best(features, mask).tanh()

    def choose(self, output: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        return np.tanh(super().choose(output, mask, rng))


class ChoiceGrid:
    """Lays the flat choices of an action's parts out as `[part, choice]`, padded where uneven."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.shape = (len(sizes), max(sizes))
        self.even = min(sizes) == max(sizes)
        self.exists = np.arange(max(sizes)) < np.array(sizes)[:, None]
        self.index = (np.cumsum([0, *sizes[:-1]])[:, None] + np.arange(max(sizes))) * self.exists

    def choose(self, scores: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        """The highest legal score of each part, or a sample of its softmax (the Gumbel trick)."""
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if not self.even:
            scores = np.where(self.exists, scores[:, self.index], -np.inf)
        return scores.reshape(-1, *self.shape).argmax(2)


class CategoricalActor(Actor):
    """A softmax over the legal values of each part of the action."""

    exists: Tensor
    index: Tensor

    def __init__(self, network: nn.Module, sizes: Sequence[int]) -> None:
        super().__init__(network)
        self.grid = ChoiceGrid(sizes)
        self.register_buffer("exists", torch.as_tensor(self.grid.exists), persistent=False)
        self.register_buffer("index", torch.as_tensor(self.grid.index), persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Categorical:
        return self.distribution(self.network(features).float(), mask)

    def distribution(self, output: Tensor, mask: Tensor | None) -> Categorical:
        """What the network's output stands for."""
        return Categorical(self._logits(output, mask))

    def best(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return self._logits(self.network(features).float(), mask).argmax(2)

    def choose(self, output: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        return self.grid.choose(output, mask, rng)

    def _logits(self, output: Tensor, mask: Tensor | None) -> Tensor:
        logits = _legal_only(output, mask)
        if self.grid.even:
            return logits.reshape(logits.shape[0], *self.grid.shape)
        return _legal_only(logits[:, self.index], self.exists)


class GreedyActor(Actor):
    """The value of each action. It takes the best one that is legal."""

    EPSILON = 0.05
    """The chance of a random action when asked not to be deterministic (Mnih et al., 2015)."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__(network)
        self.grid = ChoiceGrid([size])

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return _legal_only(self.network(features).float(), mask)

    def best(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return self.forward(features, mask).argmax(1, keepdim=True)

    def choose(self, output: np.ndarray, mask: np.ndarray | None, rng: Rng) -> np.ndarray:
        greedy = self.grid.choose(output, mask, None)
        if rng is None:
            return greedy
        uniform = self.grid.choose(np.zeros_like(output), mask, rng)
        return np.where(rng.random(greedy.shape) < self.EPSILON, uniform, greedy)


def _legal_only(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)
