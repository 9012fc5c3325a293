"""All that depends on the insides of Ray, torch and other libraries, each with its reason.

Every module lists its private names in `NAMES`, and groups them by the `names.Feature` that needs
them. A guard checks Ray's on entry, and any other feature checks its own when it is used. A name
that has moved costs that one feature and a warning. `tests/compat/` removes each name in turn, and
fails if one is used without being listed.
"""
