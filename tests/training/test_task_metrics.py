"""Success, `log_info` and scenarios: in scores, files, `best.ckpt`, figures and tuning."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch import Callback

from lightning_rl import InputError, evaluate, report
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint
from lightning_rl.storage.tables import append_rows, read_columns, trim_table
from tests.parts import SignalAt
from tests.runs import assert_same_run, cli, scalars, small, train
from tests.toys import Toy, Walker


class Costly(Toy):
    """Its episodes have two steps and then four. Odd steps cost `price` times their number."""

    def __init__(self, price=1.0):
        super().__init__()
        self.price, self.limit = price, 4

    def reset(self, **options):
        self.limit = 6 - self.limit
        return super().reset(**options)

    def info(self):
        return {"cost": self.price * self.t if self.t % 2 else None, "is_success": self.t == 4}


DATA = {"eval_episodes": 2, "log_info": ["cost"], "eval_scenarios": {"dear": {"price": 10}}}


class Prices(Callback):
    def on_validation_start(self, trainer, model):
        price = {5: 3, 10: 1, 15: 2}[trainer.global_step]
        trainer.datamodule.set_attr("price", price, evaluation=True)


def test_a_key_is_averaged_within_each_episode_and_then_over_them_everywhere(capsys):
    model = small("A2C")
    train(model, Costly, 10, DATA, run_dir="run")
    # The means are 1 and (1 + 3) / 2. That over all steps would be 5 / 3.
    expected = {"eval/cost": 1.5, "eval/dear/cost": 15, "eval/success_rate": 0.5}
    assert model.scores.info == evaluate(model.policy, Costly, 2, log_info=["cost"]).info
    assert model.scores.info == {"cost": 1.5} and model.scenario_scores["dear"].info["cost"] == 15
    (row,) = csv.DictReader(Path("run/evaluations.csv").read_text().splitlines())
    for tag, value in expected.items():
        assert float(row[tag]) == scalars("run")[tag][0][1] == value
    assert read_columns(Path("run/episodes.csv"))["is_success"].tolist() == [0, 1, 0]
    env = f"{__file__}:Costly"
    assert cli("validate", "--ckpt_path", "run", "--data.env", env, "--output", "s.json") == 0
    assert json.loads(Path("s.json").read_text())["dear/cost"] == 15
    assert "eval/dear/cost" in capsys.readouterr().out


@pytest.mark.parametrize(("mode", "step"), [("min", 10), ("max", 5)])
def test_any_metric_chooses_the_best_checkpoint_and_is_drawn(mode, step):
    options = {"monitor": {"metric": "eval/cost", "mode": mode}, "callbacks": [Prices()]}
    train(small("A2C"), Costly, 15, DATA, run_dir="run", val_check_interval=5, **options)
    assert read_checkpoint(Path("run/best.ckpt"))[SECTION]["steps"] == step
    figure, (row,) = report("run", "out", metric="eval/cost", mode=mode)
    assert figure.axes[0].lines[0].get_ydata().tolist() == [4.5, 1.5, 3]
    assert (row["final_mean"], row["best_mean"]) == (3, {"min": 1.5, "max": 4.5}[mode])
    assert "Final cost" in Path("out/summary.md").read_text()
    assert report("run", metric="rollout/success_rate")[1][0]["final_mean"] == 0.4
    with pytest.raises(InputError, match=r"no run has logged eval/cst\. Did you mean eval/cost"):
        report("run", metric="eval/cst")


def test_a_resume_is_exact_and_another_monitor_starts_the_choice_again():
    def run(folder, steps=40, **options):
        data = {"eval_episodes": 2, "log_info": "position", "resume_env": "replay"}
        data["eval_scenarios"] = {"same": None}
        options = {"monitor": "eval/same/position", "val_check_interval": 10, **options}
        train(small("A2C"), Walker, steps, data, run_dir=folder, **options)

    run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(25)])
    run("parts")
    assert_same_run("whole", "parts")
    run("parts", 50, monitor="rollout/ep_len_mean")
    assert Path("parts/best_until_40.ckpt").exists()
    assert read_checkpoint(Path("parts/best.ckpt"))[SECTION]["steps"] == 50


@pytest.mark.parametrize(
    ("data", "monitor", "message"),
    [
        (DATA, "eval/cots", "eval/cots is never logged. Did you mean eval/cost"),
        ({"eval_episodes": 0}, "eval/mean_reward", "Evaluation is off"),
        ({**DATA, "log_info": "waste"}, "eval/waste", "has had no 'waste'"),
        (DATA, {"metric": "eval/cost", "mode": "low"}, "trainer.monitor.mode"),
        ({**DATA, "log_info": "mean_reward"}, None, "eval/mean_reward is taken"),
        ({**DATA, "eval_scenarios": {"dear": {"prize": 1}}}, None, "eval_scenarios.dear.*prize"),
        ({**DATA, "eval_scenarios": ["dear"]}, None, "expected names with"),
    ],
)
def test_a_metric_or_scenario_that_cannot_be_had_is_refused_early(data, monitor, message):
    with pytest.raises(InputError, match=message):
        train(small("A2C"), Costly, 100, data, monitor=monitor, val_check_interval=5)
    # What `info` holds shows only in the first evaluation. The rest is known before the run.
    for path in Path().rglob("evaluations.csv"):
        assert monitor == "eval/waste" and read_columns(path)["step"].tolist() == [5]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: text.replace("nan", ""),
        lambda text: "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda text: text + "40,1,1,1,1,1,1.5",
        lambda text: text + "40,1,1,1,1,1,1.5,0.25,na",
    ],
    ids=["as written", "blank", "spreadsheet", "cut", "cut in nan"],
)
def test_columns_that_join_later_survive_a_spreadsheet_and_a_resume(resave):
    path, key = Path("evaluations.csv"), "eval/Kosten €"
    fixed = ["step", "mean_reward", "std_reward", "min_reward", "max_reward", "mean_length"]

    def add(step, **further):
        row = [step, 1, 1, 1, 1, 1, 1.5, *further.values()]
        append_rows(path, [row], names=[*fixed, "seconds", *further])

    add(10)
    add(20, **{key: 0.25})
    add(30, **{"eval/success_rate": 0.5})
    path.write_bytes(resave(path.read_text("utf-8")).encode())
    np.testing.assert_array_equal(read_columns(path)[key], [np.nan, 0.25, np.nan])
    trim_table(path, 20)
    add(30, **{key: 0.75})
    np.testing.assert_array_equal(read_columns(path)[key], [np.nan, 0.25, 0.75])
    assert list(Path().iterdir()) == [path]
