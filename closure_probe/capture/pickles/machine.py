"""Pickle's stack machine, run on shadows that only remember what they were made from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from closure_probe.capture.pickles.opcodes import Malformed, OpcodeReader
from closure_probe.compat import pickled_names as known

BUFFER = "PickleBuffer"

_HEAD = 256  # this many items of every container are kept
_FOLDED_BELOW = 4096

_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_DATA = {
    **dict.fromkeys(_TEXTS, "str"),
    **dict.fromkeys(("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"), "bytes"),
    **dict.fromkeys(("SHORT_BINSTRING", "BINSTRING"), "str"),
    **dict.fromkeys(("LONG1", "LONG4"), "int"),
    "BYTEARRAY8": "bytearray",
}
_INTEGERS = ("BININT1", "BININT2", "BININT")
_OTHER_ATOMS = {"NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT", "EXT1", "EXT2", "EXT4"}
_OTHER_ATOMS |= {"INT", "LONG", "FLOAT", "STRING", "UNICODE", "PERSID"}
_PASSED_OVER = ("PROTO", "FRAME", "READONLY_BUFFER")
_FROM_MARK = -1
_MAKERS = {  # the type made, and how many items it takes from the stack
    **{f"EMPTY_{name.upper()}": (name, 0) for name in ("list", "dict", "set", "tuple")},
    **{name.upper(): (name, _FROM_MARK) for name in ("list", "dict", "frozenset", "tuple")},
    **{f"TUPLE{count}": ("tuple", count) for count in (1, 2, 3)},
}
_FILLERS = {
    "APPEND": 1,
    "SETITEM": 2,
    **dict.fromkeys(("APPENDS", "SETITEMS", "ADDITEMS"), _FROM_MARK),
}
_CALLS = {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3}


class Global(NamedTuple):
    module: str
    name: str


class Shadow:
    """Stands for an object in the file. Short texts, numbers and globals are plain values."""

    __slots__ = (
        "args",
        "call",
        "count",
        "folded",
        "items",
        "owner",
        "size",
        "state",
        "total",
        "type",
    )

    def __init__(self, type_name: str, size: int) -> None:
        self.type = type_name
        """A built-in type's name, or "" for the result of a call."""
        self.size = self.total = size
        """Its own bytes, and its bytes together with all that it owns."""
        self.call: Any = None
        self.args: Any = None
        self.state: Any = None
        self.items: list[tuple[Any, Any]] = []
        """Its items as (key or position, value), without the small ones of a long container."""
        self.count = self.folded = 0
        self.owner: Shadow | None = None

    def held(self) -> list[Shadow]:
        parts = (self.call, self.args, self.state, *(part for pair in self.items for part in pair))
        return [part for part in parts if type(part) is Shadow]


Item = tuple[Any, int]
"""A value on the stack, and the bytes to charge to the object that takes it."""


def play(
    reader: OpcodeReader,
    storages: Mapping[str, int],
    buffers: Iterable[int] = (),
    *,
    is_nested: bool = False,
    most_opcodes: int | None = None,
) -> Any:
    """Play the next pickle, and return its shadow.

    `storages` sizes an archive's other files, and `buffers` the data that is out of band.
    """
    machine, widths = _Machine(dict(storages), iter(buffers)), dict[Shadow, int | None]()
    try:
        for count, (name, argument, size) in enumerate(reader.opcodes()):
            if count == most_opcodes:
                raise Malformed("has too many objects to list")
            machine.step(name, argument, size)
            if name == "BUILD" and is_joblib_array(built := machine.stack[-1][0]) and not is_nested:
                _pass_array(built, reader, widths)
        [(result, _)] = machine.stack
    except (IndexError, KeyError, ValueError, TypeError, AttributeError):
        raise Malformed("is damaged: its opcodes do not build an object") from None
    return result


def is_joblib_array(shadow: Shadow) -> bool:
    return type(shadow.call) is Global and shadow.call.name == known.JOBLIB_ARRAY


def _pass_array(array: Shadow, reader: OpcodeReader, widths: dict[Shadow, int | None]) -> None:
    """Charge an array for the data that joblib writes after it: raw, or a pickle if it has objects.

    `widths` remembers each dtype's item size, since a shadow that is folded forgets its parts.
    """
    state, start = dict(array.state.items), reader.position
    if (dtype := state["dtype"]) not in widths:
        widths[dtype] = _item_size(dtype)
    if (width := widths[dtype]) is None:
        play(reader, {}, is_nested=True)
    else:
        length = width * math.prod(int(size) for _, size in state["shape"].items)
        reader.skip(length, is_padded=state.get(known.JOBLIB_PADDING) is not None)
    _adopt(array, (None, reader.position - start))


def _item_size(dtype: Shadow) -> int | None:
    """A dtype's item size, read from its shadow, or None for a dtype that holds objects."""
    code, state = dtype.args.items[0][1], [value for _, value in dtype.state.items]
    size, flags = state[5], state[7]
    if flags & 1:
        return None
    return int(size if size > 0 else code[1:])


