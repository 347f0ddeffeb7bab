"""One runtime for each GPU, opened on first use."""

from functools import cache

from sdpa_tune import _native


@cache
def runtime(device: int) -> _native.Runtime:
    return _native.Runtime(device)
