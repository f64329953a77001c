"""The compiled update equals the eager one, and what cannot compile says so in one line."""

import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from lightning_rl import DDPG
from lightning_rl.optim import fast_path
from lightning_rl.optim.fast_path import FastPath
from tests.parts import CautiousSAC, SignalAt, Tiny
from tests.runs import SMALL, assert_same_run, scalars, small, train
from tests.toys import Masked, Noise

FALLING = {"start": 1e-3, "end": 1e-4}
CAMERA = spaces.Dict(eye=spaces.Box(0, 255, (8, 8, 4), np.uint8), joint=spaces.Discrete(3))
CASES = {
    "SAC": (
        lambda **s: CautiousSAC(net_arch=[8], encoder=Tiny, **SMALL["SAC"], **s),
        "Pendulum-v1",
    ),
    "Discrete SAC": (functools.partial(small, "SAC"), Masked),
    "TD3": (functools.partial(small, "TD3", max_grad_norm=0.1, weight_decay=0.01), "Pendulum-v1"),
    "DQN": (
        functools.partial(
            small, "DQN", prioritized=True, double=True, dueling=True, random_shift=1
        ),
        functools.partial(Masked, observation_space=CAMERA),
    ),
    "Normalized DQN": (
        functools.partial(small, "DQN", random_shift=1),
        functools.partial(Masked, observation_space=CAMERA),
    ),
    "TQC": (functools.partial(small, "TQC"), "Pendulum-v1"),
    "CrossQ": (functools.partial(small, "CrossQ"), "Pendulum-v1"),
    "FlashSAC": (functools.partial(small, "FlashSAC"), "Pendulum-v1"),
    "QRDQN": (functools.partial(small, "QRDQN", noisy=True, dueling=True, double=True), Masked),
    "PQN": (functools.partial(small, "PQN"), functools.partial(Masked, observation_space=CAMERA)),
    "SAC with a GRU": (functools.partial(small, "SAC", memory="GRU"), "Pendulum-v1"),
    "RecurrentPPO": (functools.partial(small, "RecurrentPPO"), "Pendulum-v1"),
    "A2C": (functools.partial(small, "A2C"), Masked),
    "PPO": (
        functools.partial(small, "PPO", clip_range={"start": 0.01, "end": 0}, squash=True),
        Noise,
    ),
}


def run(case, **trainer):
    make, env = CASES[case]
    model = make(learning_rate=FALLING)
    data = {"normalize_obs": True, "max_episode_steps": 9, "resume_env": "replay"}
    data["normalize_images"] = case == "Normalized DQN"
    train(model, env, 64, data, **trainer)
    return model


ONE_OF_EACH_FAMILY = ("PPO", "SAC", "DQN")  # test_offline.py has the fourth


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=() if name in ONE_OF_EACH_FAMILY else pytest.mark.slow)
        for name in CASES
    ],
)
def test_compiled_equals_eager_and_resumes_exactly(case, capsys):
    eager = run(case, compile=False, run_dir="eager")
    compiled = run(case, compile=True, run_dir="compiled")
    printed = capsys.readouterr().err
    assert compiled.updater.fast_path.compiled and printed.count("Compiling the") == 1, printed
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=2e-5)
    for tag, points in scalars("eager").items():
        if tag.startswith("train/"):
            np.testing.assert_allclose(scalars("compiled")[tag], points, rtol=1e-3, atol=1e-5)
    with pytest.raises(SystemExit):
        run(case, compile=True, run_dir="parts", callbacks=[SignalAt(40)])
    assert run(case, run_dir="parts").updater.fast_path.compiled  # `auto` keeps the run's choice
    assert_same_run("compiled", "parts")


class Branching(DDPG):
    def actor_loss(self, batch):
        loss = super().actor_loss(batch)
        return loss if loss.item() > 0 else 2 * loss


class Hooked(Callback):
    calls = 0

    def on_before_optimizer_step(self, *_):
        self.calls += 1


