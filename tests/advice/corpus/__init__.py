"""Objects as people really hold them, each with the report that it has to get.

A case yields its trainable. If there are findings, it then follows their fixes by hand, and yields
the trainable again.
"""

from typing import NamedTuple

import numpy as np

CASES = []


class Case(NamedTuple):
    steps: object
    culprit: str | None
    """The first one. None where all of it is too light to matter."""
    findings: dict
    """For each code and path, the words of its fix that the case follows."""


def case(culprit, *findings):
    def register(steps):
        CASES.append(Case(steps, culprit, {(code, path): words for code, path, words in findings}))

    return register


def noise(*shape):
    """Data that equals no other."""
    return np.random.default_rng([*shape, next(_seeds)]).random(shape)


_seeds = iter(range(10**6))
