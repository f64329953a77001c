"""`docs/lightning.md` lists every part that Lightning exports, and says what is true of each."""

import inspect
import logging
import os
import re
import signal
import socket
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks, loggers, plugins, profilers
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import SingleDeviceStrategy
from stable_baselines3.common.callbacks import CheckpointCallback

from lightning_rl import EnvDataModule, InputError, Trainer, load_policy
from lightning_rl.training import unsupported_parts
from tests.runs import ROOT, scalars, small
from tests.training.short import Reach, fit, record

HOMES = {
    callbacks: "callbacks",
    loggers: "logger",
    profilers: "profiler",
    plugins: "plugins",
    environments: "plugins",
}
EXPORTED = {
    name: (getattr(module, name), setting)
    for module, setting in HOMES.items()
    for name in getattr(module, "__all__", dir(module))
    if inspect.isclass(getattr(module, name))
}
ROWS = re.findall(r"(?m)^\| (`.*?) \| (.*?) \|", (ROOT / "docs/lightning.md").read_text("utf-8"))
LISTED = [(name, outcome) for names, outcome in ROWS for name in re.findall(r"\w+", names)]
TRACKERS = {"WandbLogger", "MLFlowLogger"}  # test_loggers.py trains with these
ARGUMENTS = {
    "EarlyStopping": {"monitor": "eval/mean_reward"},
    "LambdaCallback": {"on_train_end": lambda *_: print("called")},
    "OnExceptionCheckpoint": {"dirpath": "rescue"},
    "StochasticWeightAveraging": {"swa_lrs": 0.01, "swa_epoch_start": 1},
    "ThroughputMonitor": {"batch_size_fn": lambda batch: 5, "window_size": 2},
    "SLURMEnvironment": {"requeue_signal": signal.SIGUSR2},
    "CSVLogger": {"save_dir": "logs"},
    "TensorBoardLogger": {"save_dir": "logs"},
    "MixedPrecision": {"precision": "bf16-mixed", "device": "cpu"},
    **{name: {"filename": "times"} for name in EXPORTED if re.match("Sim|Adv|PyTorchP", name)},
}
# What shows that a part has done its work: text that it prints, a tag, or a file.
TRACES = {
    "DeviceStatsMonitor": "DeviceStatsMonitor.on_train_batch_end/cpu_percent",
    "LambdaCallback": "called",
    "LearningRateMonitor": "lr-RMSprop",
    "ModelCheckpoint": "run/checkpoints/epoch=1-step=20.ckpt",
    "ModelSummary": "Trainable params",
    "RichModelSummary": "Trainable params",
    "RichProgressBar": "Epoch 1",
    "TQDMProgressBar": "Epoch 1",
    "ThroughputMonitor": "train/device/samples_per_sec",
    "CSVLogger": "logs/lightning_logs/version_0/metrics.csv",
    "TensorBoardLogger": "logs/lightning_logs/version_0/events",
    "SimpleProfiler": "run/fit-times.txt",
    "AdvancedProfiler": "run/fit-times.txt",
    "PyTorchProfiler": "run/fit-times.txt",
}
EFFECTS = {
    "EarlyStopping": lambda trainer, part: part.best_score.isfinite(),
    "OnExceptionCheckpoint": lambda trainer, part: part in trainer.checkpoint_callbacks,
    "Timer": lambda trainer, part: part.time_elapsed("train") > 0,
    "PassThroughProfiler": lambda trainer, part: trainer.profiler is part,
    "Precision": lambda trainer, part: trainer.precision_plugin is part,
    "MixedPrecision": lambda trainer, part: trainer.precision == "bf16-mixed",
    **dict.fromkeys(
        ("WeightAveraging", "EMAWeightAveraging"),
        lambda trainer, part: part._average_model.n_averaged > 0,
    ),
    **dict.fromkeys(
        (f"{name}Environment" for name in ("Lightning", "TorchElastic", "Kubeflow", "LSF")),
        lambda trainer, part: trainer._accelerator_connector.cluster_environment is part,
    ),
    "SLURMEnvironment": lambda trainer, part: trainer.requeuing.signal == signal.SIGUSR2,
}


