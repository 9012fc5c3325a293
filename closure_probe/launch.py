"""Under `python -m closure_probe`, keep the user's folder out of our own imports.

Python puts that folder first on the import path, where a file such as `html.py` would take the
place of a module that we need. So the package imports this before anything else. The command puts
the folder back for the user's program.
"""

import os
import sys

_typed = sys.orig_argv[-len(sys.argv) :][:1] if sys.argv[:1] == ["-m"] else []
_is_our_command = _typed in (["closure_probe"], ["-mclosure_probe"])
if _is_our_command and not getattr(sys.flags, "safe_path", False):
    sys.path[0] = os.path.dirname(sys.executable)  # as the `closure-probe` script has it
