"""Pack an object into a small pickle and the memory that it refers to, and unpack it.

The oracle is a plain cloudpickle round trip. Nothing here knows Ray: `pack` is given its pickler.
The code that unpacks is in `worker`.
"""
