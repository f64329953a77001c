"""Statistics across environments against arithmetic, and baselines and names in a report."""

import json
from pathlib import Path

import numpy as np
import pytest

from lightning_rl import InputError, report
from lightning_rl.studies import aggregates
from tests.runs import cli
from tests.studies.test_report import fake_run, rows

FINALS = {
    "ours": {"A-v0": [2, 6, 10, 14], "B-v0": [-100, -50, -50, 0]},
    "$theirs": {"A-v0": [0, 2, 4, 6], "B-v0": [-100, -100, -100, -100]},
}
ENDS = "env,low,high\nA-v0,0,10\nB-v0,-100,0.0\nC-v0,0,1\n"


@pytest.fixture
def runs():
    for name, envs in FINALS.items():
        for env, finals in envs.items():
            for seed, final in enumerate(finals):
                fake_run(f"runs/{name}/{env}/{seed}", [-100, final], seed, name, env=env)


def values():
    found = rows("out/aggregate.csv")
    return {(row["statistic"], row["group"]): float(row["value"]) for row in found}


@pytest.mark.parametrize(
    "ends",
    [
        ENDS.encode(),
        ENDS.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-16"),
        b"Scales\nHigh, Env, Low\n10, A-v0, 0\n\n0, B-v0, -100",
    ],
    ids=["plain", "spreadsheet", "typed"],
)
def test_the_aggregates_equal_values_worked_out_by_arithmetic(runs, ends):
    Path("ends.csv").write_bytes(ends)
    assert cli("report", "runs", "--aggregate", "--normalize", "ends.csv", "--output", "out") == 0
    # Ours are 0.2, 0.6, 1, 1.4 and 0, 0.5, 0.5, 1. Theirs are 0, 0.2, 0.4, 0.6 and four of 0.
    expected = {("IQM", "ours"): (0.5 + 0.5 + 0.6 + 1) / 4, ("IQM", "$theirs"): 0.2 / 4}
    expected |= {("mean", "ours"): (0.8 + 0.5) / 2, ("optimality gap", "ours"): (0.3 + 0.5) / 2}
    # Of the 16 pairs, theirs wins 2 and ties 2 on A, and ties 4 on B.
    expected[aggregates.IMPROVEMENT, "$theirs"] = (3 + 2) / 32
    assert {key: values()[key] for key in expected} == pytest.approx(expected)
    for name in ("aggregate", "profiles", "curves"):
        pdf = Path(f"out/{name}.pdf").read_bytes()
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert sorted(float(row["final"]) for row in rows("out/runs.csv"))[-2:] == [10, 14]


def test_the_bootstrap_redraws_within_each_environment():
    apart = [np.zeros(5), np.ones(5)]
    assert aggregates.with_interval(aggregates.mean, apart) == (0.5, 0.5, 0.5)
    # The mean of 400 fair coins has a standard deviation of 1 / 40, and of two such, sqrt(2) less.
    coins = [np.tile([0.0, 1.0], 200)] * 2
    _, low, high = aggregates.with_interval(aggregates.mean, coins)
    assert (low, high) == pytest.approx(
        (0.5 - 1.96 / 40 / 2**0.5, 0.5 + 1.96 / 40 / 2**0.5), abs=4e-3
    )


def test_the_median_and_the_profile_give_each_environment_one_vote():
    scores = [np.array([0.0, 1]), np.array([0.2] * 6), np.array([3.0])]
    assert aggregates.median(scores) == 0.5
    assert aggregates.profile(scores, np.array([0, 0.2, 1])) == pytest.approx([5 / 6, 1 / 2, 1 / 3])


@pytest.mark.parametrize(
    ("mode", "mean"), [("max", (8 / 14 + 0.5) / 2), ("min", (6 / 14 + 0.5) / 2)]
)
def test_without_a_file_the_worst_run_is_zero_and_the_best_is_one(runs, mode, mean, capsys):
    fake_run("runs/lone", [5], variant="lone")
    report("runs", "out", aggregate=True, mode=mode)
    assert values()["mean", "ours"] == pytest.approx(mean) and ("mean", "lone") not in values()
    assert "lone lacks an environment" in capsys.readouterr().err


def test_baselines_and_new_names_appear_in_the_figure_and_the_tables(runs, capsys):
    for env, score in (("A-v0", 7), ("B-v0", -20)):
        Path(f"{env}.json").write_text(json.dumps({"environment": env, "mean_reward": score}))
    lines = ["rule=A-v0.json", "rule=B-v0.json"]
    figure, table = report("runs", "out", baseline=lines, rename={"ours": "a=b"}, aggregate=True)
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["$theirs", "a=b", "rule"]
    assert "95% bootstrap interval" in legend.get_title().get_text()
    assert [panel.lines[-1].get_ydata()[0] for panel in figure.axes] == [7, -20]
    assert table[-1]["final_mean"] == -20 and values()["mean", "rule"] == pytest.approx(0.65)
    assert cli("report", "runs", "--baseline", lines[0], "--rename", "ours=x=y") == 0
    printed = capsys.readouterr().out
    assert "| A-v0 | rule | baseline |  | 7.0 |" in printed and "| x=y |" in printed


def test_a_searchs_trials_are_labelled_by_their_settings():
    for number, gamma in enumerate((0.9, 0.5)):
        fake_run(f"runs/{number}", [1], variant=f"trial_{number}", gamma=gamma)
    labels = [row["group"] for row in report("runs")[1]]
    assert labels == ["trial_1, gamma=0.5", "trial_0, gamma=0.9"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("env,low,high\nA-v0,0,1\nB-v1,0,1\n", {}, "one row for B-v0. Did you mean B-v1"),
        ("env,low,high\nA-v0,0,1\nB-v0,1,1\n", {}, "equal for B-v0"),
        ("env,low,high\nA-v0,0,x\n", {}, "row 2: high should be a number"),
        ("low,high\n0,1\n", {}, "no column named env"),
        (ENDS, {"rename": ["our=x"]}, "expected OLD=NEW for one of"),
        (ENDS, {"rename": ["ours=$theirs"]}, "would both be named"),
        (ENDS, {"baseline": ["rule=given"]}, "cannot read given"),
        ('{"mean_reward": 1, "environment": "C"}', {"baseline": ["given"]}, "names C, but"),
        ('{"cost": 1}', {"baseline": ["given"]}, "holds no mean_reward"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(runs, text, options, message):
    Path("given").write_text(text)
    with pytest.raises(InputError, match=message):
        report("runs", "out", aggregate=True, normalize="given", **options)
    assert not Path("out").exists()
