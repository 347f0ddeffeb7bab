"""All that touches a GPU: one runtime for each, opened on first use."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from sdpa_tune import _native
from sdpa_tune.torch import _internals

# Takes a shape, strides and a dtype.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

current_stream = _internals.current_stream
_open: Callable[[int], _native.Runtime] = _native.Runtime
_runtimes: dict[int, _native.Runtime] = {}


class Access(NamedTuple):
    """What a launcher asks of PyTorch in each call."""

    device: int
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    # That of compiled code: PyTorch's allocator without the dispatcher. It does not fill memory under
    # deterministic algorithms, which no kernel needs.
    empty_if_current: Allocator
    empty: Allocator


@cache
def obstacle(device: torch.device) -> str | None:
    """Why our kernels cannot run there, if they cannot."""
    if device.type != "cuda":
        return f"on {device.type}"
    if torch.version.hip:
        return "on an AMD GPU"
    # Tracing may name a GPU that this machine lacks.
    return _native.device_obstacle(device.index) if torch.cuda.is_available() else None


@cache
def capability(device: torch.device) -> tuple[int, int] | None:
    is_there = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_capability(device) if is_there else None


def access(device: int) -> Access:
    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))

    return Access(device, *_internals.cuda_functions(), empty)


def plan(device: int, runs: _native.Runs, family: str | None) -> _native.Plan:
    return _runtime(device).plan(runs, family)


def plan_scans(
    device: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> _native.Scans:
    return _runtime(device).plan_scans(str(dtype), shape, strides)


def plan_scheduler(device: int, call: dict[str, Any], lengths: Sequence[str]) -> _native.Scheduler:
    return _runtime(device).plan_scheduler(call, lengths)


def plan_merge(
    device: int,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
    strides: Sequence[Sequence[int]],
    address: int,
) -> _native.Merge:
    return _runtime(device).plan_merge([str(it) for it in dtypes], shape, strides, address)


def fallback_count() -> int:
    return sum(runtime.fallback_count() for runtime in list(_runtimes.values()))


def _runtime(device: int) -> _native.Runtime:
    return _runtimes.get(device) or _runtimes.setdefault(device, _open(device))
