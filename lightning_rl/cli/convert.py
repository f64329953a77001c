"""usage: lightning-rl convert FILE --output FILE [options]

Turn a Stable-Baselines3 model into a checkpoint, or an entry of the RL Zoo into a config.

  FILE                 A .zip of A2C, PPO, DDPG, TD3, SAC or DQN, or a .yml file of the Zoo
  --output FILE        A .ckpt for a model, and a .yaml for settings
  --env ENV            The environment. In a Zoo file it chooses the entry.
  --vecnormalize FILE  The VecNormalize statistics that the model was trained under, or `none`
  --trust_checkpoint   Load the model. Its files are pickles, which can run any code.
  --model NAME         The algorithm of a Zoo file, unless the file's name says it
  --data.KEY VALUE     Any data setting, such as --data.wrappers

Examples:
  lightning-rl convert model.zip --env Hopper-v5 --trust_checkpoint --output model.ckpt
  lightning-rl convert ppo.yml --model PPO --env Hopper-v4 --output ppo_hopper.yaml
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging
from lightning_rl.errors import InputError

_OPTIONS = {"output": None, "env": None, "model": None, "vecnormalize": None}


def run(words: list[str]) -> None:
    """The `convert` command."""
    flags = parse_flags(words, {**_OPTIONS, "trust_checkpoint": False}, ("data",), paths=True)
    if len(flags.paths) != 1:
        raise InputError("convert takes one file: a model's .zip, or a Zoo .yml. See --help.")
    flags.required("output")
    data = merging.merge(flags.overrides)["data"]
    env = data.pop("env", None)

    from lightning_rl.sb3.converting import convert

    print(convert(flags.paths[0], **{**flags.options, "env": flags.options["env"] or env}, **data))
