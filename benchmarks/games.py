"""Score the `best.ckpt` of runs on games: `python -m benchmarks.games FOLDER ...`."""

import contextlib
import io
import json
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import game_players
from lightning_rl import load_policy
from lightning_rl.cli.main import main as command
from lightning_rl.storage.run_folder import RunFolder
from lightning_rl.storage.tables import EVALUATIONS, read_columns
from lightning_rl.studies.grouping import find_runs

_GAMES = 500


def scores(run: Path) -> dict[str, float]:
    """Exact figures where the game is small enough, and else those of `validate`."""
    game = RunFolder(run).settings()["data"]["env"]
    if "tictactoe" in game:
        return game_players.tictactoe(load_policy(run))
    if "kuhn" in game:
        policy = load_policy(run)
        gain = game_players.kuhn_exploitability(lambda *seen: math.exp(policy.log_prob(seen, 1)))
        return {"exploitability": gain}
    words, tags = [f"--ckpt_path={run}", f"--data.eval_episodes={_GAMES}"], ["mean_reward"]
    if "connect_four" in game:
        words.append("--data.eval_opponents.two_ahead=benchmarks.game_players:two_ahead")
        tags = ["random/win_rate", "two_ahead/win_rate"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        if status := command(["validate", *words, f"--output={scratch}/scores.json"]):
            sys.exit(status)
        found = json.loads(Path(scratch, "scores.json").read_text())
    return {tag: found[tag] for tag in tags}


def main(folders: list[str]) -> None:
    """Print a line for each run."""
    for run in find_runs(folders):
        minutes = read_columns(run / EVALUATIONS)["seconds"][-1] / 60
        shown = ", ".join(f"{name} {value:.4g}" for name, value in scores(run).items())
        print(f"{run}: {shown}, in {minutes:.1f} minutes", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
