"""Code that runs in Ray's workers. It travels by value, since they may lack this package.

Cloudpickle sends a nested function by value, and one at a module's top level by name. Tune does the
pickling for `stand_in` and `traced_class`, so there all that a worker runs is nested in a factory,
and calls nothing else from this package. We pickle `ticket` ourselves, and ask for it by value.
"""
