"""From a graph to a tree. `entries` gives each object its path, and `nodes` freezes the result."""
