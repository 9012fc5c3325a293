"""Code that travels to workers as source text, and so may import only the standard library.

Pickled code would do for a worker. But a placeholder is also saved in checkpoints, by picklers that
cannot write code, and is read back by other versions of Python.
"""
