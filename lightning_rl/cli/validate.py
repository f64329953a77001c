"""usage: lightning-rl validate --ckpt_path PATH [--output FILE] [--SETTING VALUE ...]

Score a checkpoint, on other episodes than those that chose best.ckpt.

  --ckpt_path PATH        A checkpoint, or a run folder for its best.ckpt
  --policy NAME           Score a baseline instead, such as rule.py:act, in the environment that
                          --config or the --data flags give
  --data.eval_episodes N  How many episodes (as in the run, usually 10)
  --data.env ENV          Another environment; likewise any other --data.KEY
  --output FILE           Also write the scores, with each episode's return, as JSON
  --config FILE           Settings, such as the run's config.yaml
  --trust_checkpoint      Import the code that the checkpoint names.
"""

import json

from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging, unknown_names
from lightning_rl.config.comparison import learning_settings
from lightning_rl.errors import InputError
from lightning_rl.storage.atomic import write_text
from lightning_rl.storage.run_folder import local_folder
from lightning_rl.text import shown_score

SETTINGS = ("config", "seed_everything", "ckpt_path", "trust_checkpoint", *merging.GROUPS)


def run(words: list[str]) -> None:
    """The `validate` command."""
    flags = parse_flags(words, {"output": None, "policy": None}, SETTINGS)
    assignments, output = flags.assignments(), flags.options["output"]
    if output and local_folder("--output", output).suffix != ".json":
        raise InputError(f"--output: the scores are JSON, so name a .json file, not {output}.")

    with merging.blamed_on(assignments):
        unknown_names.refuse_typos({**merging.merge(assignments), "model": {"class_path": None}})

    from lightning_rl.training.command_line import load_baseline, load_for_evaluation

    rule = flags.options["policy"]
    cli = load_baseline(rule, assignments) if rule else load_for_evaluation(assignments)
    with merging.blamed_on(assignments):
        cli.trainer.validate(cli.model, cli.datamodule)
    scores = cli.model.scores
    if scores is None or not cli.trainer.is_global_zero:
        return
    print(f"{len(scores.rewards)} episodes")
    figures = {tag.removeprefix("eval/"): x for tag, x in cli.model.eval_metrics().items()}
    for name, value in figures.items():
        print(f"eval/{name:{max(14, *map(len, figures))}}{shown_score(value, 2):>12}")
    if output:
        listed = {
            "environment": learning_settings({"data": cli.datamodule.arguments()})["data.env"],
            "episodes": len(scores.rewards),
            "rewards": scores.rewards,
            "lengths": scores.lengths,
            **({"sums": scores.episode_sums} if scores.episode_sums else {}),
        }
        write_text(
            local_folder("--output", output), json.dumps({**figures, **listed}, indent=2) + "\n"
        )
