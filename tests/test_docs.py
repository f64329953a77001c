"""The manual's commands and snippets run, with every run cut to a few steps."""

import functools
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lightning_rl
from lightning_rl.config.arguments import default_arguments
from lightning_rl.config.plain_values import ALGORITHMS
from lightning_rl.data.streams import DatasetStream
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.games.collector import GameCollector
from lightning_rl.storage.tables import read_columns
from lightning_rl.studies import cell, executors, running, tuning
from lightning_rl.training import launch
from tests import settings_tables
from tests.runs import OFFLINE, ROOT, cli, scalars, small, train
from tests.toys import Walker

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class InProcess(executors.Executor):
    def __init__(self, jobs):
        self.jobs = jobs

    def start(self, folder, threads):
        cell.run_cell(folder)

    def status(self, folder):
        return 0

    def close(self):
        pass


@pytest.fixture
def short_runs(monkeypatch):
    """Every batch is small, counts as 10,000 steps, and is past the warm-up."""
    prepare = launch.Launch.prepare

    def briefly(self, *arguments):
        self.trainer.compile = False
        if not self.data.env_config.max_episode_steps:
            self.data.env_config = replace(self.data.env_config, max_episode_steps=1)
        self.data.eval_episodes, self.data.eval_cap = 1, 40
        if hasattr(self.model, "learning_starts"):
            self.model.learning_starts = 0
        return prepare(self, *arguments)

    def leaping(self, calls, collect):
        rollout = collect(self, min(calls, 32))
        self.clock.steps += 10_000 - self.clock.steps % 10_000
        return rollout

    def leaping_offline(self):
        self.clock.steps += 10_000 - self.clock.steps % 10_000
        return self.draw()

    monkeypatch.setattr(DatasetStream, "next_batch", leaping_offline)
    monkeypatch.setattr(launch.Launch, "prepare", briefly)
    for cls in (Collector, GameCollector):
        monkeypatch.setattr(cls, "collect", functools.partialmethod(leaping, collect=cls.collect))
    monkeypatch.setenv("SB3_LOGDIR", "sb3")
    monkeypatch.setattr(executors, "Local", InProcess)
    for module in (running, tuning):
        monkeypatch.setattr(module, "POLL_SECONDS", 0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_examples_run(page, short_runs, capsys):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    run_examples(text, capsys)


@pytest.mark.slow
def test_the_inventory_policy_beats_its_rule(capsys):
    run_examples((ROOT / "docs/data.md").read_text("utf-8").partition("## Recording")[0], capsys)
    rule, policy = (json.loads(Path(f"{x}.json").read_text()) for x in ("rule", "policy"))
    assert policy["mean_reward"] > 1.2 * rule["mean_reward"]


@pytest.mark.slow
def test_the_tanks_controller_beats_its_pid_and_keeps_the_limit(capsys):
    run_examples((ROOT / "docs/control.md").read_text("utf-8"), capsys)
    pid, policy = (json.loads(Path(f"{x}.json").read_text()) for x in ("pid", "policy"))
    assert policy["mean_reward"] > pid["mean_reward"]
    assert np.count_nonzero(policy["sums"]["overheat"]) < 0.02 * policy["episodes"]
    returns = read_columns(Path("out/online/evaluations.csv"))["mean_reward"]
    assert returns.min() > 0.9 * returns[0]


def test_every_name_that_the_authors_kit_lists_exists():
    text = (ROOT / "docs/extending.md").read_text("utf-8")
    models = [small(name) for name in ("SAC", "TD3", "DQN", "PPO")]
    for model in models:
        train(model, Walker, 1, {"env_kwargs": {"discrete": model is models[2]}})
    for name in set(re.findall(r"`self\.([\w.]+)", text)):
        assert any(
            functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), model)
            is not None
            for model in models
        ), name


def run_examples(text, capsys):
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", text):
        if named := re.match(r"# (\w+\.(py|ya?ml))\n", block):
            Path(named[1]).write_text(block)
        elif language == "python":
            exec(block, {"__name__": "example"})
        elif language == "bash":
            for line in re.findall(r"(?m)^(?:lightning-rl|python -m lightning_rl) (.*)", block):
                assert cli(*shlex.split(line, comments=True)) == 0, capsys.readouterr().err


def test_the_manuals_tables_are_those_of_the_signatures_and_hold_every_setting():
    text = settings_tables.PAGE.read_text("utf-8")
    assert text.endswith(settings_tables.tables()), "run: python -m tests.settings_tables"
    classes = [getattr(lightning_rl, name) for name in (*ALGORITHMS, "Trainer", "EnvDataModule")]
    taken = {key for cls in classes for key in default_arguments(cls)} - {"seed", "run_dir"}
    assert set(re.findall(r"(?m)^\| `(\w+)`", text.partition(settings_tables.START)[2])) == taken


def test_every_tag_is_in_the_manual_and_no_other():
    logged = set()
    for name in ("SAC", "DQN", "PPO"):
        model = small(name, **({"critic_learning_rate": 0.1} if name == "SAC" else {}))
        data = {"eval_episodes": 1, "env_kwargs": {"discrete": name == "DQN"}}
        logged |= scalars(train(model, Walker, 32, data).run_dir).keys()
    lightning_rl.record(lambda obs: [0.0], Walker, 2, output="demos")
    for name in OFFLINE:
        logged |= scalars(train(small(name), None, 2, {"dataset": "demos"}).run_dir).keys()
    listed = re.findall(r"`(\w+/\w+)`", (ROOT / "docs/metrics.md").read_text("utf-8"))
    assert logged - {"epoch"} == set(listed) - {"info/KEY", "eval/KEY"}
