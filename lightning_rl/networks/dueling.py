"""The dueling head of Wang et al. (2016), arXiv:1511.06581."""

from torch import Tensor, nn


class Dueling(nn.Module):
    """Separate value and advantage streams, eq. 9."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: Tensor) -> Tensor:
        advantage: Tensor = self.advantage(features)
        value: Tensor = self.value(features)
        return value + advantage - advantage.mean(1, keepdim=True)
