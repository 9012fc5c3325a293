"""All that drives Ray. Read `hooks.py` first.

`hooks` intercepts Ray's entry points. The handlers in `tune_hooks`, `remote_hooks` and
`library_hooks` ask `submission.decide` what to do, and the other modules do it. No module imports
Ray at its top, because a guard must not import Ray before the program does.
"""
