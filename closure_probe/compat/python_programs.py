"""Run a module as `python -m` does.

The public `runpy.run_module` takes the module out of `sys.modules` when its code ends, and restores
`sys.argv`. The program's threads and exit handlers would then find neither.
"""

from __future__ import annotations

import runpy

from closure_probe.compat.names import Feature

NAMES = ("runpy:_run_module_as_main",)
LASTING_MAIN = Feature("keep a module as __main__ for its exit handlers", NAMES)


def run_as_main(module: str, *, sets_argv: bool) -> None:
    """Run `module` in the namespace of `__main__`. With `sets_argv`, its file is `sys.argv[0]`."""
    if LASTING_MAIN.works():
        runpy._run_module_as_main(module, sets_argv)  # type: ignore[attr-defined]
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
