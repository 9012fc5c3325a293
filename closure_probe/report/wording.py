"""A report's second line, and its general advice on code that is too large.

A guard's report takes its wording from the entry point that the code was submitted through. A
report from `measure` or `explain` has no entry point, and gets the wording for its subject here.
"""

from __future__ import annotations

from closure_probe.legacy import reports as legacy
from closure_probe.tree import Measurement, Wording


def remedy(subject: str, hand_fix: str = "", *, can_offload: bool = False) -> str:
    """The general advice on a `subject` that is too large. `hand_fix` replaces `ray.put`."""
    shrink = f"To make it smaller, load the data above inside the {subject}, or " + (
        f"pass it through {hand_fix} and stop capturing it."
        if hand_fix
        else f"capture only ref = ray.put(data), and call ray.get(ref) inside the {subject}."
    )
    offload = (
        "To run it unchanged, submit it inside `with closure_probe.guard():`, which by default "
        "moves the weight to the object store. "
    )
    return offload * can_offload + shrink


TRAINABLE = Wording(
    "Ray's limit is {limit}, or half of that with two or more trials, "
    "as Ray sends the trainable twice.",
    remedy("trainable", "tune.with_parameters", can_offload=True),
)
NEUTRAL = Wording(
    "Each process that it is sent to loads a copy.",
    "To make it smaller, load the data above in the process that needs it, and stop capturing it.",
)
_FILE = Wording("Nothing in it was run. Its paths start at obj.", "")


def of(report: Measurement) -> Wording:
    """The report's own wording if it has any, or else the default for its subject."""
    subject = report.subject
    if wording := report.wording or {"trainable": TRAINABLE, "file": _FILE}.get(subject):
        return wording
    advice = remedy(subject, can_offload=subject in ("task", "actor"))
    return Wording(legacy.CONTEXTS.get(subject, ""), advice)
