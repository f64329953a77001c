"""What the loop does on a GPU in steady state, counted on CPU tensors that stand in for a GPU's."""

import contextlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lightning_rl import SAC, Quadrotor, RunError, transfers
from lightning_rl.envs.environments import Environments
from lightning_rl.optim import fast_path
from lightning_rl.optim.cuda_graph import CudaGraphs
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.parts import SignalAt
from tests.runs import SMALL, assert_same_run, classic, small, train

WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "masked_scatter", "is_nonzero")
DATA = {"normalize_obs": True, "normalize_reward": True, "num_envs": 2}
SHORT = {**DATA, "max_episode_steps": 5}


class Tally(TorchDispatchMode, Callback):
    """Counts from step `first` to step `last`."""

    def __init__(self, events, first, last):
        super().__init__()
        self.events, self.span, self.stack = events, (first, last), contextlib.ExitStack()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(args[1], list)
        if name in WAITS or (
            by_mask and any(x is not None and x.dtype == torch.bool for x in args[1])
        ):
            self.events.append("read")
        elif name in ("mm", "addmm", "bmm", "index_select"):
            self.events.append("outside")
        return func(*args, **(kwargs or {}))

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.span[0]:
            self.events.clear()
            self.stack.enter_context(self)
        elif trainer.global_step == self.span[1]:
            self.stack.close()
            self.seen = list(self.events)
            self.counts = Counter(self.seen)


@pytest.fixture
def events(monkeypatch):
    """Takes the CPU for a GPU, whose graphs run their function again on the inputs' copies."""
    log = []

    def noting(owner, name, event):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: (log.append(event(*a)), method(*a, **k))[1]
        )

    def capture(self, arguments):
        saved = [x.detach().clone() for x in self._mutable]
        with torch.random.fork_rng():
            outputs = self._function(*arguments)
        for x, value in zip(self._mutable, saved, strict=True):
            x.data.copy_(value)

        def replay():
            log.append(self._name)
            with _disable_current_modes():
                for old, new in zip(outputs, self._function(*arguments), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)

        return SimpleNamespace(replay=replay), outputs

    monkeypatch.setattr(transfers, "HOST", None)
    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    for name in ("numpy", "tolist"):
        noting(torch.Tensor, name, lambda *_: "read")
    noting(Environments, "step", lambda *_: "step")
    return log


def test_off_policy_reads_only_its_action_and_updates_while_the_environments_step(
    events, monkeypatch
):
    tally, uploaded = Tally(events, 30, 50), []
    from_numpy = torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda x: (uploaded.append(x), from_numpy(x))[1])
    model = small("TD3", gradient_steps=4, return_steps=3, batch_size=13)
    train(model, "Pendulum-v1", 60, SHORT, compile=True, callbacks=[tally])
    # One graph holds the four updates and their sampling, and nothing waits for it before the step.
    assert tally.seen == ["step", "Acting", "read", "The update"] * 10
    assert {(x.shape, x.dtype.kind) for x in uploaded if 13 in x.shape} == {((4, 13), "i")}


@pytest.mark.parametrize(
    "name",
    ["DQN", "PPO", *(pytest.param(n, marks=pytest.mark.slow) for n in ("SAC", "A2C", "PQN"))],
)
def test_the_host_reads_once_for_each_vector_step(name, events):
    tally = Tally(events, 160, 320)
    model = small(name, **({"exploration": 0} if "Q" in name else {}))
    train(model, classic(name), 352, SHORT, compile=True, callbacks=[tally])
    assert tally.counts["step"] == 80
    assert tally.counts["read"] == 80


@pytest.mark.parametrize("name", ["SAC", "PPO", pytest.param("FlashSAC", marks=pytest.mark.slow)])
def test_with_a_tensor_environment_the_host_reads_nothing(name, events):
    tally = Tally(events, 64, 192)
    data = {**DATA, "env_kwargs": {"max_steps": 5}, "log_info": "distance", "frame_stack": 2}
    train(small(name), Quadrotor, 224, data, compile=True, callbacks=[tally])
    assert tally.counts["step"] == tally.counts["Acting"] == 64 and not tally.counts["read"]


def test_graphs_and_the_replay_on_the_device_change_no_result_and_resume_exactly(events):
    def run(folder, **options):
        model = small("SAC", gradient_steps=2, return_steps=2, buffer_size=30)
        train(model, "Pendulum-v1", 60, SHORT, run_dir=folder, **options)
        return model.state_dict()

    torch.testing.assert_close(run("whole", compile=True), run("eager"), rtol=1e-3, atol=1e-5)
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(40)])
    run("parts")
    assert_same_run("eager", "parts")


def test_a_scheduled_gamma_is_applied_outside_the_graph_and_adds_no_read(events):
    tally = Tally(events, 30, 50)
    model = small("DQN", gamma={"start": 0.5, "end": 0.9}, train_freq=1, exploration=0)
    train(model, "CartPole-v1", 60, SHORT, compile=True, callbacks=[tally])
    assert tally.counts["read"] == tally.counts["The update"] == 10
    assert tally.counts["outside"] >= 10 and model.replay.gamma == 0.9


def test_a_loss_that_is_read_late_still_stops_the_run_before_it_is_saved(events):
    class Failing(SAC):
        def update(self, batch):
            return {**super().update(batch), "own_loss": torch.tensor(1.0) / (self.steps != 33)}

    with pytest.raises(RunError, match="own_loss is inf at step 33"):
        train(Failing(**SMALL["SAC"]), "Pendulum-v1", 99, run_dir="run", checkpoint_interval=30)
    assert read_checkpoint(Path("run/last.ckpt"))["global_step"] == 30


def test_an_action_that_is_not_finite_never_reaches_the_environment(events):
    class Spoiling(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            model.policy.actor.network[0].bias.data[:] = torch.nan

    with pytest.raises(RunError, match="action is not finite"):
        train(small("A2C"), "Pendulum-v1", 99, callbacks=[Spoiling()])
    assert events.count("step") == 5


def test_a_graph_sees_an_input_that_was_refilled_in_place(events):
    graphs, x = CudaGraphs(lambda _, x: (x + 1,)), torch.zeros(())
    assert [graphs(None, x.add_(1))[0].item() for _ in range(3)] == [2, 3, 4]


def test_a_replay_that_is_too_large_for_the_gpu_says_where_it_lies(monkeypatch, capsys):
    model = small("SAC")
    monkeypatch.setattr(transfers, "device_with_room", lambda *_: torch.device("cpu", 0))
    train(model, Quadrotor, 30, {"num_envs": 2})
    assert model.replay.storage.place.in_numpy and model.feed.updates == 5
    assert "it lies on the host" in capsys.readouterr().err
