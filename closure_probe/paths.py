"""Paths: the expression a user would type to reach an object.

Each step takes the path so far and a key. None of them calls the user's `__repr__`.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable
from typing import Any

Step = Callable[[str, Any], str]

_LONGEST_KEY = 80


def variable(_parent: str, name: str) -> str:
    """A name that stands by itself, whatever led to it."""
    return name


def suffix(parent: str, text: str) -> str:
    return parent + text


def attribute(parent: str, name: str) -> str:
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{parent}.{name}"
    return f"getattr({parent}, {name!r})"


def item(parent: str, key: object) -> str:
    return f"{parent}[{key!r}]"


def nth(parent: str, position: int) -> str:
    """A member of a set, or a key of a dict."""
    return f"list({parent})[{position}]"


def nth_value(parent: str, position: int) -> str:
    """A dict's value whose key cannot be typed."""
    return f"list({parent}.values())[{position}]"


def rest(parent: str) -> str:
    """The folded tail of a container."""
    return f"{parent}[...]"


def is_literal(key: Any) -> bool:
    """Whether `key` is short and can be typed back from its `repr`."""
    if type(key) is tuple:
        return len(key) <= 4 and all(type(part) is not tuple and is_literal(part) for part in key)
    if type(key) in (str, bytes):
        return len(key) <= _LONGEST_KEY
    if type(key) in (int, float):
        return bool(abs(key) < 1e30)
    return key is None or type(key) is bool


def is_within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith((f"{ancestor}.", f"{ancestor}["))


def matcher(pattern: str) -> Callable[[str], object]:
    """A test for paths. In `pattern`, `*` stands for any text, and all else for itself."""
    return re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL).fullmatch
