"""What is published follows from the kept measurements, and those from today's presets."""

import json
from pathlib import Path

import pytest

from benchmarks import results
from lightning_rl import report
from lightning_rl.runs.checkpoint import SECTION, read_checkpoint
from lightning_rl.runs.run_folder import BEST, CONFIG
from lightning_rl.settings import layers, presets
from lightning_rl.settings.config_file import read_config
from tests.runs import ROOT, cli

PRETRAINED = sorted(ROOT.glob("checkpoints/pretrained/*.ckpt"))


@pytest.fixture(scope="module")
def groups():
    return results.measured()


def test_the_table_and_the_presets_scores_are_those_of_the_kept_runs(groups, capsys):
    assert results.table(groups) in results.PAGE.read_text("utf-8")
    scores = results.preset_scores(groups)
    assert cli("presets") == 0
    for line in capsys.readouterr().out.splitlines()[1:]:
        assert line.endswith(scores.pop(line.split(".yaml")[0], "not measured"))
    assert not scores


def test_the_figure_draws_one_curve_of_three_seeds_for_each_algorithm_and_task():
    _, table = report(results.KEPT / "algorithms")
    curves = sorted((row["group"], row["seeds"]) for row in table)
    assert curves == sorted([(name, 3) for name in ("A2C", "PPO", "DDPG", "TD3", "SAC")] * 3)


def test_no_preset_has_changed_since_it_was_measured(groups):
    for run in (run for runs in groups for run in runs):
        kept = read_config(run.path / CONFIG)
        now = layers.merge(layers.from_file(presets.FOLDER / f"{run.path.parent.name}.yaml"))
        assert within(now["model"]["init_args"], kept["model"]["init_args"]), run.path
        assert within(now["data"], kept["data"]), run.path


def within(part, whole):
    if isinstance(part, dict):
        return all(key in whole and within(value, whole[key]) for key, value in part.items())
    return part == whole


@pytest.mark.parametrize("path", PRETRAINED, ids=lambda path: path.stem)
def test_a_pretrained_policy_earns_its_published_score(path):
    settings = read_checkpoint(path)[SECTION]["settings"]
    (run,) = (
        run
        for run in results.KEPT.rglob(f"{path.stem}/seed_{settings['seed_everything']}")
        if read_config(run / CONFIG)["trainer"]["max_steps"] == settings["trainer"]["max_steps"]
    )
    published = json.loads((run / BEST).with_suffix(".json").read_text())["rewards"]
    assert cli("validate", "--ckpt_path", path, "--data.eval_episodes=5", "--output=s.json") == 0
    # Another CPU rounds differently, and a hopper amplifies that, so single episodes may differ.
    earned = json.loads(Path("s.json").read_text())["rewards"]
    assert sorted(earned)[2] >= 0.9 * sorted(published)[len(published) // 10]


def test_the_pretrained_policies_stay_small():
    assert 0 < sum(path.stat().st_size for path in PRETRAINED) < 25e6
