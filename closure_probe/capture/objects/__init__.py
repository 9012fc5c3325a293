"""One live object goes in. Its members, its description, or whose code it is comes out.

Read `members.py` first. Nothing here walks a whole graph, so `repair` and `step` use it too.
"""
