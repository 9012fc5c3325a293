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
from collections.abc import Sequence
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


Progress = frozenset[int]
"""Each position in the patterns that the path so far can have reached. Empty, nothing can match."""

_OPENINGS = re.compile(r"(?:list\(|getattr\()*")
_ANY_KEY = "[\n]"  # only a star matches it, since a typed key has no raw line break


class Patterns:
    """The patterns of `leave` and `parts`. In them `*` stands for any text, all else for itself.

    They are matched one step at a time. A search carries a `Progress` down with it, and so can stop
    wherever no pattern could match any more. Such a search matches `list(tags)[3]` from its
    root, without what opens it.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._text: list[str] = []
        self._ends: dict[int, str] = {}
        starts, roots = [], []
        for pattern in patterns:
            starts.append(len(self._text))
            self._text += (*pattern, "")
            self._ends[end := len(self._text) - 1] = pattern
            roots.append(end - len(_OPENINGS.sub("", pattern, count=1)))
        self._start, self._at_root = self._past_stars(starts), self._past_stars(roots)
        self._moves: dict[tuple[Progress, str], Progress] = {}
        self.may_end_at_item = any(pattern.endswith(("]", "*")) for pattern in patterns)
        """Whether an item of a built-in container could be a match."""

    def match(self, path: str) -> bool:
        """Whether any pattern matches the whole text of a path."""
        return bool(self.matched(self._read(self._start, path)))

    def after(self, progress: Progress, path: Path) -> Progress:
        """The progress after a member's path. A variable's starts from the beginning."""
        if path.root:
            progress = self._read(self._at_root, path.start)
        for step in path.steps:
            progress = self._take(progress, step)
        return progress

    def matched(self, progress: Progress) -> list[str]:
        """The patterns that the path so far matches whole."""
        return [self._ends[end] for end in self._ends.keys() & progress]

    def _take(self, progress: Progress, step: Step) -> Progress:
        spelled = self._read(progress, step.spelling()[1])
        # `[*]` reaches every value of a dict, also one whose key cannot be typed.
        return spelled | self._read(progress, _ANY_KEY) if step.kind == "nth_value" else spelled

    def _read(self, progress: Progress, text: str) -> Progress:
        for character in text:
            if (move := (progress, character)) not in self._moves:
                staying = [at for at in progress if self._text[at] == "*"]
                moving = [at + 1 for at in progress if self._text[at] == character]
                self._moves[move] = self._past_stars(staying + moving)
            progress = self._moves[move]
        return progress

    def _past_stars(self, positions: list[int]) -> Progress:
        """`positions`, and those that follow where a star stands for nothing."""
        for at in positions:
            if self._text[at] == "*":
                positions.append(at + 1)
        return frozenset(positions)
