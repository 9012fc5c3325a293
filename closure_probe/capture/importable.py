"""Whether another process would find a module."""

from __future__ import annotations

import sys


def is_importable(module_name: str) -> bool:
    """Whether a new process like this one would find the module, without importing it."""
    package = module_name.partition(".")[0]
    module = sys.modules.get(package)
    if module is None or package in sys.stdlib_module_names:
        return True
    file = vars(module).get("__file__") or ".py"
    if not file.endswith(".py") or "site-packages" in file:
        return True  # libraries load parts of themselves under names that no finder knows
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return package != "__main__" and any(finder.find_spec(package, None) for finder in finders)
