import ast
import subprocess
import sys
import zipfile

import pytest

import lightning_rl
from tests.runs import ROOT

LAYERS = [
    "cli",
    "studies",
    "deploy",
    "training",
    "algorithms",
    "learner",
    "data",
    "optim",
    "policy",
    "networks",
    "envs",
    "runs",
    "settings",
]


def imported(layer):
    for path in (ROOT / "lightning_rl" / layer).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    names = list(imported(layer))
    above = LAYERS[: LAYERS.index(layer)]
    assert [
        name for name in names if name[0] == "lightning_rl" and set(name[1:2]) & set(above)
    ] == []
    banned = {"stable_baselines3", "sb3_contrib"}
    banned |= {"lightning"} if LAYERS.index(layer) >= LAYERS.index("policy") else set()
    banned |= {"torch"} if layer in ("envs", "settings") else set()
    assert not banned & {name[0] for name in names}


def test_every_public_name_loads():
    assert sorted(lightning_rl.__all__) == sorted(lightning_rl._HOMES)
    assert all(getattr(lightning_rl, name).__name__ == name for name in lightning_rl.__all__)


def test_the_wheel_carries_presets_and_type_information(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "lightning_rl/py.typed" in wheel.namelist()
        wheel.extractall("site")
    script = "import lightning_rl.settings.presets as p; print(p.find_config('sac_hopper.yaml'))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd="site", text=True)
    assert found.strip().endswith("site/lightning_rl/configs/sac_hopper.yaml")
