"""From a live object, or a pickle file, to a named tree. Data goes one way through three folders.

`objects` knows what one object is and holds. `sizing` follows pickle through all of them, and gives
a graph with exact bytes. `naming` gives that graph the paths that a user would type. For a file,
`pickles` takes the place of `sizing`.

Read `sizing/totals.py` first, and then `naming/entries.py`.
"""
