"""Pack an object into a small pickle and the memory that it refers to, and unpack it.

The oracle is a plain cloudpickle round trip. Nothing here knows Ray. The modules that unpack travel
with each parcel, by value, so that a worker does not need this package.
"""
