"""Signs that a program has started workers other than Ray's. We hook none of those libraries.

Their public names show only what is still running. If one of these has moved, a hint is lost.
"""

from __future__ import annotations

import sys

NAMES = (
    "multiprocessing.process:_process_counter",
    "distributed.client:_global_client_index",
    "pyspark:SparkContext._gateway",
    "pyspark:SparkContext._active_spark_context",
)


def signs() -> set[tuple[str, object]]:
    """Pairs of a kind of workers and a value, which gain a pair whenever such workers start."""
    process, client = map(sys.modules.get, ("multiprocessing.process", "distributed.client"))
    spark = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    counter = str(getattr(process, "_process_counter", "count(1)"))  # reading it would count
    found: set[tuple[str, object]] = set()
    if counter != "count(1)":
        found.add(("worker processes", counter))
    found.update(("a Dask client", n) for n in getattr(client, "_global_client_index", ()) if n)
    parts = getattr(spark, "_gateway", None), getattr(spark, "_active_spark_context", None)
    return found | {("a Spark session", id(part)) for part in parts if part is not None}
