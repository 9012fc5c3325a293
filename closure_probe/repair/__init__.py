"""Get round what cannot travel: rebuild it in the worker, send its module, or leave it behind.

All of it happens while pickling, so the driver's own objects stay as they are. Read `plan.py`
first: a `RepairPlan` gives other reductions for some objects. For `leave`, `matches` finds the
references that the user's patterns name, and `cuts` takes them out of their holders' reductions.
"""
