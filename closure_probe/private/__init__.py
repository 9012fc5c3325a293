"""Every private name of Ray and torch that the library uses, one module for each.

`tests/test_private.py` fails, with the name, when one of them moves.
"""
