"""usage: lightning-rl check --data.env ENV [--seconds N] [--data.KEY VALUE ...]

Play random actions, and report what would keep a policy from learning. Exits with 1 on an error.

  --data.env ENV    A Gymnasium id, or file.py:Name. A real machine will move.
  --data.KEY VALUE  Any other data setting, such as --data.wrappers
  --config FILE     Settings, of which it takes those under `data`
  --seconds N       The longest to play (3)
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging, unknown_names


def run(words: list[str]) -> int:
    """The `check` command."""
    flags = parse_flags(words, {"seconds": 3}, ("config", *merging.GROUPS))
    assignments = flags.assignments()
    with merging.blamed_on(assignments):
        unknown_names.refuse_typos(settings := merging.merge(assignments))

        from lightning_rl.config.instantiation import Builder
        from lightning_rl.data.data_module import EnvDataModule
        from lightning_rl.training.env_check import check

        data = Builder().build("data", EnvDataModule, settings["data"])
        findings = check(data, flags.options["seconds"])
    print(*findings, sep="\n")
    if all(one.kind == "fact" for one in findings):
        print("Nothing stands in the way of learning.")
    return int(any(one.kind == "error" for one in findings))
