"""From an object to the graph of its pickle, with exact bytes and no names.

`totals` does it in four steps. `sampling` chooses the objects to look at in Python, and `walker`
numbers those in pickle's order. `unsampled` has the C pickler weigh all the others, and `counter`
gives the exact total.
"""
