"""What to do with code that is about to go to a cluster. Nothing here knows Ray.

A hook in `cluster` describes the way that the code will take as a `Route`, and calls `decide`. That
finds the `Settings` in force, measures the code, and returns a `Decision` for the hook to carry
out. The `Session` owns all that outlasts one call.
"""
