"""Get round what cannot travel: rebuild it in the worker, send its module, or leave it behind.

All of it happens while pickling. A `Plan` gives other reductions for some objects, and the driver's
own objects stay as they are.
"""
