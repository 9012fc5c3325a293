"""Memory inside a training step.

`follower` notes which line and module run when, and `recorder` joins that to the allocations that
torch's profiler saw. Neither stands between the user and an operator, so results cannot change.
`ledger` keeps the blocks, `census` learns who holds them, and `summary` turns that into plain data.
"""
