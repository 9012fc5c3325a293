"""From recorded events to allocations: their peak, their roles, who holds them, and a timeline.

Read `allocation_log.py` first, which pairs each allocation with its free. `variable_scan` adds what
the user's variables tell, and `snapshot` picks out the peak, which `findings` reads.
"""
