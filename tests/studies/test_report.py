import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

from lightning_rl import InputError, report
from lightning_rl.storage import tables
from tests.runs import cli, small, train

FINALS = [3.0, 50, 4, 9, 1, 7, 20, 5]


def fake_run(
    folder, returns, seed=0, variant=None, status="finished", env="A-v0", threads=1, **model
):
    folder = Path(folder)
    folder.mkdir(parents=True)
    settings = {"seed_everything": seed, "model": {"class_path": "SAC", "init_args": model}}
    settings |= {"data": {"env": env, "eval_episodes": threads}, "trainer": {"threads": threads}}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    (folder / "run.json").write_text(json.dumps({"format": 1, "status": status}))
    (folder / "cell.json").write_text(json.dumps({"variant": variant}))
    steps = range(100, 100 * len(returns) + 1, 100)
    pairs = list(zip(steps, returns, strict=True))
    tables.append_rows(folder / "evaluations.csv", [(s, r, 2, 0, 0, 0, s / 10) for s, r in pairs])
    tables.append_rows(folder / "episodes.csv", [(s, -r, 5, s / 10) for s, r in pairs])


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(name):
    return [float(row[name] or "nan") for row in rows("figures/curves.csv")]


def test_the_statistics_equal_scipys():
    for seed, final in enumerate(FINALS):
        fake_run(f"runs/{seed}", [10, final], seed, threads=seed + 1)
    _, (row,) = report("runs", "figures")
    expected = stats.bootstrap((FINALS,), np.mean, n_resamples=2000, method="percentile", rng=0)
    assert (row["final_low"], row["final_high"]) == pytest.approx(expected.confidence_interval)
    assert (column("low")[1], column("high")[1]) == pytest.approx(expected.confidence_interval)
    assert (row["final_mean"], row["final_iqm"]) == (99 / 8, (4 + 5 + 7 + 9) / 4)
    assert (row["seeds"], row["best_mean"], row["seconds"]) == (8, 130 / 8, 20)
    assert {path.name for path in Path("figures").iterdir()} == {
        *("curves.png", "curves.pdf", "curves.csv", "summary.csv", "summary.md", "runs.csv")
    }


def test_an_unfinished_run_counts_in_the_curve_as_far_as_it_got_but_not_in_the_table():
    fake_run("runs/a", [1, 2, 3], 0)
    fake_run("runs/b", [3, 4], 1, status="running")
    fake_run("runs/c", [], 2, status="running")
    with Path("runs/b/evaluations.csv").open("a") as file:
        file.write("300,1")
    _, (row,) = report("runs", "figures")
    assert (column("mean"), column("runs")) == ([2, 3, 3], [2, 2, 1])
    assert (row["seeds"], row["unfinished"], row["final_mean"]) == (1, 1, 3)
    assert "Left out 1 run(s)" in Path("figures/summary.md").read_text()


def test_one_run_gets_the_spread_of_its_episodes_and_the_options_apply():
    fake_run("run", [1, 5, 9])
    report("run", "figures")
    assert (column("low"), column("high")) == ([-1, 3, 7], [3, 7, 11])
    assert (
        cli("report", "run", "--output=figures", "--metric=train", "--x=seconds", "--smooth=2") == 0
    )
    assert (column("seconds"), column("mean")) == ([10, 20, 30], [-1, -3, -7])


@pytest.mark.parametrize(
    ("key", "default", "other"),
    [
        ("data.normalize_images", False, True),
        ("model.return_steps", 1, 3),
        ("model.activation", "ReLU", "ELU"),
    ],
)
def test_a_run_from_before_a_setting_existed_joins_those_with_its_default(key, default, other):
    section, name = key.split(".")
    fake_run("runs/0", [1], 0)
    for seed, value in [(1, default), (2, other)]:
        fake_run(f"runs/{seed}", [1 + 2 * seed], seed)
        path = Path(f"runs/{seed}/config.yaml")
        settings = yaml.safe_load(path.read_text())
        settings[section].get("init_args", settings[section])[name] = value
        path.write_text(yaml.safe_dump(settings))
    for group_by in (None, key):
        _, table = report("runs", group_by=group_by)
        assert sorted((row["seeds"], row["final_mean"]) for row in table) == [(1, 5), (2, 2)]


def test_groups_and_panels_follow_the_learning_settings():
    for index, (env, gamma, tau) in enumerate(
        [("A", 10, 1), ("A", 9, 1), ("A", 9, 2), ("B", 9, 2)]
    ):
        fake_run(f"runs/{index}", [1, 2], env=env, gamma=gamma, tau=tau, same=0)
    figure, table = report("runs")
    labels = ["SAC, gamma=9, tau=1", "SAC, gamma=9, tau=2", "SAC, gamma=10, tau=1", "SAC"]
    assert [row["group"] for row in table] == labels
    assert [(axes.get_title(), axes.get_xlabel()) for axes in figure.axes] == [
        (e, "Environment steps") for e in "AB"
    ]
    assert [row["seeds"] for row in report("runs", group_by="model.gamma")[1]] == [2, 1, 1]


