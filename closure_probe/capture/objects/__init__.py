"""What one live object is: its members, its description, and whose code it is.

Nothing here looks at more than one object, so `repair` and `step` use it too.
"""
