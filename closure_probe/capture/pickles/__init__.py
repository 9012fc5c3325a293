"""From a pickle file to a `Graph` like that of a live object, without running any of the file.

Read `reading.py` first. `containers` unpacks the file and `opcodes` reads it. `machine` plays the
opcodes on *shadows*, which are inert stand-ins for the objects, and `shapes` recognises what each
shadow would have been. An object in Ray's store is read in the same way.
"""
