"""All that exists only so that what earlier releases stored still opens.

`pickles` loads their pickles, and `reports` completes their reports. `tests/released/` has samples
that the releases really wrote.
"""
