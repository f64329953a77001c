"""Sharing cores with other programs.

Between two operations, an OpenMP thread spins instead of sleeping. On idle cores that is a tenth
faster. On shared cores it spins while the thread it waits for cannot run, and a run collapses. GNU
OpenMP stops spinning when it manages more threads than there are CPUs. So while the cores are
contended, a spare team of sleeping threads is kept alive. The arithmetic does not change.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from threadpoolctl import threadpool_info

_PERIOD = 0.25
_CONTENDED, _FREE = 0.15, 0.03  # shares of the time spent waiting for a core


@contextlib.contextmanager
def yielding_when_contended(threads: int) -> Iterator[None]:
    """Watch the calling thread's waits for a core. Without Linux and GNU OpenMP, do nothing."""
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    pools = threadpool_info() if threads > 1 else []  # the search reads every loaded library
    runtimes = [pool["filepath"] for pool in pools if pool["prefix"] == "libgomp"]
    ended = threading.Event()
    if runtimes and statistics.exists():
        threading.Thread(target=_watch, args=(statistics, runtimes, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _watch(statistics: Path, runtimes: list[str], ended: threading.Event) -> None:
    def waiting_share() -> float:
        before = int(statistics.read_text().split()[1])
        ended.wait(_PERIOD)
        return (int(statistics.read_text().split()[1]) - before) / 1e9 / _PERIOD

    def hold_spare_team() -> None:
        """The team lives as long as the thread that started it."""
        size, nothing = len(os.sched_getaffinity(0)) + 1, ctypes.CDLL(None).getpid
        for runtime in runtimes:
            ctypes.CDLL(runtime).GOMP_parallel(nothing, None, size, 0)
        while not ended.is_set() and waiting_share() > _FREE:
            pass

    while not ended.is_set():
        if waiting_share() > _CONTENDED:
            holder = threading.Thread(target=hold_spare_team, daemon=True)
            holder.start()
            holder.join()
