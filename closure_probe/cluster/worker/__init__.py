"""Code that runs in Ray's workers. It travels by value, since they may lack this package.

Cloudpickle sends a nested function by value, and one at a module's top level by name. Ray does the
pickling for most of these, so all that a worker runs is nested in a factory, and calls nothing else
from this package. Only `ticket` we pickle ourselves, and ask for by value.
"""
