# Makes a rebuilt object in a worker, and lets any pickler there pickle it again.
#
# Pickle asks `copyreg` about each object before it asks the object. So each class with a rebuilt
# instance gets a reducer there, which knows those instances and leaves all others as they were.
import copyreg
import functools
import os
import pickle
import pkgutil
import sys
import weakref
from typing import Any


class Rebuilder:
    # Has the source of a module of functions. A `reduce_...` function there turns an object into
    # `(make, args)` or `(make, args, state)`. `make` is the name of another function there, which
    # makes a new object. Or it is a function that finds one which the process already has.
    def __init__(self, source: str, driver: int) -> None:
        self.source, self.driver = source, driver
        self.functions: dict[str, Any] = {"__name__": __name__}
        exec(source, self.functions)

    def reduce(self, reducer: str, obj: object) -> Any:
        return self.loading(reducer, self.functions[reducer](obj))

    def loading(self, reducer: str, reduction: Any) -> Any:
        # A reduction that loads as `reduction` does. `reducer` is to pickle the result again.
        return reduction and (self, (reducer, reduction[0], *reduction[1]), *reduction[2:])

    def __call__(self, reducer: str, make: Any, *args: Any) -> Any:
        obj = (self.functions[make] if type(make) is str else make)(*args)
        if type(make) is not str and os.getpid() == self.driver:
            return obj  # the driver's own objects must pickle as they always did
        known, key = _reducers_of(type(obj)), id(obj)
        known[key] = functools.partial(self.reduce, reducer)
        try:
            weakref.finalize(obj, known.pop, key, None).atexit = False
        except TypeError:
            known[key].keeps_its_id_taken = obj
        return obj

    def __reduce__(self) -> Any:
        return _again("Rebuilder", self.source, self.driver)


class Registered:
    # The same for a repair of the user's, which is a function or the name of one.
    def __init__(self, repair: Any, class_name: str) -> None:
        self.repair, self.class_name = repair, class_name

    def reduce(self, obj: object) -> Any:
        is_name = type(self.repair) is str
        answer = (pkgutil.resolve_name(self.repair) if is_name else self.repair)(obj)
        can_write_code = "cloudpickle" in sys._getframe(2).f_globals.get("__name__", "")
        return (self, (answer[0], *answer[1])) if answer and (is_name or can_write_code) else answer

    def __call__(self, make: Any, *args: Any) -> Any:
        obj = make(*args)
        if type(obj).__name__ == self.class_name:
            _reducers_of(type(obj))["all"] = self.reduce
        return obj

    def __reduce__(self) -> Any:
        return _again("Registered", self.repair, self.class_name)


def _reducers_of(cls: type) -> Any:
    earlier: Any = copyreg.dispatch_table.get(cls)
    if hasattr(earlier, "closure_probe_reducers"):
        return earlier.closure_probe_reducers
    known: dict[Any, Any] = {}

    def reduce(obj: Any) -> Any:
        own = known.get(id(obj)) or known.get("all")
        plainly = earlier or (lambda obj: obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL))
        return (own and own(obj)) or plainly(obj)

    vars(reduce)["closure_probe_reducers"] = known
    copyreg.pickle(cls, reduce)
    return known


def _again(*args: object) -> Any:
    source, loading = globals()["__source__"], globals()["__loading__"]
    return eval, (f"{loading}(*args)", {"source": source, "loading": loading, "args": args})


def main(cls: str, *args: Any) -> Any:
    return globals()[cls](*args)
