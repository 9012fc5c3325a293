"""Memory inside a training step. The user's running code goes in, and a frozen `Usage` comes out.

Data goes one way through three folders. `recording` turns torch's profiler and Python's tracing
into events. `analysis` turns those into allocations and a snapshot of the peak, and `findings`
turns the snapshot into advice.

Read `trace.py` first. It joins the folders through `open_traces` while a trace runs, and through
`summary` after it.
"""
