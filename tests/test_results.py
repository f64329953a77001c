"""What is published follows from the kept measurements, and those from today's presets."""

import json
import shutil
from pathlib import Path

import pytest

from benchmarks import results
from lightning_rl import report
from lightning_rl.config import merging, presets
from lightning_rl.config.config_file import read_config
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint
from lightning_rl.storage.migrations import migrate_settings
from lightning_rl.storage.run_folder import BEST, CONFIG
from lightning_rl.storage.tables import EVALUATIONS
from tests.runs import ROOT, cli

PRETRAINED = sorted(ROOT.glob("checkpoints/pretrained/*.ckpt"))
SCORED = [path for path in PRETRAINED if path.stem != "ppo_connect_four"]


@pytest.fixture(scope="module")
def groups():
    return results.measured()


def test_the_table_and_the_presets_scores_are_those_of_the_kept_runs(groups, capsys):
    assert results.PAGE.read_text("utf-8").count(results.table(groups)) == 1
    scores = results.preset_scores(groups)
    assert cli("presets") == 0
    for line in capsys.readouterr().out.splitlines()[1:-2]:
        assert line.endswith(scores.pop(line.split(".yaml")[0], "  -"))
    assert not scores


def test_the_figure_draws_one_curve_of_three_seeds_for_each_algorithm_and_task():
    _, table = report(results.unpack("algorithms", Path("algorithms")))
    curves = sorted((row["group"], row["seeds"]) for row in table)
    assert curves == sorted([(name, 3) for name in ("A2C", "PPO", "DDPG", "TD3", "SAC")] * 3)


def test_no_preset_has_changed_since_it_was_measured(groups):
    for run in (run for runs in groups for run in runs):
        migrate_settings(run.settings, 2)
        now = merging.merge(merging.from_file(presets.FOLDER / f"{run.preset}.yaml"))
        assert within(now["model"]["init_args"], run.settings["model"]["init_args"]), run.folder
        assert within(now["data"], run.settings["data"]), run.folder


def within(part, whole):
    if isinstance(part, dict):
        return all(key in whole and within(value, whole[key]) for key, value in part.items())
    return part == whole


def test_a_studys_runs_are_scored_once_and_kept_whole(monkeypatch):
    monkeypatch.setattr(results, "KEPT", Path())
    shutil.copytree(ROOT / "tests/formats/1/A2C", "single_runs/a2c")
    for _ in range(2):
        results.keep(Path("single_runs"))
    (run,) = results.load("single_runs")
    assert (run.preset, run.variant, len(run.scores[BEST]["rewards"])) == ("a2c", "A2C", 100)
    source, copy = Path("single_runs", run.folder), results.unpack("single_runs", Path("copy"))
    assert read_config(copy / run.folder / CONFIG) == read_config(source / CONFIG)
    assert (copy / run.folder / EVALUATIONS).read_text() == (source / EVALUATIONS).read_text()


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.stem == "dqn_pong")) for p in SCORED],
    ids=lambda path: path.stem,
)
def test_a_pretrained_policy_earns_its_published_score(path, groups):
    settings = read_checkpoint(path)[SECTION]["settings"]
    (run,) = (
        run
        for runs in groups
        for run in runs
        if (run.preset, run.settings["seed_everything"]) == (path.stem, settings["seed_everything"])
        and run.settings["trainer"]["max_steps"] == settings["trainer"]["max_steps"]
    )
    published = run.scores[BEST]["rewards"]
    assert cli("validate", "--ckpt_path", path, "--data.eval_episodes=5", "--output=s.json") == 0
    # Another CPU rounds differently, and a hopper amplifies that, so single episodes may differ.
    earned = json.loads(Path("s.json").read_text())["rewards"]
    low = sorted(published)[len(published) // 10]
    assert sorted(earned)[2] >= low - 0.1 * abs(low)


def test_the_pretrained_pong_policy_loads_and_plays():
    path = ROOT / "checkpoints/pretrained/dqn_pong.ckpt"
    brief = ["--data.eval_episodes=1", "--data.eval_max_steps=10", "--output=s.json"]
    assert cli("validate", "--ckpt_path", path, *brief) == 0
    assert json.loads(Path("s.json").read_text())["lengths"] == [10]


def test_the_pretrained_connect_four_policy_beats_random_moves():
    path = ROOT / "checkpoints/pretrained/ppo_connect_four.ckpt"
    assert cli("validate", "--ckpt_path", path, "--data.eval_episodes=20", "--output=s.json") == 0
    assert json.loads(Path("s.json").read_text())["random/win_rate"] >= 0.9


def test_the_pretrained_policies_stay_small():
    assert 0 < sum(path.stat().st_size for path in PRETRAINED) < 25e6
