"""usage: lightning-rl study --config FILE --output FOLDER [options]

Run seeds, grids and variants as ordinary run folders. Run again, it goes on where it was.

  --config FILE    A study, or a bundled one, such as algorithms.yaml or buffer_size.yaml
  --output FOLDER  Where the cells go
  --jobs N         Cells at once, which share the cores and GPUs (1)
  --ray ADDRESS    Send the cells to a Ray cluster that shares the folder.
  --index I        Run only cell I, counted from 0, as in a Slurm array.
  --dry_run        Check and list the cells.
"""

import shlex

from lightning_rl.cli.flags import parse_flags


def run(words: list[str]) -> int:
    """The `study` command."""
    options = dict.fromkeys(("config", "output", "jobs", "ray", "index"))
    flags = parse_flags(words, {**options, "dry_run": False})
    flags.required("config")
    output = flags.required("output")

    from lightning_rl import study

    result = study(**flags.options)
    if flags.options["dry_run"]:
        for index, folder in enumerate(result.cells):
            print(f"{index:4}  {folder}{'  (finished)' if folder in result.finished else ''}")
    elif flags.options["index"] is None:
        print(f"{len(result.finished)} of {len(result.cells)} cells are finished.")
        for folder, cause in result.failed.items():
            print(f"Failed: {folder}: {cause}")
        print("Next: lightning-rl report", shlex.join([output, "--output", f"{output}/figures"]))
    return 1 if result.failed else 0
