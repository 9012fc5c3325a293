"""The settings of `probe` and `guard`: arguments first, then the environment, then defaults."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast, get_args

from closure_probe.sizes import Size, parse_size

OnOversize = Literal["offload", "raise", "warn"]

DEFAULT_BUDGET = "10MB"


@dataclass(frozen=True)
class Settings:
    """The arguments of one guard or probe. None stands for one that was not given."""

    given_budget: int | None = None
    given_outcome: OnOversize | None = None
    copy_on_write: bool = True
    trace_memory: bool = False
    repair: bool = False
    leave: tuple[str, ...] = ()
    share: bool = False
    are_flags: bool = False
    """Whether they came from the command line. Advice then names its flags."""

    @classmethod
    def parse(
        cls,
        budget: Size | None,
        on_oversize: OnOversize | None,
        copy_on_write: bool,
        trace_memory: bool,
        repair: bool,
        leave: Iterable[str],
        share: bool,
    ) -> Settings:
        if on_oversize is not None and on_oversize not in get_args(OnOversize):
            raise ValueError(
                f"on_oversize must be 'offload', 'raise' or 'warn', not {on_oversize!r}."
            )
        switches = {"copy_on_write": copy_on_write, "trace_memory": trace_memory, "repair": repair}
        for name, switch in (*switches.items(), ("share", share)):
            if not isinstance(switch, bool):
                raise TypeError(f"{name} must be True or False, not {switch!r}.")
        if share and not copy_on_write:
            raise ValueError(
                "share=True maps data copy-on-write, which copy_on_write=False forbids."
            )
        if not is_off():
            budget_from_environment()  # a bad value fails now, and not hours into a job
        given = None if budget is None else parse_size(budget)
        return cls(given, on_oversize, copy_on_write, trace_memory, repair, _patterns(leave), share)

    @property
    def changes_pickle(self) -> bool:
        """Whether the pickle may differ from the plain one."""
        return self.repair or bool(self.leave)

    def spelled(self, switch: str, value: object) -> str:
        """What the user would type to set one switch: a keyword, or a command's flag."""
        if not self.are_flags:
            return f'{switch}="{value}"' if type(value) is str else f"{switch}={value!r}"
        flag = f"--{switch.replace('_', '-')}"
        if value is True:
            return flag
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{flag} {shlex.quote(str(text))}" for text in values)

    @property
    def budget_bytes(self) -> int:
        choices = self.given_budget, budget_from_environment(), parse_size(DEFAULT_BUDGET)
        return next(choice for choice in choices if choice is not None)

    @property
    def on_oversize(self) -> OnOversize:
        return self.given_outcome or cast(OnOversize, _mode()) or "offload"


def _patterns(leave: Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(leave, Iterable) and not isinstance(leave, str | bytes)
    patterns = tuple(leave) if is_list else (None,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("leave must be a list of path patterns, as in leave=['self.*_history'].")
    return cast(tuple[str, ...], patterns)


def is_off() -> bool:
    return _mode() == "off"


def budget_from_environment() -> int | None:
    text = os.environ.get("CLOSURE_PROBE_BUDGET", "").strip()
    try:
        return parse_size(text) if text else None
    except ValueError as error:
        raise ValueError(f"CLOSURE_PROBE_BUDGET: {error}") from None


def _mode() -> str:
    mode = os.environ.get("CLOSURE_PROBE", "").strip().lower()
    if mode not in ("", "off", *get_args(OnOversize)):
        raise ValueError(f"CLOSURE_PROBE must be offload, raise, warn or off, not {mode!r}.")
    return mode
