"""Put this package's own code into a pickle, for a process that may lack the package.

A worker may have no closure_probe, or another release of it. A checkpoint that holds one of our
objects may be written by `torch.save`, which cannot pickle code, and read by another version of
Python. So our code travels as source text. `shipped(function)` pickles as the text of the
function's module, and of each module of ours which that one imports.

Loading runs each text once in a process, as a module whose name ends in a digest of the text. Two
releases therefore never mix, and what a worker must remember is an ordinary global of one module.

A module that travels has to import our other modules at its top, in the form
`from closure_probe.part.module import name`. An import inside a function gets the worker's own
closure_probe, if it has one.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import operator
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

PREFIX = "closure_probe_"
"""How the name of a module begins where it has arrived."""

_LOAD = (
    "import sys, types\n"
    "if name not in sys.modules:\n"
    "    module = types.ModuleType(name)\n"
    "    module.__shipped__ = name, source, imports\n"
    "    exec(compile(source, f'<{name}>', 'exec'), vars(module))\n"
    "    sys.modules.setdefault(name, module)\n"
)
_DOCSTRING = r'(?ms)^( *)""".+?"""$'
_OWN_IMPORT = r"(?m)(?<=^from )closure_probe\S+"


class Deferred:
    """Exists only to be pickled, and loads as `function(*args)`.

    It has `__call__` only so that pickle accepts it as the function of another reduction.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction

    def __call__(self, *args: Any) -> NoReturn:
        raise TypeError("Only what this loads as can be called.")


def after(first: object, obj: object) -> Deferred:
    """Loads as `obj`, once `first` has been loaded."""
    return Deferred(operator.getitem, (first, obj), 1)


class Shipped:
    """Calls a top-level function or class, and loads as what its module has under that name."""

    def __init__(self, code: Any) -> None:
        self._code = code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._code(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Shipped:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._code.__module__
        name = f"{_text_of(module)[0]}:{self._code.__name__}"
        return pkgutil.resolve_name, (after(_loading(module), name),)


def shipped(code: F) -> F:
    """Let any pickler send a top-level function or class of ours.

    A function that is decorated with this can be pickled again wherever it has arrived. A class
    names `shipped(TheClass)` in its `__reduce__`.
    """
    return cast(F, _shipped(code))


_shipped = functools.cache(Shipped)  # a pickle then has each only once


@functools.cache
def _loading(module: str) -> Deferred:
    """Loads as the name under which `module` has by then been run."""
    name, source, imports = _text_of(module)
    scope = {"name": name, "source": source, "imports": [*map(_loading, imports)]}
    return after(Deferred(exec, _LOAD, scope), name)


@functools.cache
def _text_of(module: str) -> tuple[str, str, list[str]]:
    """The name and the source with which a module travels, and the modules that it needs.

    Docstrings are left out, but not their lines, so that a traceback's numbers hold.
    """
    if arrived := vars(sys.modules[module]).get("__shipped__"):
        return tuple(arrived)
    source = inspect.getsource(sys.modules[module])
    source = re.sub(_DOCSTRING, lambda found: found[1] + '""' + "\n" * found[0].count("\n"), source)
    imports = re.findall(_OWN_IMPORT, source)
    source = re.sub(_OWN_IMPORT, lambda found: _text_of(found[0])[0], source)
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    return f"{PREFIX}{module.rpartition('.')[2]}_{digest}", source, imports
