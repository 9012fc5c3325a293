"""The entry points that act on submissions: `guard`, `install`, `uninstall` and `probe`."""
