"""What a memory costs SAC on Hopper: `python -m benchmarks.memory`."""

import tempfile
from statistics import median

from benchmarks.speed import Contender

_ROUNDS, _SECONDS = 5, 2.0


def main() -> None:
    """Train with a GRU of 128 and without, in alternating windows, and print the ratios."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        plain, gru = Contender("ours", "sac", one), Contender("ours", "sac_gru", other)
        ratios = [plain.window(_SECONDS) / gru.window(_SECONDS) for _ in range(_ROUNDS + 1)][1:]
        peak = gru.latest["megabytes"] / plain.latest["megabytes"]
        plain.close()
        gru.close()
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print("| A GRU of 128, over none | Time for a step (range) | Peak memory |\n|---|--:|--:|")
    print(f"| SAC, Hopper | {spread} | {peak:.2f} |")


if __name__ == "__main__":
    main()
