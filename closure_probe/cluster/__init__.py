"""All that drives Ray. Read `hooks.py` first.

`hooks` intercepts Ray's entry points. Their handlers are in `core`, `tune`, `libraries` and
`serve`. Each asks `decide` what to do, and the other modules do it. No module imports Ray at its
top, because a guard must not import Ray before the program does.
"""
