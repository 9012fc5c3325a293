"""Where the user is: the route that their code takes, and the settings that are in force.

Every offer of a switch is made here. None is made that is on already, or that cannot work there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from closure_probe.advice.reads import Uses
from closure_probe.capture.naming.entries import MOST_ALIASES, Capture, Entry
from closure_probe.capture.objects.wrappers import is_class, layers
from closure_probe.routes import Route
from closure_probe.settings import Settings

DETACHED_OWNER = "keep it in a named actor with lifetime='detached', and fetch it from that actor"


@dataclass
class Situation:
    route: Route
    settings: Settings | None
    """None where the code is only measured."""
    code: Capture
    try_repair: Callable[[], Sequence[object] | None]
    """Returns what `repair` would leave behind, or None if it would not get all of it through."""

    @property
    def there(self) -> str:
        """The place in the user's code that runs in the worker, as in "create it ..."."""
        if self.route.has_constructor and is_class(layers(self.code.root.value)[-1]):
            return f"in the {self.route.code}'s constructor"
        return self.route.place or f"inside the {self.route.code}"

    def remedy(self) -> str:
        """The general advice on code that is over its budget."""
        route, settings = self.route, self.settings
        if route.runs_in and route.is_rays:
            return ""  # it is data, which has no budget
        if not route.can_offload:
            unchanged = ""
        elif settings is None:
            unchanged = (
                "To run it unchanged, submit it inside `with closure_probe.guard():`, which by "
                "default moves the weight to the object store. "
            )
        elif settings.on_oversize == "offload":
            unchanged = "Where it can be offloaded, it runs unchanged. "
        else:
            unchanged = f"To run it unchanged, pass {self.switch('on_oversize', 'offload')}. "
        hand_over = DETACHED_OWNER if route.outlives_process else route.hand_over
        other_way = f"or {hand_over}" if hand_over else "and stop capturing it"
        return f"{unchanged}To make it smaller, load the data above {self.there}, {other_way}."

    def switch(self, name: str, value: object = True) -> str:
        """What the user would type to set that switch."""
        return (self.settings or Settings()).spelled(name, value)

    def passing(self, switches: str) -> str:
        """The words that tell the user to turn on `switches`."""
        return f"pass {switches}" if self.settings else f"pass {switches} to guard() or probe()"

    @property
    def may_share(self) -> bool:
        """Whether `share=True` can apply."""
        return self.route.can_enclose and (self.settings or Settings()).copy_on_write

    @functools.cached_property
    def left_by_repair(self) -> list[Entry] | None:
        """What repair would leave behind, or None if it is not to be offered.

        It is offered only if all then travels, and the code is not seen to use what stays.
        """
        if self.route.can_enclose and self.settings and self.settings.repair:
            return None
        if (left := self.try_repair()) is None:
            return None
        entries = [entry for entry in map(self.code.entry_of, left) if entry]
        return None if any(map(self._uses.has, entries)) else entries

    def config_switches(self) -> str | None:
        """The switches that would move values out of a config, if any would."""
        settings = self.settings or Settings()
        off = [] if settings.repair else [self.switch("repair")]
        if settings.on_oversize != "offload":
            off.append(self.switch("on_oversize", "offload"))
        return " and ".join(off) if off and self.route.can_enclose else None

    def leaving(self, names: Sequence[str]) -> str | None:
        """The `leave=` that adds `names` to the patterns in force, where `leave` applies."""
        patterns = dict.fromkeys([*(self.settings.leave if self.settings else ()), *names])
        return self.switch("leave", [*patterns]) if self.route.can_enclose else None

    def with_switches(self, change: str, entry: Entry) -> str:
        """The fix for an `entry` that cannot travel: `change`, and the switches that would do."""
        is_in_code = self.code.entry_of(entry.value) is entry
        can_leave = is_in_code and entry.parent is not None and not self._uses.has(entry)
        leave = self.leaving(_every_path(entry)) if can_leave else None
        left = self.left_by_repair if is_in_code or self._offloads else None
        if not self.route.can_enclose:
            return change + self.portable_offer(entry) if is_in_code else change
        repair = self.switch("repair")
        if left is None or any(ancestor in left for ancestor in entry.lineage()):
            switches = " or ".join(filter(None, (leave, None if left is None else repair)))
            unused = f" If it is never used there, {self.passing(switches)}."
            return change + unused if switches else change
        is_split = any(entry in part.lineage() for part in left)
        does = "leaves behind only what cannot travel" if is_split else "takes care of it"
        unused = f", or {leave} if it is never used" if leave else ""
        return f"{change} Or {self.passing(repair)}, which {does}{unused}."

    def portable_offer(self, entry: Entry) -> str:
        """The sentence that offers `portable` for `entry`, if it would do, with a space before."""
        if self.left_by_repair is None:
            return ""
        *_, outermost, root = [entry, *entry.lineage()]
        # Ray takes no wrapped actor or deployment, so there the variable is wrapped.
        is_part = self.route.has_constructor and outermost is not root
        what = outermost.path if is_part else "what you send"
        return f" Or wrap {what} in closure_probe.portable()."

    @property
    def _offloads(self) -> bool:
        return (self.settings or Settings()).on_oversize == "offload"

    @functools.cached_property
    def _uses(self) -> Uses:
        return Uses(self.code)


def _every_path(entry: Entry) -> list[str]:
    """Leaving an object behind under only one of its names would keep it in the pickle."""
    names = [entry.path, *(path for path in entry.also_at if not path.is_within(entry.path))]
    if len(entry.aliases) == MOST_ALIASES:  # there may be more, as each of many clients has one
        names = [*dict.fromkeys(path.with_any_index() for path in names)]
    return [*map(str, names)]