def listed_as(outcome):
    return [name for name, found in LISTED if found == outcome and name not in TRACKERS]


class Freeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.policy.actor.network[0])

    def finetune_function(self, model, epoch, optimizer):
        pass


def train_with(name):
    cls, setting = EXPORTED[name]
    part = (Freeze if name == "BaseFinetuning" else cls)(**ARGUMENTS.get(name, {}))
    options = {"max_steps": 20, "val_check_interval": 10, "log_every_n_steps": 5, "run_dir": "run"}
    trainer = Trainer(
        accelerator="cpu", enable_progress_bar="Bar" in name, **options, **{setting: part}
    )
    trainer.fit(small("A2C"), EnvDataModule(Reach, eval_episodes=1))
    assert (record()["status"], record()["step"]) == ("finished", 20)
    load_policy("run")
    return trainer, part


def test_the_table_lists_each_exported_class_once():
    assert sorted(name for name, _ in LISTED) == sorted(EXPORTED)
    assert {outcome for _, outcome in LISTED} == {"Works", "Partly", "Refused", "Base", "Not run"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", listed_as("Works"))
def test_a_part_that_is_listed_as_working_trains(name, capsys, caplog, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    if name == "LSFEnvironment":
        Path("hosts").write_text(f"launcher\n{socket.gethostname()}\n")
        os.environ |= {"LSB_JOBID": "1", "LSB_DJOB_RANKFILE": "hosts", "JSM_NAMESPACE_SIZE": "1"}
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    trainer, part = train_with(name)
    printed = "".join(capsys.readouterr()) + caplog.text
    assert "trainer.callbacks" not in printed
    if name in EFFECTS:
        assert EFFECTS[name](trainer, part)
    else:
        assert TRACES[name] in f"{printed} {list(scalars('run'))} {list(Path().rglob('*'))}"


@pytest.mark.parametrize("name", listed_as("Partly"))
def test_a_part_that_works_partly_says_so(name, capsys):
    train_with(name)
    assert "trainer.callbacks: " in capsys.readouterr().err


@pytest.mark.parametrize("name", listed_as("Refused"))
def test_a_refused_part_is_named_before_anything_is_written(name):
    cls, setting = EXPORTED[name]
    # Its constructor is skipped: some need other packages, and XLAProfiler's starts a server.
    stand_in = type(name, (cls,), {"__init__": lambda self: None, "__del__": lambda self: None})
    stand_in.__abstractmethods__ = frozenset()
    with pytest.raises(InputError, match=rf"trainer\.{setting}: {name} \w+ \w+"):
        fit(10, **{setting: stand_in()})
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", [*listed_as("Not run"), *listed_as("Base")])
def test_the_other_classes_are_accepted(name):
    cls, setting = EXPORTED[name]
    unsupported_parts.check_class(setting, cls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [CheckpointCallback(1, "x")]}, "written for Stable-Baselines3"),
        ({"callbacks": [callbacks.Timer]}, r"is a class. Pass an object: Timer\(\)"),
        ({"callbacks": [print]}, "is not a Lightning callback"),
        ({"callbacks": [callbacks.Timer(), callbacks.Timer()]}, "more than one stateful"),
        ({"logger": "wandb"}, "is not a Lightning logger"),
        ({"accelerator": "mps"}, "mps lacks the float64"),
        ({"strategy": SingleDeviceStrategy(torch.device("mps"))}, "mps lacks the float64"),
        ({"accelerator": "tpu"}, "TPUs are not supported"),
        ({"accelerator": "hpu"}, "hpu"),
    ],
)
def test_what_is_no_usable_part_is_refused_with_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        Trainer(**options)
