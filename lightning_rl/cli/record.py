"""usage: lightning-rl record --ckpt_path PATH --output FOLDER [--episodes N] [--SETTING VALUE ...]

Write a policy's episodes as a Minari dataset, which --data.dataset reads.

  --ckpt_path PATH     A checkpoint, or a run folder for its best.ckpt
  --policy NAME        Record a rule instead, such as rule.py:act, in the environment that
                       --config or the --data flags give
  --output FOLDER      A new folder
  --agent NAME         In a game, whose moves
  --episodes N         How many (10)
  --seed_everything N  Chooses the episodes. They are those of validate with the same seed.
  --data.KEY VALUE     Any data setting. --data.eval_deterministic false samples the actions.
  --config FILE        Settings, such as the run's config.yaml
  --trust_checkpoint   Import the code that the checkpoint names.
"""

import contextlib

from lightning_rl.cli.flags import parse_flags
from lightning_rl.cli.validate import SETTINGS
from lightning_rl.config.merging import blamed_on
from lightning_rl.errors import notice
from lightning_rl.storage.run_folder import local_folder
from lightning_rl.text import shown_score
from lightning_rl.validation import Count, checked


def run(words: list[str]) -> None:
    """The `record` command."""
    flags = parse_flags(
        words, {"episodes": 10, "output": None, "policy": None, "agent": None}, SETTINGS
    )
    assignments, folder = flags.assignments(), local_folder("--output", flags.required("output"))
    episodes, rule = (
        checked("--episodes", flags.options["episodes"], Count),
        flags.options["policy"],
    )

    from lightning_rl.datasets.game_recording import record_agent
    from lightning_rl.datasets.recording import record_episodes
    from lightning_rl.experience.evaluation import cut_notice, stream_seed
    from lightning_rl.training.command_line import load_baseline, load_for_evaluation
    from lightning_rl.training.hardware import using_threads

    cli = load_baseline(rule, assignments) if rule else load_for_evaluation(assignments)
    data, policy = cli.datamodule, cli.model.baseline or cli.model.policy
    data.eval_episodes = episodes
    seed = cli.trainer.seed if data.eval_seed is None else data.eval_seed
    with blamed_on(assignments), contextlib.closing(data), using_threads(1):
        envs = data.open_evaluation()
        if not rule:
            envs.require_fit(cli.model.policy.spec)
        options = (episodes, seed, data.eval_deterministic, data.eval_cap)
        if envs.roster is None:
            scores = record_episodes(policy, envs, *options, folder)
        else:
            games = (range(episodes), stream_seed("validation", seed), data.eval_cap)
            scores = record_agent(
                cli.model.matches(envs, data, *games), flags.options["agent"], folder
            )
    if scores.cut:
        notice(cut_notice(scores, "data.eval_max_steps"))
    print(
        f"Wrote {len(scores.lengths):,} episodes of {sum(scores.lengths):,} steps in all to "
        f"{folder}. Their mean return is {shown_score(scores.mean_reward)}."
    )
