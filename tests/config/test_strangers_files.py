"""Nothing is imported from, written through or deleted through what a stranger sent."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lightning_rl import SAC, InputError, load_policy, record
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import QUICK_SAC, cli, fingerprint, finish, small, spawn, train

ADAM = ("--model.optimizer", "torch.optim.Adam")


def test_a_stock_name_does_not_put_the_working_folder_on_the_path(monkeypatch):
    assert cli("fit", *QUICK_SAC, *ADAM, "--run_dir=run") == 0
    monkeypatch.chdir("run")
    assert cli("fit", "--ckpt_path=.", "--trainer.max_steps=70") == 0
    assert not {str(Path.cwd()), str(Path.cwd().parent)} & set(sys.path)


def test_no_process_of_a_resume_runs_what_lies_in_the_folder():
    assert cli("fit", *QUICK_SAC, *ADAM, "--data.num_workers=1", "--run_dir=run") == 0
    marker = Path("ran").absolute()
    for name in ("tabulate", "yaml", "selectors", "cloudpickle"):
        Path(f"run/{name}.py").write_text(f"open({str(marker)!r}, 'w')")
    if shutil.which("git"):
        settings = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        for words in (["init"], ["add", "run.json"], [*settings, "commit", "-m", "a"]):
            subprocess.run(["git", *words], cwd="run", check=True, capture_output=True)
        subprocess.run(["git", "config", "core.fsmonitor", f"touch {marker}"], cwd="run")
    finish(spawn("fit", "--ckpt_path=.", "--trainer.max_steps=70", cwd="run"))
    assert not marker.exists()


def test_a_module_in_the_working_folder_is_found_when_the_user_names_it(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_lab").mkdir()
    Path("own_lab/envs.py").write_text("from tests.toys import Counter")
    assert train(small("A2C"), "own_lab.envs:Counter", 5).global_step == 5


@pytest.mark.parametrize("link", ["last.replay", "checkpoints", "logs/version_0", "videos"])
def test_a_link_out_of_the_folder_is_refused_before_anything_is_touched(link, tmp_path):
    for folder in ("mine", "theirs"):
        train(small("SAC"), "Pendulum-v1", 5, run_dir=folder)
    shutil.rmtree(path := Path("theirs", link), ignore_errors=True)
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(tmp_path / "mine/last.replay")
    before = fingerprint(".")
    with pytest.raises(InputError, match="is a link out of the run's folder"):
        train(small("SAC"), "Pendulum-v1", 10, ckpt_path="theirs")
    assert fingerprint(".") == before


def test_a_dataset_passes_no_setting_on_but_how_its_steps_were_made():
    record(lambda obs: [0.0], "Pendulum-v1", 1, output="d", max_steps=5)
    metadata = json.loads((path := Path("d/data/metadata.json")).read_text())
    metadata["lightning_rl_preprocessing"] |= {"wrappers": ["evil.py:Evil"], "action_repeat": 2}
    path.write_text(json.dumps(metadata))
    train(small("BC"), None, 2, {"dataset": "d"}, run_dir="run")
    assert "evil" not in str(read_checkpoint(Path("run/best.ckpt"))["lightning_rl"])
    assert load_policy("run").spec.preprocessing["action_repeat"] == 2


def widen(section):
    section["policy"]["design"]["widths"] = [20_000] * 2
    section["settings"]["model"]["init_args"]["net_arch"] = [10_000] * 2


def enlarge(section):
    section["policy"]["spec"]["observation_space"] |= {"shape": [10**9], "low": 0, "high": 1}


@pytest.mark.parametrize("overstate", [widen, enlarge])
@pytest.mark.parametrize(
    "use",
    [
        load_policy,
        SAC.load_from_checkpoint,
        lambda path: train(SAC(), "Pendulum-v1", 9, ckpt_path=path),
        lambda path: train(small("PPO"), "Pendulum-v1", 9, init_from=path),
    ],
)
def test_a_checkpoint_that_overstates_its_sizes_is_refused_before_they_are_taken(use, overstate):
    train(small("SAC"), "Pendulum-v1", 5, run_dir="run")
    checkpoint = torch.load("run/last.ckpt")
    overstate(checkpoint["lightning_rl"])
    torch.save(checkpoint, "run/last.ckpt")
    before = psutil.Process().memory_info().rss
    with pytest.raises(InputError, match=r"far (larger|more) than|of memory") as refusal:
        use("run/last.ckpt")
    assert psutil.Process().memory_info().rss - before < 2**28, (
        refusal
    )  # which holds what was built
