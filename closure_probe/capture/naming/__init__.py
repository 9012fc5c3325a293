"""From a `Graph` of sizes to the frozen tree of `Node`s that a report shows.

Read `entries.py` first, which gives each object its path. `nodes` then freezes the result.
"""
