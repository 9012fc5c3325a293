"""A live object or a pickle file goes in, and a `Report` comes out.

Read `examination.py` first, which joins `capture`, `advice` and `repair` for a live object.
`stored` adds the data that Ray stores by itself. `objects` and `files` have the public
functions, `measure` and `explain`.
"""

from closure_probe.measuring.files import explain
from closure_probe.measuring.objects import measure

__all__ = ["explain", "measure"]
