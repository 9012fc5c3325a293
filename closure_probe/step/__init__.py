"""Memory inside a training step.

`following` notes which line and module run when, and `recording` joins that to the allocations that
torch's profiler saw. Neither stands between the user and an operator, so results cannot change.
`ledger` keeps what was live at the peak, and `diagnosis` and `summary` turn that into plain data.
"""
