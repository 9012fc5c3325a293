"""The `closure-probe` command: arguments go in, and a report and an exit code come out.

`arguments` parses the command line. Read `commands.py` first, which does the work.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from closure_probe.cli import arguments, commands
from closure_probe.errors import FormatError, UnpicklableCaptureError


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parse(argv)
    if options.command == "run":
        return commands.run(options)  # the program's own errors and exit code pass through
    if options.command == "plan":
        return commands.plan(options)
    try:
        return commands.inspect(options)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except UnpicklableCaptureError as error:
        print(error, file=sys.stderr)
        return commands.OVER_BUDGET
    except (FormatError, commands.UsageError) as error:
        return commands.complain(str(error))
    except OSError as error:
        return commands.complain(f"{error.filename}: {error.strerror}")
