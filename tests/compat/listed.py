"""The private names that `compat` lists, and a way to take one out of its library."""

import contextlib
import ctypes
import gc
import importlib
import inspect
import pkgutil
import re
import sys

from closure_probe import compat
from closure_probe.compat import names


def listed_in(*modules):
    loaded = (importlib.import_module(f"closure_probe.compat.{module}") for module in modules)
    return list(dict.fromkeys(name for each in loaded for name in getattr(each, "NAMES", ())))


ALL_NAMES = listed_in(*(module.name for module in pkgutil.iter_modules(compat.__path__)))


@contextlib.contextmanager
def removed(name):
    """Delete an attribute, or for `function@word` rename the word in the function's code."""
    found = names.resolve(name)
    with contextlib.ExitStack() as undo:
        if "@" in name:
            function = inspect.unwrap(found)
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = renamed(function.__code__, name.partition("@")[2])
        else:
            for owner in owners(*name.split(":")):
                undo.enter_context(deleted(owner, re.split("[.:]", name)[-1]))
        assert names.missing([name]) == [name]
        yield


def renamed(code, pattern):
    def each(words):
        return tuple(
            f"moved{w}" if type(w) is str and re.fullmatch(pattern, w) else w for w in words
        )

    fields = ("co_names", "co_varnames", "co_consts")
    return code.replace(**{field: each(getattr(code, field)) for field in fields})


def owners(modules, path):
    """All that have the attribute at the end of `path`: modules, or an object and its classes."""
    above, _, attribute = path.rpartition(".")
    if above:
        holder = names.resolve(f"{modules}:{above}")
        found = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
    else:
        found = filter(None, map(sys.modules.get, modules.split("|")))
    return [each for each in found if attribute in vars(each)]


@contextlib.contextmanager
def deleted(owner, attribute):
    """Unlike `delattr`, this also works on a class that is written in C."""
    is_class = isinstance(owner, type)
    attributes = gc.get_referents(vars(owner))[0] if is_class else vars(owner)
    drop_cached_lookups = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
        ("PyType_Modified", ctypes.pythonapi)
    )
    value = attributes.pop(attribute)
    try:
        drop_cached_lookups(owner if is_class else type(owner))
        yield
    finally:
        attributes[attribute] = value
        drop_cached_lookups(owner if is_class else type(owner))
