"""Large products take the processor's fastest route, and a resume keeps to the run's."""

import pytest
import torch
from torch import nn

from lightning_rl import Ensemble
from lightning_rl.optim import fast_path, products
from lightning_rl.optim.fast_path import FastPath
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import small, train

INTEL, ZEN_3 = {"GenuineIntel", "avx512f"}, {"AuthenticAMD", "avx2"}
ZEN_5 = {"AuthenticAMD", "avx512f", "avx512_bf16"}


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye, self.layer = nn.Conv2d(2, 4, 2), nn.Linear(64, 64)
        self.critics = Ensemble(lambda: nn.Sequential(nn.Linear(64, 32)), 2)

    def gradients(self, images):
        loss = self.critics(self.layer(self.eye(images).flatten(1)).tanh()).square().mean()
        return torch.autograd.grad(loss, list(self.parameters()))


@pytest.mark.parametrize(
    ("route", "least", "most"),
    [pytest.param("onednn", 0, 1e-5, marks=pytest.mark.slow), ("bfloat16", 1e-4, 2e-2)],
)
def test_gradients_are_those_of_float32_within_a_routes_rounding(route, least, most, monkeypatch):
    monkeypatch.setattr(products, "LARGE", 1)
    torch.manual_seed(0)
    learner, images, path = Learner(), torch.randn(32, 2, 5, 5), FastPath(compiled=True)
    path.route = route
    path.run(learner.gradients, images)
    with torch.profiler.profile() as profile:
        found = path.run(learner.gradients, images)
    names = {event.key for event in profile.key_averages()}
    assert path.compiled and ("lightning_rl::product" in names) == (route == "onednn")
    for ours, true in zip(found, learner.gradients(images), strict=True):
        assert ours.dtype == torch.float32 and least <= (ours - true).norm() / true.norm() < most


@pytest.mark.parametrize("route", ["onednn", "bfloat16"])
def test_only_a_large_product_is_rerouted(route):
    def rerouted(*sizes):
        operands = (torch.ones(2, *sizes[:2]), torch.ones(2, *sizes[1:]))
        found = products.rerouted(route, torch.ops.aten.bmm.default, operands)
        return found and found(*operands).unique().tolist()

    assert rerouted(256, 256, 256) == [256]
    assert rerouted(64, 64, 64) is rerouted(8192, 1024, 1) is None


@pytest.fixture
def route_of(monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)

    def run(processor, steps=10, **options):
        monkeypatch.setattr(products, "_processor", lambda: processor)
        model = small("SAC", learning_starts=99)
        trainer = train(model, "Pendulum-v1", steps, compile=True, run_dir="run", **options)
        saved = read_checkpoint(trainer.run_dir / "last.ckpt")["lightning_rl"]["progress"]["route"]
        assert saved == model.updater.fast_path.route
        return saved

    return run


@pytest.mark.parametrize(
    ("processor", "precision", "route"),
    [
        (INTEL, "auto", "default"),
        ({*INTEL, "amx_bf16"}, "auto", "bfloat16"),
        (ZEN_3, "auto", "default"),
        (ZEN_5, "auto", "bfloat16"),
        (ZEN_5, "32-true", "onednn"),
        (ZEN_5, "bf16-mixed", "default"),
    ],
)
def test_the_route_follows_the_processor_and_is_printed(
    processor, precision, route, route_of, capsys
):
    assert route_of(processor, precision=precision) == route
    assert ("products in bfloat16" in capsys.readouterr().err) == (route == "bfloat16")


def test_a_resume_keeps_its_route_where_the_processor_has_it(route_of, capsys):
    assert route_of(INTEL, precision="auto") == route_of(ZEN_5, 20) == "default"
    assert route_of(ZEN_5, 30, ckpt_path="run", precision="32-true") == "onednn"
    assert (
        route_of(ZEN_5, 40, ckpt_path="run", precision="auto") == route_of(ZEN_5, 50) == "bfloat16"
    )
    capsys.readouterr()
    assert route_of(INTEL, 60) == "default" and "rounds differently" in capsys.readouterr().err
