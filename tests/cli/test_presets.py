"""Every bundled preset runs: briefly in a small form, and at its real size on its real path."""

from pathlib import Path

import numpy as np
import pytest

from lightning_rl.storage.checkpoint import SECTION, read_checkpoint
from tests.cli.test_commands import PRESETS, printed_config
from tests.runs import PARTS, cli, scalars

LAYERS = {"finetune_ppo.yaml": "ppo_hopper.yaml", "flashsac_gpu.yaml": "flashsac_hopper.yaml"}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_makes_updates_on_the_path_of_its_whole_run(name, capsys):
    """`max_steps` stays, so schedules and `compile: auto` are those of the real run."""
    words = [f"--config={config}" for config in (LAYERS.get(name), name) if config]
    settings = printed_config(capsys, *words)["model"]["init_args"]
    if "buffer_size" in settings:
        words += ["--model.learning_starts=200", "--model.buffer_size=10_000"]
    words += ["--data.eval_episodes=1", "--data.eval_max_steps=20", "--run_dir=run"]
    assert cli("fit", *words, f"--trainer.callbacks+={PARTS}:StopAfterUpdates") == 0
    printed = capsys.readouterr().err
    compiled = read_checkpoint(Path("run/last.ckpt"))[SECTION]["progress"]["compiled"]
    assert "runs eagerly" not in printed and compiled == ("Compiling the update" in printed)
    norms = [y for tag, xys in scalars("run").items() if tag.endswith("grad_norm") for _, y in xys]
    assert norms and np.isfinite(norms).all() and max(norms) > 0


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.slow)
        if n.endswith(("g.yaml", "t.yaml", "nature.yaml", "ls.yaml"))
        else n
        for n in PRESETS
        if n not in LAYERS
    ],
)
def test_every_preset_runs_resumes_and_validates(name, capsys):
    trusted = ["--trust_checkpoint"] * ("popgym" in name)
    settings = printed_config(capsys, "--config", name)["model"]["init_args"]
    words = [
        "--data.eval_episodes",
        1,
        "--data.eval_max_steps",
        20,
        "--model.batch_size",
        4,
        "--data.num_envs",
        2,
    ]
    if "buffer_size" in settings:
        words += ["--model.learning_starts", 8, "--model.buffer_size", 500, "--model.train_freq", 4]
        words += ["--model.gradient_steps", 1]
    else:
        words = [
            *(words if "batch_size" in settings else words[:4] + words[6:]),
            "--model.n_steps",
            4,
        ]
    words += ["--model.sequence_length", 2] * bool(settings["sequence_length"])
    words += ["--trainer.max_steps", 24, "--trainer.max_time", 1e-6, "--run_dir", "run"]
    assert cli("fit", "--config", name, *words) == 0
    assert "Stopped at step 8" in capsys.readouterr().err
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_time", "null", *trusted) == 0
    assert cli("validate", "--ckpt_path", "run", *trusted) == 0
    printed = capsys.readouterr().err
    assert "Finished at step 24" in printed and ("not exactly" in printed) == (
        name in ("ppo_breakout.yaml", "ppo_memory_popgym.yaml")
    )


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_goes_over_a_preset(layer, capsys):
    words = ("--config", LAYERS[layer], "--config", layer)
    own = printed_config(capsys, *words)["model"]["init_args"]
    assert own != printed_config(capsys, *words[:2])["model"]["init_args"]
    if layer == "flashsac_gpu.yaml":
        default = printed_config(capsys, "--model", "FlashSAC", "--data.env", "Hopper-v5")
        assert own == default["model"]["init_args"] | {"gradient_steps": -1}
