"""Generated frames and tables arrive as their own pickles would, in all that a program can see."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import parcel_of
from hypothesis import given, settings
from hypothesis import strategies as st

from .test_packer import both_ways, opened, plain

names = st.lists(st.sampled_from(["", "a", "column_0", "*", "^a$", "é"]), min_size=1, unique=True)
lengths = st.sampled_from([0, 3, 9000, 70_000])
pieces = st.lists(lengths, min_size=1, max_size=3)

ARROW_COLUMNS = [
    pa.array,
    lambda n: pa.array(n / 7, mask=n % 5 == 0),
    lambda n: pa.array(n % 3 == 0),
    lambda n: pa.array(-n).cast("int32"),
    lambda n: pa.array(n * 10**13).cast("string"),
    lambda n: pa.array(n).cast("string").cast("binary"),
    lambda n: pa.array(n, pa.timestamp("ms", "Europe/Oslo")),
    lambda n: pa.array(n, pa.duration("us")),
]
NESTED_COLUMNS = [
    lambda n: pa.array(n % 4).cast("string").dictionary_encode(),
    lambda n: pa.FixedSizeListArray.from_arrays(pa.array(n), 1),
    lambda n: pa.StructArray.from_arrays([pa.array(n)], ["x"]),
]


@st.composite
def tables(draw, kinds=ARROW_COLUMNS * 3 + NESTED_COLUMNS):
    """A table whose columns may be chunked differently, or a slice of one."""
    rows, columns = np.arange(sum(sizes := draw(pieces))), {}
    for name in draw(names)[:3]:
        make, ends = draw(st.sampled_from(kinds)), np.cumsum(draw(st.permutations(sizes)))[:-1]
        columns[name] = pa.chunked_array([make(part) for part in np.split(rows, ends)])
    return pa.table(columns).slice(*draw(st.sampled_from([(0,), (0,), (5,), (2, 9000)])))


@both_ways
@given(tables())
@settings(max_examples=30)
def test_arrow(mapped, table):
    def traits(table):
        chunks = [chunk for column in table for chunk in column.chunks]
        buffers = [(b.size, b.is_mutable) for chunk in chunks for b in chunk.buffers() if b]
        return table.schema, [(len(chunk), chunk.offset) for chunk in chunks], buffers

    actual, expected = opened(table, mapped), plain(table)
    assert actual.equals(expected)
    assert traits(actual) == traits(expected)


@both_ways
@given(tables(ARROW_COLUMNS), st.sampled_from([None, pd.ArrowDtype]), st.sampled_from([1, -1, 2]))
@settings(max_examples=30)
def test_pandas(mapped, table, types, step):
    def traits(frame):
        arrays = [block.values for block in frame._mgr.blocks]
        return [(a.shape, a.strides, a.flags.writeable) for a in arrays if type(a) is np.ndarray]

    frame = table.to_pandas(types_mapper=types)[::step]
    frame.attrs["unit"] = "kg"
    actual, expected = opened(frame, mapped), plain(frame)
    assert actual.equals(expected)
    assert (list(actual), actual.attrs) == (list(expected), expected.attrs)
    assert traits(actual) == traits(expected)


@both_ways
@given(tables(), st.sampled_from([1, 1, 2, 9]), st.sampled_from([None, False, True]))
@settings(max_examples=40)
def test_polars(mapped, table, repeats, descending):
    pl = pytest.importorskip("polars")

    def traits(frame):
        sums = [column.sum() for column in frame if column.dtype.is_float()]
        return [(c.name, c.dtype, c.chunk_lengths(), c.flags) for c in frame], sums

    columns = {name: pl.from_arrow(table[name], rechunk=False) for name in table.column_names}
    frame = pl.concat([pl.DataFrame(columns)] * repeats, rechunk=False)
    if descending is not None:
        frame = frame.sort(pl.first(), descending=descending)
    actual, expected = opened(frame, mapped), plain(frame)
    assert actual.equals(expected)
    assert traits(actual) == traits(expected)


@pytest.mark.parametrize("lengths", [[20_000], [20_000] * 3, [700_000], [300_000, 5, 300_000]])
def test_a_polars_frame_is_shared_however_it_is_chunked(lengths):
    pl = pytest.importorskip("polars")
    frames = [pl.DataFrame({"": np.arange(length), "b": np.ones(length)}) for length in lengths]
    parcel = parcel_of(pl.concat(frames, rechunk=False))
    assert sum(len(blob.raw()) for blob in parcel.blobs) >= 0.99 * 16 * sum(lengths)
