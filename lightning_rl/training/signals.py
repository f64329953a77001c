"""A signal raises a flag, and the loop saves at the next batch boundary."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import psutil

_STOPS = ("SIGINT", "SIGTERM", "SIGBREAK")  # the last is what Windows can send to a process


class Interrupted(BaseException):
    """Leaves a batch half done. It is no `Exception`, so that the compiler lets it through."""


class Signals:
    """`received` is the number of the first signal that asked to stop, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._earlier_children: set[psutil.Process] | None = None

    @contextlib.contextmanager
    def caught(self, requeue_signal: int | None) -> Iterator[None]:
        """Catch Ctrl-C, SIGTERM and the signal that asks for a requeue."""
        numbers = {getattr(signal, name, None) for name in _STOPS} | {requeue_signal}
        on_main = threading.current_thread() is threading.main_thread()
        previous = {n: signal.signal(n, self._handle) for n in numbers if n and on_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """A signal ends the processes that the block has started, and raises `Interrupted`."""
        outer = self._earlier_children
        self._earlier_children = _children() if outer is None else outer
        try:
            if not self.received:
                yield
        finally:
            self._earlier_children = outer
            if self.received:  # also where the block has turned it into an error of its own
                raise Interrupted

    def _handle(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for a stuck environment
        self.received = self.received or number
        if self._earlier_children is not None:
            for child in _children() - self._earlier_children:  # Python's exit would wait for them
                with contextlib.suppress(psutil.Error):
                    child.terminate()
            raise Interrupted


def _children() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def exit_for(number: int) -> BaseException:
    """What ends the program after a signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
