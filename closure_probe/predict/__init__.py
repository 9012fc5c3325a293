"""The memory of a step at a size that is never run, and of a whole search.

Read `prediction.py` first. `exploration` picks some small sizes, `sample_runs` traces the step at
each, and `growth` extrapolates every allocation. `exploration` then checks the result.

`planner` does the same for a search, in a worker that `cluster/planning.py` starts. `screening`
finds the keys that matter, and `exploration` fits them from `trial_runs`. A `Plan` holds the fits.
"""
