"""From torch's profiler and Python's tracing to events.

`follower` notes which line and module run when, and `segments` joins that to the allocations that
the profiler saw. Neither stands between the user and an operator, so results cannot change.
"""
