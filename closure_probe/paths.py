"""Paths: the expression that a user would type to reach an object.

A path is a value, and becomes text only to be shown or saved. Paths join with `/`, as files' do:

    >>> str(variable("self") / attribute("rows") / item(3))
    'self.rows[3]'

Nothing here calls the user's `__repr__`.
"""

from __future__ import annotations

import ast
import contextlib
import keyword
import re
from typing import Any, Literal, NamedTuple

_LONGEST_KEY = 80
_SECRET_IN_URL = re.compile(
    r"://[^\s]*@|:.*[?&;#][\w.-]*(pass|pwd|secret|token|key|sig|auth|credential)[\w.-]*=",
    re.IGNORECASE,
)


class Step(NamedTuple):
    """One way from an object to another. The functions below make each kind, and explain it."""

    kind: Literal["attribute", "item", "nth", "nth_value", "expression", "pickled"]
    key: Any

    def spelling(self) -> tuple[str, str]:
        """The text that goes before the path so far, and the text that goes after it."""
        kind, key = self
        if kind == "attribute":
            is_typable = key.isidentifier() and not keyword.iskeyword(key)
            return ("", f".{key}") if is_typable else ("getattr(", f", {key!r})")
        if kind == "item":
            return "", f"[{key!r}]"
        if kind == "nth":
            return "list(", f")[{key}]"
        if kind == "nth_value":
            return "list(", f".values())[{key}]"
        return "", key

    @property
    def is_index(self) -> bool:
        return self.kind == "item" and type(self.key) is int


class Path(NamedTuple):
    """A variable, and the steps from it. A path without a `root` is relative to some holder."""

    root: str = ""
    steps: tuple[Step, ...] = ()
    scope: str = ""
    """The function that `root` is a variable of, unless that is the trainable itself."""

    def __truediv__(self, other: Path) -> Path:
        """Continue with `other`. One that has a root stands by itself, whatever led to it."""
        return other if other.root else Path(self.root, self.steps + other.steps, self.scope)

    def __str__(self) -> str:
        return self.spelled_from(self.start)

    def spelled_from(self, start: str) -> str:
        """The text of these steps, taken from the path that has the text `start`."""
        before, after = zip(("", start), *map(Step.spelling, self.steps), strict=True)
        return "".join((*reversed(before), *after))

    @property
    def start(self) -> str:
        """The root as it is written, with its scope."""
        return f"{self.scope}:{self.root}" if self.scope else self.root

    @property
    def key(self) -> Any:
        """The name or key that the path ends with."""
        return self.steps[-1].key if self.steps else self.root

    def up_to(self, count: int) -> Path:
        """This path with only its first `count` steps."""
        return Path(self.root, self.steps[:count], self.scope)

    def is_within(self, ancestor: Path) -> bool:
        """Whether this is `ancestor`, or goes through it."""
        return self.up_to(len(ancestor.steps)) == ancestor

    def relative_to(self, ancestor: Path) -> Path:
        return Path("", self.steps[len(ancestor.steps) :])

    def with_any_index(self) -> Path:
        """This path with `[*]` for each index, which makes it stand for all items alike."""
        steps = (Step("expression", "[*]") if step.is_index else step for step in self.steps)
        return Path(self.root, tuple(steps), self.scope)


def variable(name: str, scope: str = "") -> Path:
    return Path(name, (), scope)


def attribute(name: str) -> Path:
    return Path("", (Step("attribute", name),))


def item(key: object) -> Path:
    """An item of a sequence, or a dict's value whose key `is_literal`."""
    return Path("", (Step("item", key),))


def nth(position: int) -> Path:
    """A member of a set, or a key of a dict."""
    return Path("", (Step("nth", position),))


def nth_value(position: int) -> Path:
    """A dict's value whose key cannot be typed."""
    return Path("", (Step("nth_value", position),))


def value_under(key: object, position: int) -> Path:
    """A dict's value, by its key if that `is_literal`, and else by its position."""
    return item(key) if is_literal(key) else nth_value(position)


def expression(text: str) -> Path:
    """Any other way to a part, such as `.iloc[3]`."""
    return Path("", (Step("expression", text),))


def pickled(call: str) -> Path:
    """The way into what an object hands to pickle, such as `.__getstate__()`."""
    return Path("", (Step("pickled", call),))


SELF = variable("self")
PARAM_SPACE = variable("param_space")
OTHER_ITEMS = expression("[...]")
"""The small items of a long container, which a report folds into one node."""


def is_literal(key: Any) -> bool:
    """Whether `key` is short, is no secret, and can be typed back from its `repr`."""
    if type(key) is tuple:
        return len(key) <= 4 and all(type(part) is not tuple and is_literal(part) for part in key)
    if type(key) in (str, bytes):
        return len(key) <= _LONGEST_KEY and not is_secret(key)
    if type(key) in (int, float):
        return bool(abs(key) < 1e30)
    return key is None or type(key) is bool


def is_secret(key: object) -> bool:
    """Whether `key` is a URL with a password or a token in it. Paths end up in logs and files."""
    return type(key) in (str, bytes) and _SECRET_IN_URL.search(repr(key)) is not None


def from_describer(text: str) -> Path:
    """The path that a user's describer has written for a member. It is spelled back unchanged."""
    if text[:1] not in ".[":
        return variable(text)
    first = Path()
    if name := re.match(r"\.(\w+)", text):
        first = attribute(name[1])
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if not name and is_literal(key := ast.literal_eval(text[1:-1])):
            first = item(key)
    if not text.startswith(str(first)):
        first = Path()
    rest = text.removeprefix(str(first))
    return first if first.steps and not rest else first / expression(rest)
