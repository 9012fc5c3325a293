"""From a live object to a named tree.

`totals` leads the way to a `graph`. A `survey` opens what is worth naming, by its `layout`, and the
`walker` numbers that in pickle's order. `tails` weighs all the rest on a `scale`, and the `counter`
gives the exact total. Then `entries` gives each object the path that a user would type, and `nodes`
turns the result into plain data. `pickles` builds the same graph from a file.
"""
