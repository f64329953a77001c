"""The last part of a policy: a network, and the meaning of its output.

`forward` serves learning, and `act` gives an action. Randomness enters as an argument, drawn by
`noise`, so that acting is a pure function of tensors.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.errors import InputError
from lightning_rl.policy.actions import ChoiceGrid
from lightning_rl.policy.distributions import Categorical, Gaussian, Mixed, TanhGaussian
from lightning_rl.validation import Bounds

ILLEGAL = -1e9
"""The logit or value of an illegal action. It is finite, so that zero times it is zero."""

LOG_STD_RANGE = (-20.0, 2.0)
LogStd = Annotated[float, Bounds(ge=LOG_STD_RANGE[0], le=LOG_STD_RANGE[1])]


class Actor(nn.Module):
    """Maps `[batch, features]` to actions."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        """`[batch, size]` actions: the best ones, or with `noise` a sample."""
        raise NotImplementedError

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        """The random numbers that turn `count` actions into samples."""
        return None

    def best(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """The deterministic action."""
        return self.act(features, mask)


class DeterministicActor(Actor):
    """One action from -1 to 1."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.tanh(self.network(features).float())

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        return self.forward(features)


class GaussianActor(Actor):
    """A Gaussian whose standard deviation is a free parameter, or half of the network's output.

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

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        normal = self.forward(features)
        return normal.mean if noise is None else normal.mean + normal.log_std.exp() * noise

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, self.size), np.float32)


class SquashedActor(GaussianActor):
    """SAC's policy: actions are samples after their tanh."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__(network, size, state_dependent=True, log_std_init=0.0, squash=True)

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        return super().act(features, mask, noise).tanh()


class SmoothSquashedActor(SquashedActor):
    """FlashSAC's policy: a tanh, instead of a clip, keeps the log std between -10 and 2."""

    def distribution(self, output: Tensor, mask: Tensor | None) -> Gaussian:
        mean, raw = output.split(self.size, 1)
        return TanhGaussian(mean, -10 + 6 * (1 + raw.tanh()))


class SdeActor(Actor):
    """Generalized state-dependent exploration, from Raffin et al. (2021), arXiv:2005.05719.

    The noise on an action is the last hidden layer times a random matrix. While that matrix
    is held, like states get like noise.
    """

    trains_hidden = False
    """Whether the gradient of the noise's size reaches the hidden layers."""

    def __init__(self, network: nn.Module, log_std_init: float, squash: bool) -> None:
        super().__init__(network)
        last = list(network)[-1] if isinstance(network, nn.Sequential) else None
        if not isinstance(last, nn.Linear):
            raise InputError(
                "model.use_sde: reads the actor's last hidden layer, so model.actor_network must "
                "be an nn.Sequential that ends in an nn.Linear."
            )
        self.squash = squash
        shape = (last.in_features, last.out_features)
        self.log_std = nn.Parameter(torch.full(shape, log_std_init))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Gaussian:
        """The distribution of one step's action, over all matrices."""
        hidden, mean = self.hidden_and_mean(features)
        with torch.autocast(hidden.device.type, enabled=False):
            log_std = 0.5 * (hidden.square() @ (2 * self.log_std).exp() + 1e-6).log()
        return TanhGaussian(mean, log_std) if self.squash else Gaussian(mean, log_std)

    def hidden_and_mean(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The last hidden layer, and the network's output."""
        network: Any = self.network
        *body, last = network
        for layer in body:
            features = layer(features)
        hidden = features if self.trains_hidden else features.detach()
        return hidden.float(), last(features).float()

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        hidden, mean = self.hidden_and_mean(features)
        if noise is None:
            return mean
        return mean + (hidden[:, :, None] * self.log_std.exp() * noise).sum(1)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, *self.log_std.shape), np.float32)


class SquashedSdeActor(SdeActor):
    """SAC's policy with gSDE. Its mean is clipped to keep the tanh from saturating."""

    trains_hidden = True

    def hidden_and_mean(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden, mean = super().hidden_and_mean(features)
        return hidden, mean.clamp(-2, 2)

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        return super().act(features, mask, noise).tanh()


class CategoricalActor(Actor):
    """A softmax over the legal values of each part of the action."""

    exists: Tensor
    index: Tensor

    def __init__(self, network: nn.Module, sizes: Sequence[int]) -> None:
        super().__init__(network)
        self.grid, self.size = ChoiceGrid(sizes), sum(sizes)
        self.register_buffer("exists", torch.as_tensor(self.grid.exists), persistent=False)
        self.register_buffer("index", torch.as_tensor(self.grid.index), persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Categorical:
        return self.distribution(self.network(features).float(), mask)

    def distribution(self, output: Tensor, mask: Tensor | None) -> Categorical:
        """What the network's output stands for."""
        return Categorical(self._logits(output, mask))

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        output = self.network(features).float()
        return self._logits(output if noise is None else output + noise, mask).argmax(2)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The largest logit plus Gumbel noise is a sample of the softmax."""
        return rng.gumbel(size=(count, self.size))

    def _logits(self, output: Tensor, mask: Tensor | None) -> Tensor:
        logits = _legal_only(output, mask)
        if self.grid.even:
            return logits.reshape(logits.shape[0], *self.grid.shape)
        return _legal_only(logits[:, self.index], self.exists)


class MixedActor(Actor):
    """For an action with continuous and discrete parts, in that order. One network serves both.

    Args:
        network: Gives the input of `discrete`, and then that of `continuous`.
        continuous: Without a network of its own.
        discrete: Likewise.
    """

    def __init__(
        self, network: nn.Module, continuous: GaussianActor, discrete: CategoricalActor
    ) -> None:
        super().__init__(network)
        self.continuous, self.discrete = continuous, discrete

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Mixed:
        logits, rest = self._split(self.network(features))
        return Mixed(self.continuous(rest), self.discrete(logits, mask))

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        logits, rest = self._split(self.network(features))
        gumbel, normal = (None, None) if noise is None else self._split(noise)
        choices = self.discrete.act(logits, mask, gumbel)
        return torch.cat([self.continuous.act(rest, None, normal), choices.float()], 1)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        parts = [head.noise(count, rng) for head in (self.discrete, self.continuous)]
        return np.concatenate(parts, 1, dtype=np.float32)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:, : self.discrete.size], x[:, self.discrete.size :]


class GreedyActor(Actor):
    """The value of each action. It takes the best one that is legal."""

    EPSILON = 0.05
    """The chance of a random action when asked not to be deterministic (Mnih et al., 2015)."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__(network)
        self.grid, self.size = ChoiceGrid([size]), size

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return _legal_only(self.values(features), mask)

    def values(self, features: Tensor) -> Tensor:
        """`[batch, action]`, of illegal actions too."""
        values: Tensor = self.network(features)
        return values.float()

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None = None) -> Tensor:
        scores = self.values(features)
        if noise is not None:
            scores = torch.where(noise.isnan(), scores, noise)
        return _legal_only(scores, mask).argmax(1, keepdim=True)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Random scores for the rows that act at random, and NaN for those that keep their own."""
        scores = rng.gumbel(size=(count, self.size))
        return np.where(rng.random((count, 1)) < self.EPSILON, scores, np.nan)


class QuantileActor(GreedyActor):
    """Quantiles of each action's return, whose mean is its value."""

    def quantiles(self, features: Tensor) -> Tensor:
        """`[batch, quantile, action]`."""
        return super().values(features).reshape(features.shape[0], -1, self.size)

    def values(self, features: Tensor) -> Tensor:
        return self.quantiles(features).mean(1)


def _legal_only(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)
