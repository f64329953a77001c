"""The dueling head of Wang et al. (2016), arXiv:1511.06581."""

from torch import Tensor, nn


class Dueling(nn.Module):
    """Separate value and advantage streams, eq. 9. With several values, each has its advantages."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: Tensor) -> Tensor:
        advantage: Tensor = self.advantage(features)
        value: Tensor = self.value(features)
        advantage = advantage.unflatten(1, (value.shape[1], -1))
        return (value[..., None] + advantage - advantage.mean(2, keepdim=True)).flatten(1)
