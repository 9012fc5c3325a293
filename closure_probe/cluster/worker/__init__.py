"""Code that runs in Ray's workers. It travels by value, since they may lack this package.

Cloudpickle sends a nested function by value, and one at a module's top level by name. So each
module here has a factory, which runs on the driver, and all that a worker runs is nested inside it
and calls nothing else from this package.
"""
