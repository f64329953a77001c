"""Steps per second against other libraries: `python -m benchmarks.speed [CASE ...]`.

All contenders of a case stay alive, and train one at a time in alternating windows, so that a
change in the machine's speed meets them all alike. Each peer is given its best thread count.
"""

import argparse
import importlib.util
import json
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cases import CASES, CPU_CASES, GPU_CASES
from lightning_rl.machine import usable_cores
from lightning_rl.optim.products import usable_routes

NAMES = {
    "ours": "lightning_rl",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rsl_rl": "rsl_rl",
    "floor": "Floor",
}
OTHERS = ("start", "workers", "memory")
"""Benchmarks with a table of their own."""
HEADER = (
    "| Case | Library | Threads | Steps/s (range) | Ours / theirs | Peak MB |\n"
    "|---|---|--:|--:|--:|--:|"
)
Lineup = dict[str, dict[int, "Contender"]]


class Contender:
    """A process that waits between windows."""

    def __init__(
        self, library: str, case: str, folder: str, cores: int = 0, precision: str = "32-true"
    ) -> None:
        program = [
            "benchmarks.contender",
            precision if library == "ours" else library,
            case,
            str(cores),
        ]
        if library == "floor":
            program = ["benchmarks.floor", case, precision]
        self.log = Path(folder, f"{library}{cores}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.latest = self._answer()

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


def contenders(
    name: str, peers: list[str], counts: list[int], folder: str, precision: str
) -> Lineup:
    """Each library's process for each thread count. Only JAX needs one for each."""
    lineup = {"ours": {0: Contender("ours", name, folder, precision=precision)}}
    for peer in peers:
        if peer == "sbx":
            lineup[peer] = {count: Contender(peer, name, folder, count) for count in counts}
        else:
            lineup[peer] = dict.fromkeys(counts, Contender(peer, name, folder))
    return lineup


def measure(name: str, lineup: Lineup, rounds: int, seconds: float) -> None:
    """Print one case's rows."""
    rates: dict[str, dict[int, list[float]]] = {k: {n: [] for n in v} for k, v in lineup.items()}
    floors = []
    for turn in range(rounds + 1):
        for library, processes in lineup.items():
            for threads, contender in processes.items():
                # The first turn is not counted: a second graph may still be compiling.
                rate = contender.window(seconds if turn else 1, threads * (library != "sbx"))
                if turn and library == "floor":
                    floors.append(contender.latest)
                rates[library][threads] += [rate] if turn else []
    for library, found in rates.items():
        threads = max(found, key=lambda count: median(found[count]))
        best, contender = found[threads], lineup[library][threads]
        ratios = [ours / theirs for ours, theirs in zip(rates["ours"][0], best, strict=True)]
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        speed = f"{median(best):,.0f} ({min(best):,.0f} to {max(best):,.0f})"
        label, memory = NAMES[library], f"{contender.latest['megabytes']:,.0f}"
        if library == "floor":
            env, products = (median(x[part] for x in floors) * 1e6 for part in ("env", "products"))
            label, memory = f"{label}: environment {env:,.1f} µs + products {products:,.1f} µs", ""
        cells = (name, label, threads or "", speed, "" if library == "ours" else ratio, memory)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def processor() -> str:
    """Its name, and the routes that it has for products."""
    path = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", path.read_text() if path.exists() else "")
    return f"{named[1] if named else platform.processor()} ({', '.join(usable_routes())})"


def main() -> None:
    """Measure the chosen cases, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join([*CASES, *OTHERS]))
    parser.add_argument("--rounds", type=int, default=3, help="windows for each contender")
    parser.add_argument("--seconds", type=float, default=2, help="the least length of a window")
    parser.add_argument("--gpu", action="store_true", help="the GPU's rows, in a few minutes")
    parser.add_argument("--precision", choices=("32-true", "auto"), default="32-true", help="ours")
    arguments = parser.parse_args()
    names = arguments.cases or (GPU_CASES if arguments.gpu else [*CPU_CASES, *OTHERS])
    if unknown := set(names) - {*CASES, *OTHERS}:
        parser.error(f"unknown case {', '.join(unknown)}")
    absent = {peer for peer in ("sbx", "rsl_rl") if not importlib.util.find_spec(peer)}
    if absent:
        print(f'Left out: {", ".join(sorted(absent))}. pip install ".[bench]" adds them.\n')
    counts = sorted({1, *(n for n in (2, 4, 8) if n < usable_cores()), usable_cores()})
    if arguments.gpu:
        counts, absent = sorted({1, min(4, usable_cores())}), absent | {"sbx"}
    print(f"{processor()}, {usable_cores()} cores, precision {arguments.precision}\n")
    print(HEADER, flush=True)
    for name in (name for name in names if name in CASES):
        peers = [peer for peer in CASES[name].peers if peer not in absent]
        with tempfile.TemporaryDirectory() as folder:
            lineup = contenders(name, peers, counts, folder, arguments.precision)
            if not CASES[name].is_game:
                lineup["floor"] = {
                    0: Contender("floor", name, folder, precision=arguments.precision)
                }
            measure(name, lineup, arguments.rounds, arguments.seconds)
            for contender in {one for processes in lineup.values() for one in processes.values()}:
                contender.close()
    for name in (name for name in names if name in OTHERS):
        print(flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


if __name__ == "__main__":
    main()
