"""Loggers get the settings. A resume goes on with the same run, and a fork starts a new one."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.parts import FailAt
from tests.runs import fingerprint, scalars
from tests.training.short import fit, record

SCORE = "eval/mean_reward"


def evaluated_at(version):
    folder = Path(f"logs/lightning_logs/version_{version}")
    if not (folder / "metrics.csv").exists():
        return [step for step, _ in scalars(folder)[SCORE]]
    with (folder / "metrics.csv").open() as file:
        return [int(row["step"]) for row in csv.DictReader(file) if row[SCORE]]


def settings_in_events(folder):
    content = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    return {key: value.string_value or value.number_value for key, value in start.hparams.items()}


@pytest.mark.parametrize("version", [None, 0])
@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_version_gets_the_settings_goes_on_and_is_not_shared_with_a_fork(kind, version):
    for steps in (10, 20):
        fit(steps, logger=kind("logs", version=version))
    parent = Path("logs/lightning_logs/version_0")
    settings, before = yaml.safe_load((parent / "hparams.yaml").read_text()), fingerprint(parent)
    assert settings["model"]["init_args"]["learning_rate"] == 0.01
    assert (settings["trainer"]["max_steps"], settings["data"]["num_envs"]) == (20, 1)
    if kind is TensorBoardLogger:
        assert settings_in_events(parent)["model/init_args/learning_rate"] == 0.01
    for steps in (30, 40):
        fit(steps, logger=kind("logs", version=version), ckpt_path="run", run_dir="fork")
    assert (evaluated_at(0), evaluated_at(1)) == ([10, 20], [30, 40])
    assert fingerprint(parent) == before


def test_the_runs_own_tensorboard_shows_the_settings_of_its_latest_launch():
    fit(10)
    fit(20)
    fit(30, ckpt_path="run", run_dir="fork")
    for folder, steps in (("run", 20), ("fork", 30)):
        settings = settings_in_events(folder)
        assert (settings["trainer/max_steps"], settings["model/init_args/net_arch"]) == (
            steps,
            "[8]",
        )
        points = EventAccumulator(folder).Reload().Scalars(SCORE)
        assert [point.step for point in points] == list(range(10, steps + 1, 10))


def test_rows_past_the_checkpoint_are_not_logged_twice():
    with pytest.raises(ZeroDivisionError):
        fit(40, FailAt(35), logger=CSVLogger("logs"), checkpoint_interval=20)
    assert evaluated_at(0) == [10, 20, 30]
    fit(40, logger=CSVLogger("logs"))
    assert evaluated_at(0) == [10, 20, 30, 40]


def test_a_metrics_file_in_another_form_is_kept_aside(capsys):
    fit(10, logger=CSVLogger("logs"))
    path = Path("logs/lightning_logs/version_0/metrics.csv")
    path.write_text(text := path.read_text().replace(",", ";"))
    fit(20, logger=CSVLogger("logs"))
    assert [kept.read_text() for kept in path.parent.glob("metrics.*.csv")] == [text]
    assert evaluated_at(0) == [20] and "saved in another form" in capsys.readouterr().err


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """Offline, with no error reports and no probe of the machine, which can ask a cloud's host."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    variables |= dict.fromkeys(("_DISABLE_STATS", "_DISABLE_META", "_DISABLE_MACHINE_INFO"), "true")
    variables |= {
        f"{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_", "ARTIFACT_")
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield wandb
    wandb.finish()
    wandb.teardown()


@pytest.mark.parametrize("given", [None, "mine"])
def test_wandb_has_one_run_for_a_resume_and_another_for_a_fork(given, wandb):
    def launch(steps, **options):
        fit(steps, logger=(logger := WandbLogger(id=given)), **options)
        run = logger.experiment
        assert run.offline and run.settings.x_disable_stats and run.settings.x_disable_meta
        assert run.config["trainer"]["max_steps"] == steps
        assert run.config["model"]["init_args"]["learning_rate"] == 0.01
        return run.id

    first = launch(10)
    wandb.finish()  # as the end of a process does
    assert launch(20) == first == (given or first)
    fork = launch(30, ckpt_path="run", run_dir="fork")
    assert launch(40, run_dir="fork") == fork != first
    if given is None:
        Path("run/run.json").write_text(json.dumps({**record(), "wandb": [None, "../../x"]}))
        assert launch(30).isalnum()


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    """Makes loggers on a local folder. Telemetry is off before MLflow is imported."""
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"file:{tmp_path / 'mlruns'}")
    return lambda **options: MLFlowLogger(tracking_uri=uri, **options)


def test_mlflow_has_one_run_for_a_resume_with_other_settings_and_another_for_a_fork(mlflow):
    fit(10, logger=(first := mlflow()))
    fit(20, logger=mlflow())
    for steps in (30, 40):
        fit(steps, logger=(fork := mlflow(run_id=first.run_id)), ckpt_path="run", run_dir="fork")
    client = first.experiment
    assert len(client.search_runs([first.experiment_id])) == 2
    for logger, steps in ((first, [10, 20]), (fork, [30, 40])):
        assert [point.step for point in client.get_metric_history(logger.run_id, SCORE)] == steps
        data = client.get_run(logger.run_id).data
        assert data.params["model/init_args/learning_rate"] == "0.01"
        lengths = data.params["trainer/max_steps"], data.tags["now/trainer/max_steps"]
        assert lengths == tuple(map(str, steps))


def test_a_run_whose_mlflow_run_is_gone_gets_a_new_one(mlflow):
    fit(10, logger=(first := mlflow()))
    shutil.rmtree(Path("mlruns", first.experiment_id, first.run_id))
    fit(20, logger=(second := mlflow()))
    assert second.run_id != first.run_id
