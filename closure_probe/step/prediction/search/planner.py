"""Fit a trainable's memory over a search space.

Whole numbers that scale tensors are the *axes* of a fit, as in `predict_memory`. Any other key that
matters changes which tensors there are, so each combination of their values is a *variant* with a
fit of its own. The first variant is checked with larger runs, and the others use its sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from closure_probe.errors import ClosureProbeError
from closure_probe.step import packing
from closure_probe.step.analysis.snapshot import PeakSnapshot
from closure_probe.step.findings import diagnose
from closure_probe.step.prediction.exploration import Explored, Explorer
from closure_probe.step.prediction.growth import Point
from closure_probe.step.prediction.search.fitted import Fitted
from closure_probe.step.prediction.search.keys import Key
from closure_probe.step.prediction.search.screening import RunAt, Screened, screen
from closure_probe.tree import Finding

MOST_VARIANTS = 24


def fit_search(keys: Sequence[Key], run_at: RunAt) -> Fitted:
    found = screen(keys, run_at)
    if (count := math.prod(map(len, found.knots.values()))) > MOST_VARIANTS:
        raise ClosureProbeError(
            f"{', '.join(key.name for key in found.knots)} change the model in {count} "
            f"combinations, and at most {MOST_VARIANTS} are run. Plan with some of them fixed."
        )
    target: Point = tuple(key.high for key in found.axes) or (1,)
    surfaces, doubts, most = {}, [*_doubts_on_keys(found)], -1
    findings: tuple[Finding, ...] = ()
    for variant, explorer, explored in _variants(found, target, run_at):
        surfaces[variant] = explored.fit.surface()
        scaled, sample = explored.fit.with_shapes_at(target), explorer.samples[explored.fit.corner]
        doubts.append(explored.doubt_at(target, scaled))
        if scaled.peak > most:
            most, snapshot = scaled.peak, PeakSnapshot.at_peak_of(sample.log, scaled.allocations)
            findings = (*sample.log.models.findings.values(), *diagnose(snapshot))
    return Fitted(
        tuple(key.name for key in found.axes),
        {key.name: tuple(values) for key, values in found.knots.items()},
        {key.name: same for key, same in found.aliases.items()},
        surfaces,
        findings,
        next(filter(None, doubts), ""),
        sample.device,
        packing.card_bytes_of(sample.device),
    )


def _variants(
    found: Screened, target: Point, run_at: RunAt
) -> Iterator[tuple[tuple[Any, ...], Explorer, Explored]]:
    names, first = [key.name for key in found.axes], None
    # The last values come first, since more layers and a heavier optimizer show the most.
    for variant in itertools.product(*map(reversed, found.knots.values())):
        fixed = found.base | {key.name: v for key, v in zip(found.knots, variant, strict=True)}
        explorer = Explorer(
            lambda point, fixed=fixed: run_at(fixed | dict(zip(names, point, strict=False))),  # type: ignore[misc]
            target,
            backs_off=True,
        )
        if not names:
            explored = explorer.at_chosen([target])._replace(doubt="")  # it ran as it is
        elif first is None:
            first = explored = explorer.by_itself(lambda at: str(dict(zip(names, at, strict=True))))
        else:
            explored = explorer.at_chosen(first.axes)
            explored = explored._replace(doubt="", is_confirmed=first.is_confirmed)
        yield variant, explorer, explored


def _doubts_on_keys(found: Screened) -> Iterator[str]:
    for key in found.knots:
        if key.kind == "real" and key.draws:
            yield f"{key.name} changes the need, and only the two ends of its range were run"
