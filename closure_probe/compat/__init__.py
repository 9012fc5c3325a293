"""Every private name of Ray and torch that the library uses, in a few small modules.

Those of Ray are listed in each module's `NAMES`, which `guard` checks before it relies on them.
`tests/test_private.py` fails, with the name, when one of them moves.
"""
