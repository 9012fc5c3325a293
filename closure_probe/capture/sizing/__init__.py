"""From a live object to the `Graph` of its pickle, with an exact total and no names.

Read `totals.py` first, which does it in four steps. `sampling` chooses the objects to *open*, which
is to look at in Python, and a walk numbers those in pickle's order. `unsampled` has the C pickler
weigh all the others, and `counter` gives the exact total.
"""
