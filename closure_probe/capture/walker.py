"""Build the graph by going where the C pickler goes, adding up opcodes instead of writing them.

The walk keeps its own stack, so no nesting can crash it, and it goes on past what cannot be
pickled. Its sum leaves out pickle's framing; `weighing` squares it with the real length.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from closure_probe.capture import tails
from closure_probe.capture.graph import Graph
from closure_probe.capture.reducer import Reducer, Reduction

MAX_DEPTH = 5000
"""The deepest nesting that is followed, whatever the recursion limit."""

Omit = Callable[[Any], bool]

_SHORT_SLOTS = 256  # a reference to one of the first memo slots takes 2 bytes, to any other 5
_BATCH = 1000  # items between a MARK and its APPENDS or SETITEMS
_NOTHING: Reduction = (tuple, (), None, None, None, None)


def walk(root: object, *, fold: bool, omit: Omit | None = None) -> Graph:
    """With `fold`, long runs of plain data become one vertex. What `omit` picks weighs nothing."""
    walker = _Walker(fold, omit)
    walker.run(root)
    return walker.graph


def _int_size(number: int) -> int:
    if 0 <= number < 2**16:
        return 2 if number < 2**8 else 3
    if -(2**31) <= number < 2**31:
        return 5
    length = max(number, ~number).bit_length() // 8 + 1
    return length + (2 if length < 2**8 else 5)


def _data_size(length: int) -> int:
    return length + (2 if length < 2**8 else 5 if length < 2**32 else 9)


def _text_size(text: str) -> int:
    return _data_size(len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass")))


def _buffer_size(buffer: Any) -> int:
    with memoryview(buffer) as view:
        return _data_size(view.nbytes) if view.readonly else view.nbytes + 9


def _batch_size(count: int) -> int:
    return 1 if count == 1 else 2 * -(-count // _BATCH)


_ATOM_SIZES = {type(None): 1, bool: 1, float: 9}
_LEAF_SIZES: dict[type, Callable[[Any], int]] = {
    str: _text_size,
    bytes: _buffer_size,
    bytearray: _buffer_size,
    pickle.PickleBuffer: _buffer_size,
}


class _Walker:
    """Each `_save_` method charges a vertex for its own opcodes and yields what it holds."""

    def __init__(self, fold: bool, omit: Omit | None) -> None:
        self.graph = Graph()
        self._fold = fold
        self._omit = omit
        self._add = self.graph.add
        self._reducer = Reducer()
        self._sizes = self.graph.sizes
        self._short_slots: dict[int, None] = {}
        self._plain_classes: dict[int, type] = {}  # those whose instances are only their state

    def run(self, root: object) -> None:
        graph, sizes, short_slots = self.graph, self._sizes, self._short_slots
        savers: dict[type, Callable[[int, Any], Iterator[Any]]] = {
            dict: self._save_dict,
            list: self._save_collection,
            set: self._save_collection,
            tuple: self._save_tuple,
            frozenset: self._save_tuple,
        }
        if type(root) in (int, *_ATOM_SIZES) or (type(root) is tuple and not root):
            self._add(root, 0)
            return
        stack: list[tuple[int, Iterator[Any]]] = [(0, iter([root]))]
        while stack:
            holder, held = stack[-1]
            for obj in held:
                cls = type(obj)
                if cls is int:
                    sizes[holder] += _int_size(obj)
                elif cls in _ATOM_SIZES:
                    sizes[holder] += _ATOM_SIZES[cls]
                elif (vertex := graph.vertices.get(id(obj))) is not None:
                    sizes[holder] += 2 if vertex in short_slots else 5
                    graph.other_holders[vertex].append(holder)
                elif cls in _LEAF_SIZES:
                    self._memoize(self._add(obj, holder), _LEAF_SIZES[cls](obj))
                elif cls is tuple and not obj:
                    sizes[holder] += 1
                else:
                    vertex = self._add(obj, holder)
                    if len(stack) > MAX_DEPTH:
                        graph.too_deep = vertex
                        return
                    stack.append((vertex, savers.get(cls, self._save_object)(vertex, obj)))
                    break
            else:
                stack.pop()

    def _memoize(self, vertex: int, size: int) -> None:
        self._sizes[vertex] += size + 1
        if len(self._short_slots) < _SHORT_SLOTS:
            self._short_slots[vertex] = None

    def _save_tuple(self, vertex: int, obj: Any) -> Iterator[Any]:
        yield from self._unfolded(vertex, obj)
        self._memoize(vertex, 1 if type(obj) is tuple and len(obj) <= 3 else 2)

    def _save_collection(self, vertex: int, obj: Any) -> Iterator[Any]:
        self._memoize(vertex, 1 + _batch_size(len(obj)))
        return self._unfolded(vertex, obj)

    def _save_dict(self, vertex: int, obj: dict[Any, Any]) -> Iterator[Any]:
        self._memoize(vertex, 1 + _batch_size(len(obj)))
        return self._unfolded(vertex, _flatten(obj.items()))

    def _save_object(self, vertex: int, obj: Any) -> Iterator[Any]:
        reduced: Reduction | str = _NOTHING
        try:
            if not (self._omit and self._omit(obj)):
                reduced = self._reducer.reduce(obj)
        except Exception as error:
            self.graph.failures[vertex] = _explain(error)
        if isinstance(reduced, str):
            return self._save_name(vertex, obj, reduced)
        self.graph.reductions[id(obj)] = reduced
        return self._save_reduction(vertex, obj, reduced)

    def _save_name(self, vertex: int, obj: Any, name: str) -> Iterator[Any]:
        module = self.graph.imported[vertex] = pickle.whichmodule(obj, name)  # type: ignore[attr-defined]
        yield module
        yield name
        self._memoize(vertex, 1)

    def _save_reduction(self, vertex: int, obj: Any, reduction: Reduction) -> Iterator[Any]:
        function, args, state, items, pairs, setter = reduction
        name = getattr(function, "__name__", None)
        if name == "__newobj__" and args:
            self._plain_classes[id(args[0])] = args[0]
            yield from (args[0], args[1:])
        elif name == "__newobj_ex__":
            yield from args
        else:
            yield from (function, args)
        self._memoize(vertex, 1)
        if items:
            self._sizes[vertex] += _batch_size(len(items))
            yield from self._unfolded(vertex, items)
        if pairs:
            self._sizes[vertex] += _batch_size(len(pairs))
            yield from self._unfolded(vertex, _flatten(pairs))
        if state is not None:
            self._sizes[vertex] += 3 if setter else 1
            yield from (setter, obj, state) if setter else (state,)

    def _unfolded(self, vertex: int, items: Collection[Any]) -> Iterator[Any]:
        """The items to visit. The others are charged to a `Tail` below `vertex`."""
        snapshot = tuple(items)
        if not self._fold or len(snapshot) <= 2 * tails.HEAD:
            return iter(snapshot)
        return self._fold_tail(vertex, snapshot)

    def _fold_tail(self, vertex: int, items: Sequence[Any]) -> Iterator[Any]:
        yield from items[: tails.HEAD]
        memoized = self._memo_so_far()
        scale = tails.Scale(memoized)
        folded, chunks = 0, []
        for start in range(tails.HEAD, len(items), tails.CHUNK):
            chunk = items[start : start + tails.CHUNK]
            weight = scale.weigh(chunk)
            if weight is None:
                yield from chunk
            else:
                folded += weight
                chunks.append(chunk)
        if folded:
            own = self._add(tails.Tail(chunks, memoized), vertex)
            self._sizes[own] = folded
            self.graph.tails += own, self._add(tails.Tail((), ()), vertex)

    def _memo_so_far(self) -> list[object]:
        """The short texts in the first slots, and plain classes. Anything else shows if shared."""
        classes = self._plain_classes.copy()
        first = (self.graph.objects[vertex] for vertex in self._short_slots)
        memo = [
            obj if type(obj) is str and len(obj) < 64 else classes.pop(id(obj), object())
            for obj in first
        ]
        return [*memo, *classes.values()]


def _flatten(pairs: Collection[tuple[Any, Any]]) -> tuple[Any, ...]:
    return tuple(itertools.chain.from_iterable(pairs))


def _explain(error: Exception) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
