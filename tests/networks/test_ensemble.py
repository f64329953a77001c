import pytest
import torch
from torch import nn

from lightning_rl import MLP, Ensemble, Residual, evaluating


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Bilinear(3, 3, 4), nn.BatchNorm1d(4)

    def forward(self, x, y):
        out = self.norm(self.body(x, y))
        return out[:, :1], out[:, 1:]


def tied():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer)


MEMBERS = {
    "perceptron": lambda: MLP(3, 1, [5]),
    "several outputs": lambda: MLP(3, 4, [5, 6], norm="layer"),
    "BatchNorm and PReLU": lambda: MLP(3, 2, [5], norm="batch", activation="PReLU"),
    "residual": lambda: Residual(3, 2, [4, 4, 6], norm="batch"),
    "more axes": lambda: nn.Sequential(nn.Unflatten(1, (3, 1)), nn.Linear(1, 2), nn.Softmax(1)),
    "no bias, in place": lambda: nn.Sequential(nn.Dropout(0.0, True), nn.Linear(3, 2, False)),
    "tied": tied,
    "two inputs and outputs": TwoHeads,
}


@pytest.mark.parametrize("name", MEMBERS)
def test_an_ensemble_computes_and_learns_what_its_members_would_alone(name):
    torch.manual_seed(0)
    together = Ensemble(MEMBERS[name], 3)
    torch.manual_seed(0)
    alone = nn.ModuleList(MEMBERS[name]() for _ in range(3))
    inputs = torch.randn(2 if name.startswith("two") else 1, 8, 3)

    def parts(output):
        return output if isinstance(output, tuple) else (output,)

    for training in (True, True, False):
        found = parts(together.train(training)(*inputs))
        expected = [parts(member.train(training)(*inputs.clone())) for member in alone]
        expected = tuple(map(torch.stack, zip(*expected, strict=True)))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        for network, outputs in ((together, found), (alone, expected)):
            network.zero_grad()
            sum(x.sin().mean() for x in outputs).backward()
            torch.optim.SGD(network.parameters(), 0.1).step()
    torch.testing.assert_close(together.member(1, *inputs), alone[1](*inputs), atol=1e-4, rtol=1e-4)


def test_copies_of_a_module_start_from_different_weights():
    first, second = Ensemble(nn.Linear(3, 1), 2)(torch.ones(1, 3))
    assert first != second


def test_evaluating_gives_each_layer_its_own_mode_back():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).eval())
    with evaluating(network):
        network(torch.randn(4, 2))
    assert [layer.training for layer in network] == [True, False]
    assert [int(layer.num_batches_tracked) for layer in network] == [0, 0]


def test_a_residual_block_adds_to_its_input():
    network = Residual(2, 2, [2], norm=None)
    embedding, block, _, output = network
    nn.init.zeros_(block.branch[-1].weight)
    nn.init.ones_(block.branch[-1].bias)
    x = torch.randn(3, 2)
    torch.testing.assert_close(network(x), output(embedding(x) + 1))
