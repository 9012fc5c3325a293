"""Stand for what was open for reading, and open it again at its first use in each process."""

import contextlib
import gc
import hashlib
import importlib
import mmap
import operator
import os
import pkgutil
import weakref
from typing import Any

from closure_probe.shipping import shipped

_PIECES, _PIECE_BYTES = 64, 2**16
_own = object.__getattribute__
_opened: "weakref.WeakSet[Reopened]" = weakref.WeakSet()


def fingerprint(path: str) -> str:
    """A digest of a small file's contents. For a large one, of pieces of it and of its time."""
    with open(path, "rb") as file:
        size, modified = (stat := os.fstat(file.fileno())).st_size, stat.st_mtime_ns
        step = max(size // _PIECES, _PIECE_BYTES)
        digest = hashlib.sha256(f"{size} {modified if step > _PIECE_BYTES else ''}".encode())
        for start in range(0, size, step):
            file.seek(start)
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()


def _check(path: str, expected: str) -> None:
    """Not an `OSError`, which libraries take for the end of a file or a bad format."""
    try:
        problem = None if fingerprint(path) == expected else "it is not the same file as it was"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise RuntimeError(
            f"closure_probe cannot open {path!r} again in this process: {problem}. Every node "
            "needs the file at that path, unchanged. Copy it with its time, as `rsync -t` does."
        )


class Reopened:
    """Acts as an instance of the class with that name. `opener()` makes the real one."""

    def __init__(
        self, class_name: str, path: str, expected: str, opener: Any, position: int | None
    ) -> None:
        _own(self, "__dict__").update(recipe=(class_name, path, expected, opener))
        _own(self, "__dict__").update(position=position, is_closed=False)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__reduce_ex__", "close"):
            return _own(self, name)
        cls = pkgutil.resolve_name(_own(self, "recipe")[0])
        if name == "__class__":
            return cls
        if name.startswith("__") and not hasattr(cls, name):  # pickle and others only ask
            raise AttributeError(name)
        return getattr(_real(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_real(self), name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return shipped(Reopened), (*_own(self, "recipe"), _position(self))

    def __repr__(self) -> str:
        return "<{} on {!r}>".format(*_own(self, "recipe"))

    def __enter__(self) -> Any:
        _real(self).__enter__()
        return self

    def __exit__(self, *exc_info: object) -> Any:
        return _real(self).__exit__(*exc_info)

    def close(self) -> None:
        state = _own(self, "__dict__")
        state["is_closed"] = True
        if "real" in state:
            state["real"].close()


def _forwarding(function: Any) -> Any:
    return lambda self, *args: function(_real(self), *args)


for _use in (bool, len, iter, next, operator.getitem, operator.contains):
    setattr(Reopened, f"__{_use.__name__}__", _forwarding(_use))


def _real(stand_in: Reopened) -> Any:
    state = _own(stand_in, "__dict__")
    if "real" not in state:
        _, path, expected, opener = state["recipe"]
        _check(path, expected)
        real = opener()
        if state["position"]:
            real.seek(state["position"])
        if state["is_closed"]:
            real.close()
        state.setdefault("real", real)  # another thread may have been first
        _opened.add(stand_in)
    return state["real"]


def _position(stand_in: Reopened) -> int | None:
    state = _own(stand_in, "__dict__")
    has_moved = "real" in state and state["position"] is not None and not state["real"].closed
    return state["real"].tell() if has_moved else state["position"]  # type: ignore[no-any-return]


# A forked child would share its parent's position in each file. So it opens its own.


def _before_fork() -> None:
    for stand_in in list(_opened):
        state = _own(stand_in, "__dict__")
        state["is_inherited"] = True
        with contextlib.suppress(OSError):  # text has no position while it is iterated over
            state.update(position=_position(stand_in), is_inherited=False)


def _in_child() -> None:
    for stand_in in list(_opened):
        if not (state := _own(stand_in, "__dict__")).get("is_inherited", True):
            state["parents"] = state.pop("real")  # closing it could release the parent's locks
            _opened.discard(stand_in)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


class ReopenedMap(mmap.mmap):
    """It is opened as it loads, since no stand-in can lend its memory to NumPy or `re`."""

    recipe: tuple[str, str, int, int]

    def __new__(cls, path: str, expected: str, length: int, offset: int, position: int) -> Any:
        _check(path, expected)
        with open(path, "rb") as file:
            self = super().__new__(
                cls, file.fileno(), length, access=mmap.ACCESS_READ, offset=offset
            )
        self.recipe = path, expected, length, offset
        self.seek(position)
        return self

    def __reduce__(self) -> Any:
        return shipped(ReopenedMap), (*self.recipe, self.tell())


@shipped
def open_hdf5(path: str, name: str | None) -> Any:
    file = importlib.import_module("h5py").File(path, "r")
    return file if name is None else file[name]


@shipped
def open_lmdb(path: str, **options: Any) -> Any:
    """LMDB allows a process one environment for each file, so this may be one that it has."""
    lmdb = importlib.import_module("lmdb")
    try:
        return lmdb.open(path, **options)
    except lmdb.Error:
        held = gc.get_referents(*gc.get_objects())
        held += gc.get_referents(*(each for each in held if not gc.is_tracked(each)))
        for each in held:
            with contextlib.suppress(lmdb.Error, OSError):  # it is closed, or its file is gone
                if type(each) is lmdb.Environment and os.path.samefile(each.path(), path):
                    return each
        raise