@pytest.mark.parametrize(
    ("make", "callbacks", "reason"),
    [
        (functools.partial(Branching, **SMALL["DDPG"]), [], "test_fast_path.py:"),
        (functools.partial(small, "DDPG", optimizer="SGD"), [], "SGD does not compile"),
        (functools.partial(small, "DDPG"), [Hooked()], "Hooked defines on_before_optimizer_step"),
    ],
)
def test_what_cannot_compile_runs_eagerly_with_one_line(make, callbacks, reason, capsys):
    for folder in (True, False):
        train(make(), "Pendulum-v1", 30, compile=folder, run_dir=str(folder), callbacks=callbacks)
    lines = [line for line in capsys.readouterr().err.splitlines() if "runs eagerly" in line]
    assert len(lines) == 1 and reason in lines[0]
    assert_same_run("True", "False")
    assert all(callback.calls == 40 for callback in callbacks)


class Scaler:
    factor = 0.5

    def scale(self, x):
        return x * self.factor


def test_a_python_number_that_keeps_changing_is_never_frozen(capsys, monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    path, owner = FastPath(compiled=True), Scaler()
    for owner.factor in np.arange(0.5, 12).tolist():
        assert path.run(owner.scale, torch.ones(())) == owner.factor
    assert "keeps changing" in capsys.readouterr().err


def test_any_number_of_models_compile_in_one_process(monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    for size in range(2, 14):
        path = FastPath(compiled=True)
        path.run(Scaler().scale, torch.ones(size))
        assert path.compiled


def test_without_a_cpp_compiler_the_update_runs_eagerly(capsys):
    path = FastPath(compiled=True)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        assert path.run(Scaler().scale, torch.ones(17)).sum() == 8.5
    assert "no C++ compiler" in capsys.readouterr().err


def test_auto_does_not_compile_a_short_run():
    assert not run("A2C").updater.fast_path.compiled


@pytest.mark.parametrize("name", ["SAC", "DQN", "PPO", "RecurrentPPO"])
def test_bf16_keeps_float32_weights_and_sees_each_step(name):
    model, outputs = small(name, learning_rate=0.05), []
    update = model.update

    def watched(batch):
        layer = model.policy.actor.network[0]
        probe = torch.ones(1, layer.in_features)
        assert layer(probe).dtype == torch.bfloat16
        outputs.append(tuple(layer(probe).float().ravel().tolist()))  # a cast cache would go stale
        metrics = update(batch)
        assert all(value.dtype == torch.float32 for value in metrics.values())
        return metrics

    model.update = watched
    train(model, "CartPole-v1" if name == "DQN" else "Pendulum-v1", 32, precision="bf16-mixed")
    assert len(set(outputs)) == len(outputs) > 2


@pytest.mark.slow
def test_bf16_compiles():
    assert run("A2C", precision="bf16-mixed", compile=True).updater.fast_path.compiled


def test_16_bit_training_compiles_and_skips_the_steps_that_overflow(monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    runs = []
    for compiled in (False, True):
        scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=2)
        model = run("A2C", compile=compiled, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
        assert model.updater.fast_path.compiled == compiled
        steps = next(iter(model.optimizer.state.values()))["step"]
        runs.append((scaler.get_scale(), int(steps), model.state_dict()))
    assert runs[0][0] < 2**22 and 0 < runs[0][1] < 13
    torch.testing.assert_close(*runs, rtol=1e-2, atol=1e-3)


def test_a_rank_runs_eagerly_if_another_cannot_compile(capsys, monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    path = FastPath(compiled=True, all_agree=lambda compiled_here: False)
    assert path.run(Scaler().scale, torch.ones(())) == 0.5
    assert not path.compiled and "another rank cannot" in capsys.readouterr().err


def test_the_compiler_does_not_keep_a_finished_run_and_its_replay_alive(monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    model = small("DQN")
    train(model, "CartPole-v1", 30, compile=True)
    assert model.updater.fast_path.compiled
    replay = weakref.ref(model.replay)
    del model
    gc.collect()
    assert replay() is None
