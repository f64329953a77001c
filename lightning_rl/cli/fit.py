"""usage: lightning-rl fit [--config FILE] [--SETTING VALUE ...]

Train, or resume a run. Flags beat config files, which beat a checkpoint's settings.

  --config FILE        A YAML or JSON file, or a preset. May be repeated.
  --model NAME         An algorithm from the list below, or file.py:Name. By default it chooses.
  --data.env ENV       A Gymnasium id, or file.py:Name
  --data.dataset PATH  Recorded steps: an .npz file, a Minari dataset, or a table with its columns
  --model.KEY VALUE    Any setting of the algorithm; likewise --data.KEY and --trainer.KEY
  --seed_everything N  The seed (0)
  --run_dir FOLDER     Where the run goes. A run that is already there is resumed.
  --ckpt_path PATH     Resume this run or checkpoint. With a new --run_dir, fork it.
  --init_from PATH     Start a new run from these weights, which may be another algorithm's.
  --trust_checkpoint   Import the code that the checkpoint names.
  --print_config       Print every setting, and exit.

Algorithms:
  Any actions          PPO, RecurrentPPO, A2C
  Continuous actions   SAC, FlashSAC, TQC, CrossQ, TD3, DDPG
  Discrete actions     DQN, QRDQN, PQN, SAC
  From a dataset       BC, ReBRAC

`fit --model SAC --help` describes every setting.

Examples:
  lightning-rl fit --config sac_hopper.yaml
  lightning-rl fit --model PPO --data.env CartPole-v1 --trainer.max_steps 1e5
  lightning-rl fit --ckpt_path checkpoints/sac_hopper/version_0
"""

import sys
from pathlib import Path

from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging, unknown_names
from lightning_rl.config.comparison import with_horizon
from lightning_rl.config.config_file import dump_yaml
from lightning_rl.quick_start import collector_paused
from lightning_rl.storage.run_folder import CONFIG

_SETTINGS = ("config", "seed_everything", *merging.GROUPS, *merging.LAUNCH_KEYS)


def run(words: list[str]) -> None:
    """The `fit` command."""
    rest = ["--model" if w == "--model.help" else w for w in words if w not in ("-h", "--help")]
    flags = parse_flags(rest, {"print_config": False}, _SETTINGS)
    assignments = flags.assignments()
    with merging.blamed_on(assignments):
        unknown_names.refuse_typos(given := merging.merge(assignments))

    with collector_paused(freeze="torch" not in sys.modules):
        from lightning_rl.training.command_line import CommandLine, Job, model_class

    if rest != words:
        CommandLine(model_class(given["model"]["class_path"]), ["--help"])
    stems = [Path(name).stem for name in flags.configs if Path(name).name != CONFIG]
    job = Job(assignments, "+".join(stems) or None)
    if flags.options["print_config"]:
        print(dump_yaml(with_horizon(job.settings(), job.trainer.max_steps)), end="")
    else:
        job.fit()
