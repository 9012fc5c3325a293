"""Colour and progress, both only on a terminal."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from closure_probe.display import printable, shorten

_STYLES = {
    r"\A.+|^What to do$": "1",
    r"^ +\d[\d.]* \w*B\b": "36",
    r"^ +\+[\d.]+ \w*B\b": "31",
    r"^ +-[\d.]+ \w*B\b": "32",
    r"(?<= )\[[a-z-]+(, saves [^]]+)?\]$": "33",
}
_PATIENCE_SECONDS = 0.4


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def coloured(text: str, stream: TextIO) -> str:
    if os.environ.get("NO_COLOR") or not _is_terminal(stream):
        return text
    for pattern, style in _STYLES.items():
        text = re.sub(pattern, f"\x1b[{style}m\\g<0>\x1b[0m", text, flags=re.MULTILINE)
    return text


@contextlib.contextmanager
def progress(status: Callable[[], str]) -> Iterator[None]:
    """Keep one line on the standard error up to date, if the block takes a while."""
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        line = ""
        while not done.wait(_PATIENCE_SECONDS):
            line = f"{printable(status())} ({time.monotonic() - start:.0f} s)"
            line = shorten(line, max(shutil.get_terminal_size().columns - 1, 20))
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        print(f"\r{' ' * len(line)}\r" if line else "", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    if _is_terminal(sys.stderr):
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.ident:
            thread.join()
