"""Steps per second against Stable-Baselines3 and SBX: `python -m benchmarks.speed [CASE ...]`.

All contenders of a case stay alive, and train one at a time in alternating windows, so that a
change in the machine's speed meets them all alike. Each peer is given its best thread count.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cases import CASES
from lightning_rl.machine import usable_cores

NAMES = {"ours": "lightning_rl", "sb3": "Stable-Baselines3", "sbx": "SBX"}
HEADER = (
    "| Case | Library | Threads | Steps/s (range) | Ours / theirs | First update (s) | Peak MB |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


class Contender:
    """A training process that waits between windows."""

    def __init__(self, library: str, case: str, folder: str, cores: int = 0) -> None:
        # The compiler's caches lie under TMPDIR, so a new folder makes a cold start.
        environment = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        self.log = Path(folder, f"{library}{cores}.log")
        began = time.perf_counter()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.contender", library, case, str(cores)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
            )
        self.latest = self._answer()
        self.first_update = time.perf_counter() - began

    def window(self, seconds: float, threads: int = 0) -> float:
        """Train for a while, and return the steps per second."""
        print(
            json.dumps({"seconds": seconds, "threads": threads}),
            file=self.process.stdin,
            flush=True,
        )
        self.latest = self._answer()
        return float(self.latest["rate"])

    def close(self) -> None:
        """End the process."""
        self.process.communicate()

    def _answer(self) -> dict[str, Any]:
        for line in self.process.stdout or ():
            if line.startswith("{"):
                return dict(json.loads(line))
        raise RuntimeError(self.log.read_text())


def measure(name: str, rounds: int, seconds: float, folder: str) -> None:
    """Print one case's rows."""
    counts = sorted({1, *(n for n in (2, 4, 8) if n < usable_cores()), usable_cores()})
    cold = Contender("ours", name, folder)
    cold.close()
    sb3 = Contender("sb3", name, folder)
    options = {"ours": {0: Contender("ours", name, folder)}, "sb3": dict.fromkeys(counts, sb3)}
    if CASES[name].in_sbx and importlib.util.find_spec("sbx"):
        options["sbx"] = {count: Contender("sbx", name, folder, count) for count in counts}
    rates: dict[str, dict[int, list[float]]] = {k: {n: [] for n in v} for k, v in options.items()}
    for turn in range(rounds + 1):
        for library, contenders in options.items():
            for threads, contender in contenders.items():
                # The first turn is not counted: a second graph may still be compiling.
                rate = contender.window(seconds if turn else 1, threads * (library == "sb3"))
                rates[library][threads] += [rate] if turn else []
    for library, found in rates.items():
        threads = max(found, key=lambda count: median(found[count]))
        best, contender = found[threads], options[library][threads]
        ratios = [ours / theirs for ours, theirs in zip(rates["ours"][0], best, strict=True)]
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        start = f"{contender.first_update:.0f}"
        if library == "ours":
            ratio, start = "", f"{cold.first_update:.0f} cold, {start} cached"
        speed = f"{median(best):,.0f} ({min(best):,.0f} to {max(best):,.0f})"
        cells = (name, NAMES[library], threads or "default", speed, ratio, start)
        print(
            f"| {' | '.join(map(str, cells))} | {contender.latest['megabytes']:,.0f} |", flush=True
        )
    for contender in {one for contenders in options.values() for one in contenders.values()}:
        contender.close()
    command = [sys.executable, "-m", "benchmarks.floor", name]
    floor = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    parts = f"environment {floor['env'] * 1e6:,.0f} µs + products {floor['products'] * 1e6:,.0f} µs"
    print(f"| {name} | Floor: {parts} | | {1 / sum(floor.values()):,.0f} | | | |", flush=True)


def main() -> None:
    """Measure the chosen cases, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="windows for each contender")
    parser.add_argument("--seconds", type=float, default=2, help="the least length of a window")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}")
    if not importlib.util.find_spec("sbx"):
        print('SBX is not installed, and is left out. pip install ".[bench]" adds it.\n')
    print(HEADER, flush=True)
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, arguments.rounds, arguments.seconds, folder)


if __name__ == "__main__":
    main()
