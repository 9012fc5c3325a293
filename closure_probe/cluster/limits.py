"""The largest trainable that Ray accepts."""

from __future__ import annotations

from closure_probe.private import ray_internals

LARGEST_REGISTRATION = 500 * 10**6
"""Tune registers a trainable in one gRPC message, which is refused from 512 MiB."""

_RAYS_OWN_BYTES = 100_000  # Ray adds about 34 kB of actor machinery to each copy


def largest_trainable() -> int:
    """From its second trial on, an experiment's actor holds the trainable twice."""
    accepted = (ray_internals.function_size_limit() - _RAYS_OWN_BYTES) // 2
    return max(min(accepted, LARGEST_REGISTRATION), 0)
