"""Add the path of the culprit to a pickling error that we did not see coming, as from `ray.put`.

Every such error comes out of a call such as `dump(obj, file)`. Its traceback has the line of that
call, and the variables on that line. So nothing is hooked, and nothing is done until it fails.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import linecache
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from closure_probe import routes
from closure_probe.capture.objects.authors import is_users_file
from closure_probe.capture.objects.pickling import is_pickling_error
from closure_probe.capture.objects.wrappers import carrier
from closure_probe.capture.sizing.reductions import Reductions, as_its_attributes
from closure_probe.compat.python_internals import variables
from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError
from closure_probe.guards.examination import examine

_HEADING = "closure_probe found what could not be pickled:"
_ENOUGH_TO_MATCH = 60  # characters of the error; a finding shortens it


def add_path(error: BaseException) -> None:
    """The error keeps its type. If we fail, or find nothing, it stays as it is."""
    with contextlib.suppress(Exception):
        said = str(error) + "".join(getattr(error, "__notes__", ()))
        if isinstance(error, ClosureProbeError) or _HEADING in said:
            return
        causes = filter(is_pickling_error, _chain(error))
        if not (note := next(filter(None, (_note(cause, error) for cause in causes)), None)):
            return
        if add_note := getattr(error, "add_note", None):
            add_note(note)
        elif len(error.args) == 1:  # Python 3.10 has no notes
            error.args = (f"{error.args[0]}\n{note}",)


def _chain(error: BaseException | None) -> list[BaseException]:
    """The error and those that it was raised for, the earliest first."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.insert(0, error)
        error = error.__cause__ or error.__context__
    return chain


def _note(cause: BaseException, error: BaseException) -> str | None:
    places = list(traceback.walk_tb(cause.__traceback__))
    dumped = next(filter(None, (dict(_dumped_at(*place)) for place in places)), None)
    if not dumped:
        return None
    is_by_value = any("cloudpickle" in frame.f_code.co_filename for frame, _ in places)
    route = dataclasses.replace(routes.ELSEWHERE, pickler="ray" if is_by_value else "pickle")
    record = Reductions(closed_with=as_its_attributes)  # the user's pickling code has had its run
    report = examine(carrier(_as_the_user_knows(dumped, error)), route, record=record).report
    reason = str(cause)[:_ENOUGH_TO_MATCH]
    found = [each for each in report.findings if reason in each.message]
    lines = [printable(f"  {each.path}: {each.message} {each.fix}") for each in found]
    return "\n".join([_HEADING, *lines]) if lines else None


def _dumped_at(frame: FrameType, line: int) -> Iterator[tuple[str, Any]]:
    """The variables in the first argument of a `dump` or `dumps` on that line."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    scope = frame.f_globals | variables(frame)
    for call in ast.walk(ast.parse(source)):
        if not isinstance(call, ast.Call) or not call.lineno <= line <= (call.end_lineno or 0):
            continue
        if call.args and ast.unparse(call.func).endswith(("dump", "dumps")):
            names = (node.id for node in ast.walk(call.args[0]) if isinstance(node, ast.Name))
            yield from ((name, scope[name]) for name in names if name in scope)


def _as_the_user_knows(dumped: dict[str, Any], error: BaseException) -> dict[str, Any]:
    """Call each value by the user's name for it. Ray puts what it pickles in a list."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    users = [frame for frame in frames if is_users_file(frame.f_code.co_filename)]
    scopes = [*(frame.f_globals for frame in users), *map(variables, users)]
    names = {id(value): name for scope in scopes for name, value in scope.items()}
    known = {}
    for name, value in dumped.items():
        is_wrapped = type(value) is list and len(value) == 1 and id(value) not in names
        inner = value[0] if is_wrapped else value
        known[names.get(id(inner), name)] = inner
    return known
