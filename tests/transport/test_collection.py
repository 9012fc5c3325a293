"""What we make can be collected as part of a cycle, as it is when a user keeps a traceback."""

from pathlib import Path

import pytest

IN_A_CYCLE = """
    import gc, numpy as np, torch
    from closure_probe.advice.copies import contents_of
    from closure_probe.capture.sizing.reducer import Reducer
    from helpers import parcel_of

    data = torch.ones(2**16), np.ones(2**16)
    cycle = [{}]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""


@pytest.mark.parametrize(
    "made",
    [
        "Reducer().reduce(data[0].untyped_storage())",
        "parcel_of(data)",
        "contents_of(data)",
    ],
)
@pytest.mark.slow
def test_collecting_our_buffers_does_not_crash_python(script, made):
    assert (
        "BufferError"
        not in script(
            IN_A_CYCLE.format(made), env={"PYTHONPATH": str(Path(__file__).parents[1])}
        ).stderr
    )
