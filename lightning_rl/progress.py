"""Progress bars that also suit a log file."""

import sys
from typing import Any

from tqdm.auto import tqdm

_FIGURES = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"


def progress_bar(
    total: int, done: int = 0, unit: str = "", enabled: bool = True, leave: bool = True
) -> Any:
    """A live bar on a terminal or in a notebook, and elsewhere a line every 30 seconds."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        total=total,
        initial=min(done, total),
        unit=unit,
        unit_scale=total >= 1000,
        disable=not enabled,
        dynamic_ncols=live,
        bar_format="{percentage:3.0f}%" + ("|{bar}| " if live else " ") + _FIGURES,
        mininterval=0.25 if live else 30,
        maxinterval=60,
        miniters=1,
        delay=0 if live else 30,
        smoothing=0.05 if live else 0.3,
        leave=live and leave,
        file=sys.stderr if live else _Lines(),
    )


class _Lines:
    """Passes whole lines to standard error, without the control characters of a live bar."""

    def write(self, text: str) -> None:
        if "%" in text:
            print(text.strip(), file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()
