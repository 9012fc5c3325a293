"""Memory inside a training step. Data goes one way through four folders.

`recording` turns torch's profiler and Python's tracing into events. `analysis` turns those into
allocations and a snapshot of the peak, and `findings` turns the snapshot into advice. `prediction`
does all of that at small sizes, and scales the result.

The modules beside them join the folders: `open_traces` while a trace runs, and `summary` after it.
"""
