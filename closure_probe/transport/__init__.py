"""Pack an object into a `Parcel`, a small pickle and the memory it refers to, and unpack it.

Read `packer.py` first, and then `worker/parcel.py`, which unpacks. The unpacked object must be what
a plain cloudpickle round trip would give.

This package does not talk to a cluster: `cluster` gives `pack` its pickler, and stores the parcel.
It is not independent of Ray, though. It shares code with `capture.sizing`, which uses the Ray
helpers in `compat`.
"""