class _Machine:
    def __init__(self, storages: dict[str, int], buffers: Iterator[int]) -> None:
        self._storages, self._buffers = storages, buffers
        self.stack: list[Item] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, name: str, argument: bytes | None, size: int) -> None:
        stack = self.stack
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            value, cost = stack[-1]
            self._memo[_number(argument) if argument else len(self._memo)] = value
            stack[-1] = value, cost + size
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append((self._memo[_number(argument)], size))
        elif name in _DATA:
            if argument is None:
                stack.append((Shadow(_DATA[name], size), 0))
            else:
                stack.append((argument.decode(errors="replace") if name in _TEXTS else None, size))
        elif name == "NEXT_BUFFER":
            stack.append((Shadow(BUFFER, size + next(self._buffers, 0)), 0))
        elif name in _INTEGERS:
            stack.append((_number(argument, signed=name == "BININT"), size))
        elif name in _OTHER_ATOMS:
            stack.append((None, size))
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _MAKERS:
            type_name, count = _MAKERS[name]
            made = Shadow(type_name, size)
            fill(made, self._take(count), in_pairs=name == "DICT")
            stack.append((made, 0))
        elif name in _FILLERS:
            items = self._take(_FILLERS[name])
            fill(self._top(size), items, in_pairs=name.startswith("SET"))
        elif name not in _PASSED_OVER:
            self._step_on_objects(name, argument or b"", size)

    def _step_on_objects(self, name: str, argument: bytes, size: int) -> None:
        stack = self.stack
        if name in _CALLS:
            made = Shadow("", size)
            made.call, made.args, *_ = (_adopt(made, item) for item in self._take(_CALLS[name]))
            stack.append((made, 0))
        elif name in ("OBJ", "INST"):  # an instance of a class of Python 2's old style
            made, given = Shadow("", size), self._take(_FROM_MARK)
            made.call = _global(argument) if name == "INST" else _adopt(made, given.pop(0))
            fill(args := Shadow("tuple", 0), given, in_pairs=False)
            made.args = _adopt(made, (args, 0))
            stack.append((made, 0))
        elif name == "BUILD":
            [state] = self._take(1)
            built = self._top(size)
            built.state = _adopt(built, state)
        elif name == "BINPERSID":  # torch's is ("storage", type, key, ...)
            if type(named := stack[-1][0]) is Shadow and len(named.items) > 2:
                _adopt(named, (None, self._storages.pop(named.items[2][1], 0)))
        elif name == "GLOBAL":
            stack.append((_global(argument), size))
        elif name == "STACK_GLOBAL":
            (module, first), (member, second) = self._take(2)
            stack.append((Global(_text(module), _text(member)), size + first + second))
        elif name == "POP":
            _apply_state_setter(stack.pop()[0])
        elif name == "POP_MARK":
            self._take(_FROM_MARK)
        elif name == "DUP":
            stack.append((stack[-1][0], size))
        else:
            raise Malformed(f"uses the opcode {name}, which protocols 2 to 5 do not write")

    def _take(self, count: int) -> list[Item]:
        start = self._marks.pop() if count == _FROM_MARK else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _top(self, charge: int) -> Shadow:
        top = self.stack[-1][0]
        if type(top) is not Shadow:
            raise ValueError
        _adopt(top, (None, charge))
        return top


def _number(argument: bytes | None, *, signed: bool = False) -> int:
    return int.from_bytes(argument or b"", "little", signed=signed)


def _global(lines: bytes) -> Global:
    return Global(*lines.decode(errors="replace").split("\n")[:2])


def _text(value: Any) -> str:
    return value if type(value) is str else "?"


def _is_new(value: Any) -> bool:
    return type(value) is Shadow and value.owner is None


def _adopt(holder: Shadow, item: Item) -> Any:
    """Charge `holder` for an item, and make it the owner if nothing owns the value yet."""
    value, cost = item
    holder.size += cost
    holder.total += cost
    if _is_new(value) and value is not holder:
        value.owner = holder
        holder.total += value.total
    return value


def fill(container: Shadow, items: list[Item], *, in_pairs: bool) -> None:
    """Add items to a container. Past the first `_HEAD`, small ones only add to `folded`."""
    keys = items[::2] if in_pairs else [(container.count + n, 0) for n in range(len(items))]
    for key, item in zip(keys, items[1::2] if in_pairs else items, strict=True):
        size, total = container.size, container.total
        pair = _adopt(container, key), _adopt(container, item)
        container.count += 1
        shadows = [part for part in pair if type(part) is Shadow]
        if container.count > _HEAD and all(part.total < _FOLDED_BELOW for part in shadows):
            container.folded += container.total - total
            container.size = size
            _empty([part for part in shadows if part.owner is container])
        else:
            container.items.append(pair)


def _empty(folded: list[Shadow]) -> None:
    """Clear folded shadows, which the memo keeps, so that a later reference adds no bytes."""
    for shadow in folded:
        owned = [part for part in shadow.held() if part.owner is shadow]
        shadow.size = shadow.total = shadow.folded = 0
        shadow.args = shadow.state = shadow.call = None
        shadow.items.clear()
        folded += owned


def _apply_state_setter(discarded: Any) -> None:
    """Give an object the state that a discarded call would have set.

    A reduction's state setter is written as a call `(obj, state)` whose result is dropped.
    """
    if type(discarded) is Shadow and type(discarded.args) is Shadow:
        match discarded.args.items:
            case [(_, Shadow() as target), (_, Shadow() as state)]:
                target.state, state.owner = state, target
                target.total += state.total
                if target.owner is discarded.args:
                    target.owner = None
