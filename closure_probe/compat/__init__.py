"""All that depends on the insides of Ray, torch or cloudpickle, each with its reason.

Every module lists the private names that it uses in `NAMES`. A guard checks Ray's before it relies
on them, and `tests/compat/` fails when any has moved or is used without being listed. What
`measure` calls here makes do without a name that has moved.
"""
