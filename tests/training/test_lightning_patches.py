"""Lightning's private names are used in one folder, and Lightning still has each of them."""

import ast
import re
from pathlib import Path

import lightning

from tests.runs import ROOT

PACKAGE = ROOT / "lightning_rl"
PATCHES = PACKAGE / "training/lightning_patches"
# Names of our own attributes, which some class of Lightning's happens to have too.
OURS = {"_enabled", "_finished", "_group", "_lock", "_metrics", "_name", "_start"}
USED = """
_CallbackConnector _CheckpointConnector _FitLoop _LoggerConnector _SignalConnector
_TrainingEpochLoop _attach_model_callbacks _average_model _batches_that_stepped
_broadcast_sigterm_tensor _build_kwargs _callback_connector _check_log_dir_exists
_check_time_remaining _checkpoint_connector _combined_loader _duration _enable_version_counter
_end_time _every_n_train_steps _experiment _fs _get_next_version _id _initialized _interval
_last_checkpoint_saved _last_global_step_saved _last_time_checked _latest_update_step
_logger_connector _mlflow_client _monitor_candidates _on_evaluation_model_train _parse_ckpt_path
_root_device _root_dir _run _run_id _save_dir _save_last_checkpoint _save_topk_checkpoint
_should_check_val_fx _signal_connector _swap_models _timeout _train_time_interval
_validate_srun_variables _version _wandb_init
"""


def private_names(path):
    """Those that a file reads or writes on an object, imports, or defines as a method."""
    found = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Attribute):
            found.append(node.attr)
        elif isinstance(node, ast.ImportFrom):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ClassDef):
            found += [one.name for one in node.body if isinstance(one, ast.FunctionDef)]
        elif isinstance(node, ast.keyword):
            found.append(node.arg or "")
    return [name for name in found if re.match(r"_[^_]", name)]


def lightnings_names():
    folder = Path(lightning.__file__).parent
    text = "".join(path.read_text("utf-8") for path in folder.rglob("*.py"))
    return set(re.findall(r"(?:def |class |self\.)(_[A-Za-z]\w*)", text))


def test_lightning_has_every_private_name_that_the_patches_use():
    used = {name for path in PATCHES.glob("*.py") for name in private_names(path)}
    assert used & lightnings_names() == set(USED.split())


def test_no_other_part_of_training_uses_one():
    paths = [path for path in PACKAGE.glob("training/**/*.py") if path.parent != PATCHES]
    paths += [PACKAGE / name for name in ("algorithms/base.py", "algorithms/evaluator.py")]
    assert {name for path in paths for name in private_names(path)} & lightnings_names() <= OURS
