"""All that exists only so that what earlier releases stored, or taught users to type, still works.

`pickles` loads their pickles, `paths` finds the paths that they spelled differently, and `reports`
reads their reports. `tests/released/` has samples that each release really wrote.
"""
