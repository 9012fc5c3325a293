"""The code that runs in workers, which may lack this package. Read `parcel.py` first.

These modules travel inside pickles, as `shipping.py` describes. At their top they import only the
standard library, each other, and the few modules of `compat` that travel too.
"""
