"""Printing names that the user chose, whatever the terminal's encoding."""

import io
import sys


def print_any_text() -> None:
    """Keep `print` from failing on a character that the standard output's encoding lacks."""
    if not isinstance(sys.stdout, io.TextIOWrapper) or sys.stdout.encoding == "utf-8":
        return
    if sys.stdout.encoding == "ascii":  # the C locale, whose paths must come out as they went in
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    else:
        sys.stdout.reconfigure(errors="backslashreplace")
