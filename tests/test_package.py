import ast
import graphlib
import subprocess
import sys
import zipfile

import pytest

import lightning_rl
from tests.runs import ROOT

LAYERS = [
    "cli",
    "sb3",
    "studies",
    "deploy",
    "training",
    "algorithms",
    "data",
    "datasets",
    "replay",
    "experience",
    "optim",
    "policy",
    "networks",
    "envs",
    "storage",
    "config",
    "loose files",
]


def imports():
    """Each of the package's modules with all that it imports, in functions and for typing too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "lightning_rl").rglob("*.py")
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if name in paths else node.module for name in names}
            elif isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names}
    found["lightning_rl"] = set()  # it loads its names on first use
    del found["lightning_rl.__main__"]
    return found


IMPORTS = imports()


def test_no_files_import_each_other():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("lightning_rl.errors") < order.index("lightning_rl.training.trainer")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    def layer_of(name):
        top, below, *_ = f"{name}.".split(".")
        return top == "lightning_rl" and (below if below in LAYERS else "loose files")

    names = {name for own, found in IMPORTS.items() if layer_of(own) == layer for name in found}
    assert (
        names and [name for name in names if layer_of(name) in LAYERS[: LAYERS.index(layer)]] == []
    )
    banned = {"stable_baselines3", "sb3_contrib"}
    banned |= {"lightning"} if LAYERS.index(layer) >= LAYERS.index("policy") else set()
    if layer in ("envs", "config"):  # but for what no worker loads
        own = [name for name in IMPORTS if layer_of(name) == layer]
        with_torch = {name for name in own if "torch" in IMPORTS[name]}
        assert with_torch <= {
            "lightning_rl.envs.backends.tensor_vector",
            "lightning_rl.envs.examples.quadrotor",
        }
    assert not banned & {name.partition(".")[0] for name in names}


def test_every_folder_is_a_layer():
    folders = {path.parent.name for path in (ROOT / "lightning_rl").glob("*/__init__.py")}
    assert folders == set(LAYERS[:-1])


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
    script = "import lightning_rl.config.presets as p; print(p.find_config('sac_hopper.yaml'))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd="site", text=True)
    assert found.strip().endswith("site/lightning_rl/configs/sac_hopper.yaml")


def test_a_start_does_without_scipys_signal_processing_and_leaves_it_usable():
    script = (
        "import gc, sys; from lightning_rl import SAC; print('scipy.signal' in sys.modules); "
        "import scipy; print(scipy.signal.lfilter([2.0], [1], [3]), gc.isenabled())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n[6.] True\n"
