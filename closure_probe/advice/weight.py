"""What is heavy enough to trouble the user with."""

from __future__ import annotations

from closure_probe.capture.naming.entries import Capture

_HEAVY_BYTES = 100_000


def heavy_bytes(capture: Capture) -> int:
    """The least saving that is worth a finding: 100 kB, and 1% of the total."""
    return max(_HEAVY_BYTES, capture.root.bytes // 100)
