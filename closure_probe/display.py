"""Small pieces of text for people to read."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape what has no glyph, so that a name can neither break nor drive a console."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def columns_of(text: str) -> int:
    """The columns that `text` takes on a console."""
    widths = (1 + (unicodedata.east_asian_width(c) in ("W", "F")) for c in text)
    return sum(widths) - sum(map(bool, map(unicodedata.combining, text)))


def padded(text: str, columns: int) -> str:
    return text + " " * (columns - columns_of(text))


def shorten(text: str, width: int) -> str:
    """Cut the middle out of `text`: the two ends of a path say the most."""
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[head + 3 - width :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dimensions(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"
