"""A study that grows or shrinks keeps its finished cells."""

import shutil
from pathlib import Path

import pytest
import yaml

from lightning_rl import report, study
from tests.runs import ROOT, fingerprint
from tests.studies.plans import BRIEF, record

STORED = ROOT / "tests/formats/1/A2C/seed_0"


@pytest.fixture
def finished():
    """The output of `base: a.yaml`, as an earlier release wrote it."""
    shutil.copytree(STORED, "out/seed_0")
    settings = yaml.safe_load((STORED / "cell.yaml").read_text())
    del settings["seed_everything"]
    Path("a.yaml").write_text(yaml.safe_dump(settings))
    Path("b.yaml").write_text(yaml.safe_dump({**settings, "model.gamma": 0.5}))
    return Path("out/seed_0")


@pytest.mark.parametrize(
    ("grown", "index"),
    [
        ({"base": ["b.yaml", "a.yaml"]}, 1),
        ({"grid": {"model.gamma": [0.5, 0.99]}}, 1),
        ({"grid": {"trainer.max_steps": [96, 48]}}, 1),
        ({"grid": {"data.eval_max_steps": [5, None]}}, 1),
        ({"variants": {"new": {"seeds": [1]}, "old": None}}, 1),
        ({"variants": {"both": [{"base": "a.yaml"}, {"base": "b.yaml"}]}}, 0),
        ({"variants": {"one": None, "the same": None}}, 0),
        ({"grid": {"data.normalize_images": [True]}}, None),
    ],
    ids=range(8),
)
def test_only_the_cell_with_a_runs_settings_takes_it_over(grown, index, finished):
    before = fingerprint("out")
    result = study({"base": "a.yaml", **grown}, "out", dry_run=True)
    assert result.finished == ([] if index is None else [finished])
    assert index is None or result.cells.index(finished) == index
    assert fingerprint("out") == before


def test_a_study_grows_trains_longer_is_renamed_and_shrinks_with_the_same_runs(in_process):
    Path("a.yaml").write_text(yaml.safe_dump(BRIEF))
    Path("b.yaml").write_text(yaml.safe_dump({**BRIEF, "model.gamma": 0.5}))
    (a,) = study({"base": "a.yaml"}, "out").finished
    before, both = fingerprint(a), {"base": ["a.yaml", "b.yaml"]}
    b = Path("out/b/seed_0")
    assert study(both, "out").finished == [a, b] and fingerprint(a) == before
    assert Path("out/a/seed_0.txt").read_text() == "seed_0\n"

    longer = {"set": {"trainer.max_steps": 25}}
    assert study({**both, **longer}, "out").finished == [a, b]
    named = {"variants": {"high": {"base": "a.yaml"}, "low": {"base": "b.yaml"}}}
    assert study({**named, **longer}, "out").finished == [a, b]
    assert {row["group"] for row in report("out")[1]} == {"high", "low"}
    assert study({"base": "a.yaml", **longer}, "out").finished == [a]
    assert study({"base": ["b.yaml"], **longer}, "out").finished == [b]
    for run in (a, b):
        assert [launch["from_step"] for launch in record(run)["launches"]] == [0, 20]
    assert len(list(Path("out").rglob("last.ckpt"))) == 2
