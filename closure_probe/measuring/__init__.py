"""Make a `Report`, by joining `capture`, `advice` and `repair`.

`examination` does that for a live object. `objects` and `files` are the public ways in.
"""

from closure_probe.measuring.files import explain
from closure_probe.measuring.objects import measure

__all__ = ["explain", "measure"]
