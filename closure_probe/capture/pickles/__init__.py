"""Break down a pickle file without running any of it.

`opcodes` reads the file, `machine` plays the opcodes on inert shadows of the objects, and `shapes`
recognises what each shadow would have been. The result is a graph like that of a live object.
"""
