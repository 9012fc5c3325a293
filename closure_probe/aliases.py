"""The former names of modules, which pickles from earlier releases still spell out."""

import sys

from closure_probe.report import changes
from closure_probe.step import prediction, trace

_FORMER_NAMES = {"diffing": changes, "step.predicting": prediction, "step.tracing": trace}


def register() -> None:
    """Let `pickle.load` find each module under its former name."""
    sys.modules.update({f"closure_probe.{old}": new for old, new in _FORMER_NAMES.items()})
