"""A checkpoint of an earlier format continues as the same run."""

import json
import shutil

import numpy as np
import torch

from lightning_rl import SAC
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import ROOT, cli

STORED = ROOT / "tests/formats/shared_activation"


def test_critics_that_shared_an_activation_each_get_a_copy_with_its_moments(capsys):
    old = torch.load(STORED / "last.ckpt", weights_only=True)
    new = read_checkpoint(STORED / "last.ckpt")
    model = SAC.load_from_checkpoint(STORED / "last.ckpt")
    expected = json.loads((STORED / "values.json").read_text())
    np.testing.assert_allclose(model.q_values([1, 0, 0.5], [1.0]), expected, atol=1e-6)
    old_names = [name for name in old["state_dict"] if name.startswith("critics.")]
    for index, (name, _) in enumerate(model.critics.named_parameters("critics")):
        source = old_names.index(name.replace(".members.0", "").replace(".members.1", ""))
        before, after = (one["optimizer_states"][1]["state"] for one in (old, new))
        torch.testing.assert_close(after[index], before[source], rtol=0, atol=0)
    run = shutil.copytree(STORED, "run")
    assert cli("fit", "--ckpt_path", run, "--trainer.max_steps", 30) == 0
    assert (
        "Resuming at step 20" in (printed := capsys.readouterr().err) and "warm-up" not in printed
    )
