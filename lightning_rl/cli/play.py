"""usage: lightning-rl play --ckpt_path PATH [--episodes N] [--output FILE]

Watch a trained policy.

  --ckpt_path PATH    A checkpoint, or a run folder for its best.ckpt
  --episodes N        How many (1)
  --output FILE       Write a .mp4 or .gif, which needs no display, instead of opening a window
  --data.KEY VALUE    Change a data setting, such as --data.env
  --config FILE       Settings, such as the run's config.yaml
  --trust_checkpoint  Import the code that the checkpoint names.
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.cli.validate import SETTINGS
from lightning_rl.text import shown_score


def run(words: list[str]) -> None:
    """The `play` command."""
    flags = parse_flags(words, {"episodes": 1, "output": None}, SETTINGS)
    assignments, output = flags.assignments(), flags.options["output"]

    from lightning_rl.deploy.video import play_as_set

    scores = play_as_set(assignments, flags.options["episodes"], output)
    for number, (reward, length) in enumerate(zip(scores.rewards, scores.lengths, strict=True), 1):
        print(f"Episode {number}: return {shown_score(reward)} in {length} steps")
    if output:
        print(f"Wrote {output}")
