"""Skipping the compiler's checks, and its tracing, changes no result."""

import functools
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch._dynamo.utils import counters

from lightning_rl import DDPG, TD3
from lightning_rl.optim import direct_calls, fast_path, stored_plans
from lightning_rl.training import hardware
from tests.runs import SMALL, assert_same_run, small, train


@pytest.fixture
def checked_calls(monkeypatch):
    """Graphs are traced but not compiled. The list grows with each call that is checked."""
    calls, planned = [], direct_calls._planned
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    monkeypatch.setattr(direct_calls, "_planned", lambda *x: calls.append(1) or planned(*x))
    return calls


def run(model, folder, **options):
    data = {"normalize_obs": True, "normalize_reward": True, "eval_episodes": 1}
    options |= {"compile": True, "run_dir": folder, "val_check_interval": 16}
    train(model, "Pendulum-v1", 48, {**data, "max_episode_steps": 9}, **options)


class Subclass(TD3):
    pass


def test_direct_calls_give_the_run_that_checked_ones_give(checked_calls):
    settings = {"net_arch": [8], **SMALL["TD3"], "gradient_steps": 3, "return_steps": 2}
    run(TD3(**settings), "direct")
    assert len(checked_calls) == 4  # two with the actor's turn, and two without
    run(Subclass(**settings), "checked")
    assert len(checked_calls) == 4
    assert_same_run("direct", "checked")


def test_what_a_callback_changes_is_seen(checked_calls):
    def freeze(trainer, model, *_):
        if trainer.global_step == 30:
            model.tau, freeze.target = 0.0, model.target_actor.copy.network[0].weight.clone()

    model = small("DDPG", gradient_steps=4)
    run(model, "run", callbacks=[LambdaCallback(on_train_batch_end=freeze)])
    assert torch.equal(model.target_actor.copy.network[0].weight, freeze.target)
    assert len(checked_calls) < 2 * 28  # about one of each round's four


class Naming(stored_plans.StoredPlans):
    def load(self, call):
        raise LookupError(self._path(call))


def stored_name(model, monkeypatch):
    monkeypatch.setattr(hardware, "StoredPlans", Naming)
    with pytest.raises(LookupError) as raised:
        train(model, "Pendulum-v1", 21, compile=True)
    return raised.value.args[0]


def test_a_stored_update_serves_only_the_code_and_the_numbers_that_it_was_traced_with(monkeypatch):
    name = functools.partial(stored_name, monkeypatch=monkeypatch)
    changed, usual = small("DDPG"), name(small("DDPG"))
    changed.tau = 0.5
    assert isinstance(usual, Path) and name(small("DDPG", learning_rate=0.1)) == usual
    assert name(changed) not in (usual, None)
    monkeypatch.setattr(DDPG, "target_action", lambda self, x: -self.target_actor(x))
    assert name(small("DDPG")) is None


def test_a_second_run_traces_nothing_and_is_the_same_run():
    run(small("A2C", net_arch=[]), "first")
    counters.clear()
    run(model := small("A2C", net_arch=[]), "second")
    assert model.updater.fast_path.compiled and not counters["stats"]["unique_graphs"]
    assert_same_run("first", "second")
