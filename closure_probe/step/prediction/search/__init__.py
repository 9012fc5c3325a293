"""The memory of a whole search. Nothing here knows Ray: `cluster/planning.py` brings the trainable.

Read `planner.py` first, which runs in a worker. It finds the `keys` that matter, has `exploration`
fit them, and returns what a `Plan` is made of. `trial_runs` stops a trainable after two steps.
"""
