"""Run each object's own pickling code once, however often we look at the object.

A `__getstate__` or `__reduce__` may use up a generator, delete a lock or draw a seed. So it must
run exactly as often as it would without us, though measuring and packing make several passes.

`Reductions` records what that code returned, and every later pass replays the record. Our one run
then has to take the place of Ray's. Either Ray gets our pickle, or its pickler is lent the recorded
reductions through a `Loan`. Where Ray pickles first, a `Loan` records what it does. Where no pickle
of Ray's is near, the record is *closed*: it runs no code of the user's at all.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from closure_probe.capture.objects import authors
from closure_probe.capture.objects.authors import Author
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.members import attributes, columns_of
from closure_probe.compat import ray_core, ray_tensors
from closure_probe.compat.picklers import PROTOCOL, pickler_class

Table = Mapping[type, Callable[[Any], Any]]
"""A pickler's `dispatch_table`."""

Guess = Callable[[Any], tuple[Any, ...]]
"""Gives the reduction that stands for an object whose own code may not run."""

PICKLES_OTHERS = "closure_probe_pickles_others"
"""A class of ours has this attribute if reducing it pickles the user's objects."""

_HOOKS = ["__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__"]
_HOOKS.append("__getattribute__")
if sys.version_info < (3, 11):  # `object` has no `__getstate__` there
    _HOOKS.append("__getattr__")
# Ray's reducers must run in each pickle, since they tell Ray which references are in it.
_UNRECORDED = ("ray", "cloudpickle", "numpy")

_current: contextvars.ContextVar[Reductions | None] = contextvars.ContextVar("record", default=None)
_loan: contextvars.ContextVar[Loan | None] = contextvars.ContextVar("loan", default=None)


def as_nothing(obj: object) -> tuple[Any, ...]:
    """The guess for a report, which must claim nothing that may be untrue."""
    return tuple, ()


def as_its_attributes(obj: object) -> tuple[Any, ...]:
    """The guess for asking what an object may bring along."""
    return tuple, (), (type(obj), attributes(obj), *map(list, columns_of(obj)))


class NotRun(Exception):
    """Pickling would have to run the user's code, and may not."""


def _refuse(obj: object) -> NoReturn:
    raise NotRun(type(obj).__name__)


class _Outcome:
    """What one run of an object's pickling code gave: a reduction, a name or an error."""

    __slots__ = ("_error", "_lists", "_reduced", "obj")

    def __init__(self, obj: Any, reduce: Callable[[], Any]) -> None:
        self.obj = obj  # its `id` is a key, and so must not be reused
        self._error: Exception | None = None
        self._lists: dict[int, list[Any]] = {}
        try:
            self._reduced = reduced = reduce()
            if type(reduced) is tuple:  # its items and pairs are iterators, good for one pass
                for place, part in enumerate(reduced[3:5], 3):
                    if isinstance(part, Iterator):
                        self._lists[place] = list(part)
        except Exception as error:
            if type(error) is RecursionError or "during iteration" in str(error.args[:1]):
                raise  # that says more of the moment than of the object
            self._error = error

    def replay(self) -> Any:
        if self._error:
            raise self._error
        if not (lists := self._lists):
            return self._reduced
        return tuple(iter(lists[n]) if n in lists else part for n, part in enumerate(self._reduced))


