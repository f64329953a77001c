"""usage: lightning-rl tune --config FILE --output FOLDER [--jobs N] [--ray ADDRESS]

Search for settings with Optuna. Run again, it goes on where it was.

  --config FILE    A tuning file, or tune_ppo.yaml
  --output FOLDER  Where the database, the trials and best.yaml go
  --jobs N         Trials at once (1)
  --ray ADDRESS    Send the trials to a Ray cluster that shares the folder.
"""

from collections import Counter

from lightning_rl.cli.flags import parse_flags
from lightning_rl.storage.run_folder import local_folder
from lightning_rl.text import shown_score


def run(words: list[str]) -> None:
    """The `tune` command."""
    flags = parse_flags(words, dict.fromkeys(("config", "output", "jobs", "ray")))
    flags.required("config")
    output = local_folder("--output", flags.required("output"))

    from lightning_rl.studies.tuning import BEST_CONFIG, tune

    search = tune(**flags.options)
    states = Counter(trial.state.name.lower() for trial in search.trials)
    print("Trials:", ", ".join(f"{count} {state}" for state, count in states.items()))
    print(
        f"Best: trial {search.best_trial.number}, with a return of {shown_score(search.best_value)}"
    )
    for key, value in search.best_params.items():
        print(f"  {key}: {value}")
    print(f"Next: lightning-rl fit --config {output / BEST_CONFIG}")
