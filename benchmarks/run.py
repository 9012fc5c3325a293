"""Run the benchmarks, or those named, and write their figures into docs/benchmarks.md.

Each figure is also printed with its target, and whether it meets that.
"""

import importlib
import re
import sys

from harness import ROOT
from local_ray import loopback_only

BENCHMARKS = ["measuring", "shapes", "submitting", "offloading", "sharing", "configs", "tasks"]
BENCHMARKS += ["explaining", "resending", "steps", "loops", "searches", "training", "tracing"]
BENCHMARKS += ["trials", "packing"]
ONLY_PRINTED = {"measuring-peers", "shapes", "submitting", "storing"}
ONLY_PRINTED |= {"predictions", "largest-sizes"}
PAGE = ROOT / "docs" / "benchmarks.md"


def figures(table):
    """The table without its column of targets, which are for us and not for the manual."""
    lines = table.splitlines()
    if lines[0].endswith("| Target |"):
        lines = [line[: line.rindex("|", 0, -1) + 1] for line in lines]
    return "\n".join(lines)


def main(names):
    if unknown := set(names) - {*BENCHMARKS, "on_gpu", "libraries"}:
        sys.exit(
            f"No benchmark is called {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}."
        )
    for name in names or BENCHMARKS:
        for key, table in importlib.import_module(name).run().items():
            print(table, end="\n\n", flush=True)
            if key in ONLY_PRINTED:
                continue
            between = rf"(?s)(<!-- {key} -->\n).*?(<!-- end -->)"
            page, count = re.subn(between, rf"\g<1>{figures(table)}\n\g<2>", PAGE.read_text())
            if count != 1:
                sys.exit(f"{PAGE.name} needs one pair of markers for {key}.")
            PAGE.write_text(page)


if __name__ == "__main__":
    with loopback_only():
        main(sys.argv[1:])
