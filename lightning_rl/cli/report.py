"""usage: lightning-rl report FOLDER [FOLDER ...] [--output FOLDER] [options]

Draw learning curves with intervals over seeds, and tabulate final returns.

  --output FOLDER       Write curves.png, .pdf and .csv, summary.csv and .md, and runs.csv here.
  --metric NAME         eval (the default) or train for their returns, or a tag: eval/success_rate
  --mode NAME           max (the default) or min: which values are the best
  --x NAME              steps (the default) or seconds
  --group_by KEY        Group by one setting, such as model.gamma or data.eval_env_kwargs.g.
  --smooth N            Points in a trailing mean (1 for eval, 20 for train)
  --baseline NAME=FILE  Draw a score from `validate --output` as a line. It may be repeated.
  --rename OLD=NEW      Show a group under another name. It may be repeated.
  --aggregate           Compare across environments: aggregate.csv and .pdf, and profiles.pdf.
  --normalize FILE      For --aggregate, each environment's scale, in the columns env,low,high
  --show                Open the figure in a window.
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.errors import InputError


def run(words: list[str]) -> None:
    """The `report` command."""
    options: dict[str, object] = {
        "metric": "eval",
        "mode": "max",
        "x": "steps",
        "show": False,
        "aggregate": False,
    }
    options |= {"baseline": (), "rename": (), "normalize": None}
    flags = parse_flags(
        words, {**options, **dict.fromkeys(("output", "group_by", "smooth"))}, paths=True
    )
    if not flags.paths:
        raise InputError("report: give at least one folder, from `fit` or `study`.")

    from lightning_rl.studies.reporting import quantity, report
    from lightning_rl.studies.summaries import markdown_table

    table = report(flags.paths, **flags.options)[1]
    print(markdown_table(table, quantity(flags.options["metric"])), end="")
    if flags.options["output"]:
        print(f"The figure and the tables are in {flags.options['output']}")
