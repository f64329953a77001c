"""Text from people, and numbers for them."""

import io

import chardet

# A few bytes cannot tell legacy code pages apart, so the most common one stands for them all.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE = 1_000_000


def open_text(data: bytes | io.BufferedReader, encoding: str | None = None) -> io.TextIOWrapper:
    """A stream of the text in `data`, whose lines all end in a line feed."""
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    if encoding is None:
        found = chardet.detect(file.read(_SAMPLE), include_encodings=_ENCODINGS, max_bytes=_SAMPLE)
        encoding = found["encoding"] or "utf-8"
        file.seek(0)
    return io.TextIOWrapper(file, encoding, "replace")


def shown_score(value: float, decimals: int = 1) -> str:
    """A return for people to read. A small one keeps three digits."""
    return f"{value:.3g}" if 0 < abs(value) < 10 ** (1 - decimals) else f"{value:.{decimals}f}"