class Reductions:
    """The record for one submission."""

    def __init__(self, closed_with: Guess | None = None) -> None:
        """With a guess, it is closed from the start."""
        self.has_users_code = False
        """Whether any of the recorded code is the user's, and not a library's."""
        self.guessed: dict[int, Any] = {}
        """By `id`, the objects whose code was not run because the record was closed."""
        self._guess = closed_with
        self._outcomes: dict[int, _Outcome] = {}
        self._owed: dict[int, _Outcome] | None = {} if closed_with else None
        self._authors: dict[type, Author | None] = {}
        self._guess_in_force: Callable[[], Guess | None] | None = None

    @property
    def is_open(self) -> bool:
        return self._guess is None

    def close(self) -> None:
        """Run no more of the user's code. Whatever is met from now on is not being sent."""
        if self.is_open:
            self._guess, self._owed = as_nothing, self._outcomes.copy()

    def forget(self) -> None:
        """Let go of all that was recorded, which may be as large as the pickle."""
        self._outcomes, self._owed, self._guess = {}, {}, as_nothing

    def reopened(self) -> contextlib.AbstractContextManager[None]:
        """Apply the record to a block that makes a pickle to send, and so must guess nothing."""
        return self._applied(lambda: None)

    def without_guesses(self) -> contextlib.AbstractContextManager[None]:
        """Apply the record to a block in which pickling raises `NotRun` in place of guessing."""
        return self._applied(lambda: self._guess and _refuse)

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Have every pickler of ours in this thread use the record during a block."""
        return self._applied(lambda: self._guess)

    @contextlib.contextmanager
    def _applied(self, guess_in_force: Callable[[], Guess | None]) -> Iterator[None]:
        token, outer = _current.set(self), self._guess_in_force
        self._guess_in_force = guess_in_force
        try:
            yield
        finally:
            self._guess_in_force = outer
            _current.reset(token)

    def of(self, obj: Any, table: Table, protocol: int = PROTOCOL) -> Any:
        """The reduction of `obj`, or `NotImplemented` if a pickler can safely ask `obj` itself."""
        if (author := self._author(type(obj), table)) is None:
            return NotImplemented
        if (outcome := self._outcomes.get(id(obj))) is None:
            guess = self._guess_in_force() if self._guess_in_force else self._guess
            if guess and author is Author.USER:
                reduction, self.guessed[id(obj)] = guess(obj), obj
                return reduction
            lender = None if guess else _loan.get()
            outcome = (lender and lender.take(obj, table)) or _run(obj, table, protocol)
            self._keep(outcome, author)
        return outcome.replay()

    def lent(self) -> Loan:
        """Have Ray's next pickle of each recorded object use the record."""
        return Loan(self._outcomes.copy() if self._owed is None else self._owed.copy())

    def listening(self) -> Loan:
        """Record what Ray's pickler does during a `with` block."""
        return Loan({}, self)

    def _keep(self, outcome: _Outcome, author: Author) -> None:
        self._outcomes[id(outcome.obj)] = outcome
        self.has_users_code |= author is Author.USER

    def _author(self, cls: type, table: Table) -> Author | None:
        if cls not in self._authors:
            self._authors[cls] = _author_of_pickling(cls, table.get(cls))
        return self._authors[cls]


def current() -> Reductions | None:
    """The record that is applied in this thread."""
    return _current.get()


def current_or_closed() -> Reductions:
    """That record or, outside any, one that runs no code of the user's."""
    return _current.get() or Reductions(closed_with=as_its_attributes)


def _run(obj: Any, table: Table, protocol: int) -> _Outcome:
    registered = table.get(type(obj))
    return _Outcome(obj, lambda: registered(obj) if registered else obj.__reduce_ex__(protocol))


def _author_of_pickling(cls: type, registered: Any) -> Author | None:
    """Whose code pickles an instance of `cls`: USER, LIBRARY, or None if it needs no record."""
    if any(PICKLES_OTHERS in vars(base) for base in cls.__mro__):
        return Author.USER
    if issubclass(cls, type) or ray_tensors.is_zero_copy(registered):
        return None
    hooks = _HOOKS.copy()
    if issubclass(cls, dict):
        hooks.append("items")
    elif issubclass(cls, list):
        hooks.append("__iter__")
    found = {
        _author_of_code(vars(base)[name], base.__module__)
        for base in cls.__mro__
        for name in hooks
        if name in vars(base)
    }
    if registered:
        is_serializer = package_of(getattr(registered, "__module__", "")) == "ray"
        is_serializer &= package_of(cls.__module__) != "ray" and bool(_wrapped_by(registered))
        codes = _wrapped_by(registered) if is_serializer else [registered]
        found.update(_author_of_code(code, getattr(code, "__module__", "")) for code in codes)
    return Author.USER if Author.USER in found else Author.LIBRARY if any(found) else None


