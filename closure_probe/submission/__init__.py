"""Decide what to do with code that is about to go to a cluster. Read `decision.py` first.

A hook in `cluster` picks the `Route` that the code will take, and calls `decide`. That
finds the `Settings` in force, measures the code, and returns a `Decision` for the hook to carry
out. Nothing here submits or stores anything. It uses Ray only to pickle as Ray would, through
`compat`.
"""
