"""The entry points that act on submissions: `guard`, `install`, `uninstall` and `probe`.

The user's arguments go in, and become `Settings` for `cluster`'s hooks. Read `guards.py` first.
"""