def _author_of_code(code: Any, module: object) -> Author | None:
    """`module` is where `code` was found. A Python function says better where it is from."""
    is_function = type(code) is types.FunctionType
    if is_function:
        if any(authors.is_users_file(inner.__code__.co_filename) for inner in _wrapped_by(code)):
            return Author.USER
        module = code.__globals__.get("__name__")
    if package_of(str(module)) in _UNRECORDED or str(module).startswith("closure_probe"):
        return None
    author = (
        authors.of_file(code.__code__.co_filename) if is_function else authors.of_module(module)
    )
    return {Author.RUNTIME: None, Author.USER: Author.USER}.get(author, Author.LIBRARY)


def _wrapped_by(function: Any) -> list[types.FunctionType]:
    """The functions in a closure, as in a decorator's or that of `ray.util.register_serializer`."""
    if type(function) is not types.FunctionType:
        return []
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            continue
    return [value for value in found if type(value) is types.FunctionType]


class Loan:
    """Inside its `with` block, Ray's pickler in this thread takes reductions from us, each once."""

    def __init__(
        self, outcomes: dict[int, _Outcome] | None = None, listener: Reductions | None = None
    ) -> None:
        self._outcomes, self._listener = outcomes or {}, listener
        self._outer: Loan | None = None
        self._token: contextvars.Token[Loan | None] | None = None

    @classmethod
    def of_one(cls, obj: object, reduction: tuple[Any, ...]) -> Loan:
        return cls({id(obj): _Outcome(obj, lambda: reduction)})

    @property
    def is_empty(self) -> bool:
        return not self._outcomes

    def __enter__(self) -> None:
        if self._outcomes or self._listener:
            self._outer, self._token = _loan.get(), _loan.set(self)
            _HOOK.add(self)

    def __exit__(self, *exc_info: object) -> None:
        if self._token:
            _HOOK.remove(self)
            _loan.reset(self._token)
            self._outcomes, self._outer, self._token = {}, None, None

    def take(self, obj: Any, table: Table) -> _Outcome | None:
        """The outcome to use for `obj`, from this loan or one around it."""
        if outcome := self._outcomes.pop(id(obj), None):
            if not self._outcomes:
                _HOOK.remove(self)  # a search may go on for hours
            return outcome
        outcome = self._outer.take(obj, table) if self._outer else None
        if self._listener and (author := self._listener._author(type(obj), table)):
            outcome = outcome or _run(obj, table, PROTOCOL)
            self._listener._keep(outcome, author)
        return outcome


class _Hook:
    """Stands in front of `reducer_override` in Ray's pickler, for as long as any loan needs it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loans: set[Loan] = set()
        self._installed: tuple[Any, Any, Any] | None = None

    def add(self, loan: Loan) -> None:
        with self._lock:
            self._loans.add(loan)
            if not self._installed:
                pickler = pickler_class()
                plainly = pickler.reducer_override
                pickler.reducer_override = ours = _lending(plainly)
                self._installed = pickler, plainly, ours

    def remove(self, loan: Loan) -> None:
        with self._lock:
            self._loans.discard(loan)
            if self._installed and not self._loans:
                pickler, plainly, ours = self._installed
                if pickler.reducer_override is ours:  # otherwise someone has wrapped it since
                    pickler.reducer_override, self._installed = plainly, None


def _lending(plainly: Any) -> Any:
    def reducer_override(pickler: Any, obj: Any) -> Any:
        loan = _loan.get()
        is_our_own_pass = _current.get() or ray_core.is_dry_run()
        if loan and not is_our_own_pass and (outcome := loan.take(obj, pickler.dispatch_table)):
            return outcome.replay()
        return plainly(pickler, obj)

    return reducer_override


_HOOK = _Hook()
