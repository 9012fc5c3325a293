"""Measure what is about to go to workers, and decide what to do with it. Read `decision.py` first.

A hook in `cluster` picks the `Route` that the code will take, and calls `decide`. That finds the
settings in force in `session`, has `examination` join `capture`, `advice` and `repair`, and returns
a `Decision` for the hook to carry out. `measuring` has the public functions that only examine.

Nothing here submits or stores anything. The folder is not called `guard`, since the function of
that name would hide it.
"""
