"""`owned-reference`: code that outlives this process captures a reference that does not."""

from __future__ import annotations

from collections.abc import Iterator

from closure_probe.advice.situation import DETACHED_OWNER, Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.compat import ray_store

CODE = "owned-reference"


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
    if not situation.route.outlives_process:
        return
    owned = [last_typed(entry) for entry in capture.entries if ray_store.is_owned_here(entry.value)]
    if owned:
        others = f" That is also true of {len(owned) - 1:,} more." if len(owned) > 1 else ""
        yield Tip(
            CODE,
            owned[0],
            "Its data is lost when this process ends, and whatever starts after that gets "
            f"OwnerDiedError.{others}",
            f"Load the data {situation.there}, or {DETACHED_OWNER}.",
        )