def test_names_stay_text():
    names = ["=1+1", "_a|b $\\oops$ <i>"]
    for index, name in enumerate(names):
        fake_run(f"runs/{index}", [1, 2], variant=name, env="$\\bad{$", gamma=index)
    figure, _ = report("runs", "figures")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names
    assert [row["group"] for row in rows("figures/summary.csv")] == ["'=1+1", names[1]]
    assert r"| \_a\|b \$\\oops\$ \<i\> |" in Path("figures/summary.md").read_text()


def test_a_real_run_is_reported():
    model = small("A2C")
    train(model, "CartPole-v1", 20, {"eval_episodes": 2}, run_dir="run")
    (row,) = report("run")[1]
    assert (row["environment"], row["group"]) == ("CartPole-v1", "A2C")
    assert row["final_mean"] == model.scores.mean_reward


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("empty", "empty holds no run"),
        ("nowhere", "nowhere is not a folder"),
        ("damaged", "damaged/evaluations.csv, row 2: mean_reward should be a number"),
        ("good --group_by model.gama", "Did you mean model.gamma?"),
        ("good --metric evil", "Did you mean eval?"),
    ],
)
def test_bad_input_is_named(words, message, capsys):
    Path("empty").mkdir()
    fake_run("good", [1], gamma=1)
    fake_run("damaged", [1])
    path = Path("damaged/evaluations.csv")
    path.write_text(path.read_text().replace("100,1,", "100,oops,"))
    assert cli("report", *words.split(), "--output", "figures") == 2
    assert message in capsys.readouterr().err and not Path("figures").exists()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(InputError, match=r'pip install "\.\[report\]"'):
        report("runs")


def test_a_run_does_not_count_before_its_first_point():
    fake_run("runs/early", [1, 2])
    fake_run("runs/late", [0, 0, 0, 30, 40], seed=1)
    lines = Path("runs/late/evaluations.csv").read_text().splitlines(keepends=True)
    Path("runs/late/evaluations.csv").write_text("".join([lines[0], *lines[4:]]))
    report("runs", "figures")
    assert (column("mean"), column("runs")) == ([2, 30, 40], [1, 1, 1])


def set_data(folder, **data):
    path = Path(folder, "config.yaml")
    settings = yaml.safe_load(path.read_text())
    settings["data"] |= data
    path.write_text(yaml.safe_dump(settings))


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("eval_env_kwargs", {"g": 1.0}, "{g: 1.0}"),
        ("eval_env", "B-v0", "B-v0"),
        ("eval_deterministic", False, "false"),
        ("eval_max_steps", 5, "5"),
    ],
)
def test_runs_that_are_scored_differently_get_their_own_rows(key, value, shown):
    fake_run("runs/plain", [1])
    fake_run("runs/other", [9])
    set_data("runs/other", **{key: value})
    for group_by, name in ((None, "SAC, "), (f"data.{key}", "")):
        finals = {row["group"]: row["final_mean"] for row in report("runs", group_by=group_by)[1]}
        assert finals.pop(f"{name}{key}={shown}") == 9 and list(finals.values()) == [1]


def test_runs_can_be_grouped_by_one_entry_of_a_mapping():
    for seed, g in enumerate([10, 2, 2]):
        fake_run(f"runs/{seed}", [seed], seed)
        set_data(f"runs/{seed}", eval_env_kwargs={"g": g, "other": seed})
    _, table = report("runs", group_by="data.eval_env_kwargs.g")
    assert [(row["group"], row["final_mean"]) for row in table] == [("g=2", 1.5), ("g=10", 0)]


def test_variants_with_equal_settings_stay_apart_and_a_plain_run_joins_an_only_variant():
    for seed, variant in enumerate([None, "one", "two"]):
        fake_run(f"runs/{seed}", [seed], seed, variant)
    for paths, seeds in (("12", {"one": 1, "two": 1}), ("01", {"one": 2})):
        _, table = report([f"runs/{name}" for name in paths])
        assert {row["group"]: row["seeds"] for row in table} == seeds


def test_sorting_episodes_by_their_return_does_not_change_the_report():
    fake_run("run", [])
    Path("run/episodes.csv").write_text(
        "My run\nstep\treward\tlength\tseconds\n20\t1\t5\t2\n10\t4\t5\t1\n20\t9\t5\t2"
    )
    (row,) = report("run", metric="train", smooth=1)[1]
    assert (row["max_steps"], row["final_mean"]) == (20, (1 + 9) / 2)
