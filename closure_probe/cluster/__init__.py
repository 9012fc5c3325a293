"""The only part that drives Ray: its limits, its object store, hooks and stand-in trainables."""
