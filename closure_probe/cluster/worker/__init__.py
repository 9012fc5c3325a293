"""Code that runs in Ray's workers. It travels by value, since they may lack this package.

Cloudpickle sends a nested function by value, and a top-level function by name. Ray does the
pickling for most of these modules, so all that a worker runs is nested in a factory, and calls
nothing else from this package. The exceptions are `ticket`, `relay` and `follower`, which we pickle
ourselves and register to go by value.
"""
