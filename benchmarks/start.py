"""A whole compiled SAC run of 1,010 steps, against SB3's: `python -m benchmarks.start`.

Ten of the steps are updates, so nearly all of the time is imports and compiling.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from lightning_rl import study

_RUN = (
    "from benchmarks import cases, contender, peers; case = cases.CASES['sac']; "
    "{}case, lambda steps: None, 1010)"
)
OURS, SB3 = _RUN.format("contender.train_ours("), _RUN.format("peers.train_sb3('sb3', ")


def seconds(program: str, folder: str) -> float:
    """The compiler's caches lie under TMPDIR, so a new folder makes a cold start."""
    environment = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, check=True
    )
    return time.perf_counter() - began


def seconds_per_cell(cells: int = 5) -> float:
    """The time from the end of one cell of a single step to the end of the next."""
    settings = {"model": "SAC", "data.env": "Hopper-v5", "data.eval_episodes": 0}
    config = {"seeds": list(range(cells)), "set": {**settings, "trainer.max_steps": 1}}
    with tempfile.TemporaryDirectory() as folder:
        ends = [(path / "last.ckpt").stat().st_mtime for path in study(config, folder).finished]
    return (max(ends) - min(ends)) / (cells - 1)


def main() -> None:
    """Print a Markdown table. Each run is followed by one of Stable-Baselines3's."""
    with tempfile.TemporaryDirectory() as folder:
        seconds(SB3, folder)  # brings the libraries into the disk cache
        pairs = [(seconds(OURS, folder), seconds(SB3, folder)) for _ in range(4)]
    print("| Start | Seconds | Stable-Baselines3's | Ours / theirs |\n|---|--:|--:|--:|")
    for name, chosen in (("Cold", pairs[:1]), ("Cached", pairs[1:])):
        ours, theirs = (median(column) for column in zip(*chosen, strict=True))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f} |")
    print(f"\nA further cell of a study takes {seconds_per_cell():.1f} s besides its training.")


if __name__ == "__main__":
    main()
