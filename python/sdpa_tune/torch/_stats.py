"""Counts the calls that we serve, and those that we hand over to PyTorch."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _devices, _environment, _invariance
from sdpa_tune.torch._internals import constant_while_compiling, is_being_compiled, is_context_parallel

Result = TypeVar("Result")

CONTEXT_PARALLEL = "the call is inside context_parallel()"
DTENSOR, JAGGED = "a tensor is of the class DTensor", "a tensor is of the class NestedTensor"
# PyTorch takes such calls apart into calls of its fused operators, which a patch serves.
_SERVED_IN_PARTS = (CONTEXT_PARALLEL, DTENSOR, JAGGED)

is_patched = False
served = 0
_handed_over: Counter[str] = Counter()
_earlier_fallbacks = 0
_thread = threading.local()


@dataclass(frozen=True)
class Stats:
    """What `stats` returns. It prints as a short report."""

    served: int
    """Forward calls that ran on our kernels."""
    handed_over: dict[str, int]
    """Calls that went to PyTorch, by reason. The wording of a reason may change between releases."""
    fallbacks: int = 0
    """Shapes that were planned on a lesser kernel, as theirs was not bundled and could not be compiled."""

    def __str__(self) -> str:
        total = sum(self.handed_over.values())
        lines = [f"sdpa-tune: attention calls served: {self.served}; handed over to PyTorch: {total}"]
        lines += [f"  {count}: {reason}" for reason, count in self.handed_over.items()]
        if self.fallbacks:
            lines.append(f"shapes that fell back to a lesser kernel, for want of their own: {self.fallbacks}")
        return "\n".join(lines)


def stats(*, reset: bool = False) -> Stats:
    """The calls of this process so far, or since the last `reset`.

    Replays of a CUDA graph are not counted. Compiled code counts a hand-over only while it is compiled,
    unless a fused operator makes it. Each step of a ring counts as a call.
    """
    global served, _earlier_fallbacks
    fallbacks = _devices.fallback_count()
    counts = Stats(served, dict(_handed_over.most_common()), max(fallbacks - _earlier_fallbacks, 0))
    if reset:
        served, _earlier_fallbacks = 0, fallbacks
        _handed_over.clear()
    return counts


def hand_over(reason: str, function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Calls PyTorch's `function`. That counts once, even if it comes back through `patch`."""
    is_in_parts = is_patched and reason in _SERVED_IN_PARTS
    # A ring merges its steps' results in an order of its own.
    if _invariance.is_on and (not is_in_parts or is_context_parallel()):
        _invariance.refuse(CONTEXT_PARALLEL if is_in_parts else reason)
    if torch.compiler.is_dynamo_compiling():
        if not is_in_parts:
            _count(reason)
        return function(*arguments, **keywords)
    if is_handing_over():
        return function(*arguments, **keywords)
    if is_in_parts:
        return _pass_down(reason, partial(function, *arguments, **keywords))
    _count(reason)
    _thread.handing_over = True
    try:
        return function(*arguments, **keywords)
    finally:
        _thread.handing_over = False


def is_handing_over() -> bool:
    return getattr(_thread, "handing_over", False)


def is_passing_down() -> bool:
    return getattr(_thread, "passing_down", False)


def unfused(reason: str) -> str:
    return f"{reason}, and PyTorch took none of the fused operators that we serve"


def _pass_down(reason: str, call: Callable[[], Result]) -> Result:
    """The fused operators count for themselves, when they run."""
    counts, was_passing_down = (served, _handed_over.total()), is_passing_down()
    _thread.passing_down = True
    try:
        result = call()
    finally:
        _thread.passing_down = was_passing_down
    if counts == (served, _handed_over.total()) and not is_being_compiled():
        _count(unfused(reason))
    return result


@constant_while_compiling
def _count(reason: str) -> None:
    if _invariance.is_on:
        _invariance.refuse(reason)
    if _environment.is_set("SDPA_TUNE_STRICT"):
        raise UnsupportedError(
            f"this call would go to PyTorch, as {reason}; change the call, or unset SDPA_TUNE_STRICT"
        )
    _invariance.setting.note_graph()
    _handed_over[reason] += 1
