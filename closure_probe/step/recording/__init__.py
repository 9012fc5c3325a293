"""Watch one running thread, and give an `Event` for each allocation and free, with its cause.

Read `follower.py` first: it notes which line and module run when. `segments` then matches those
times to the allocations that torch's profiler saw. Neither stands between the user and an operator,
so results cannot change.
"""
