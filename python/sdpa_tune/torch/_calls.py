"""Keeps planned calls, and finds them again.

`planned` reads every tensor's traits, in Python, and knows every call. `recall` knows only the latest few
plain calls under each of the settings, at a fraction of the cost: it has the compiler's guards compare the
tensors with those of an earlier call. A guard covers the class, dtype, device, sizes, strides,
`requires_grad` and dispatch keys, the thread's included. So a call that it lets through would pass all
checks that the earlier one did.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from sdpa_tune._native import first_match
from sdpa_tune.torch import _tracing
from sdpa_tune.torch._internals import is_guard_blind, tensor_guard
from sdpa_tune.torch._operands import Tensors

if TYPE_CHECKING:
    from sdpa_tune.torch._planning import PlannedCall

Planned = TypeVar("Planned")

MAX_CALLS = 4096
MAX_RECENT = 8
# A plan depends on these bits of an address.
LOW_BITS = 15

_planned: dict[Hashable, Any] = {}
# By settings, latest first: a bit for each tensor that is not None, the guard of those, and the call.
_recent: dict[Hashable, tuple[tuple[int, Callable[..., bool], PlannedCall], ...]] = {}


def planned(plan: Callable[..., Planned], tensors: Tensors, *settings: Hashable) -> Planned:
    """`plan(tensors, *settings)`, worked out once for tensors that are alike."""
    traits = [
        None if it is None else (it.shape, it.stride(), it.dtype, it.device, it.data_ptr() & LOW_BITS)
        for it in tensors
    ]
    signature = (plan, settings, *traits)
    call: Planned | None = _planned.get(signature)
    if call is None:
        call = plan(tensors, *settings)
        if len(_planned) >= MAX_CALLS:
            forget()
        _planned[signature] = call
    return call


def recall(tensors: Tensors, settings: Hashable) -> PlannedCall | None:
    """The call that was noted for such tensors, if there is one. They may be anything that a user passed."""
    if is_guard_blind():
        return None
    call: PlannedCall | None = first_match(_recent.get(settings, ()), tensors, LOW_BITS)
    return None if _tracing.has_traced_forward_mode and call and _tracing.has_tangent(*tensors) else call


def note(tensors: Tensors, settings: Hashable, call: PlannedCall) -> None:
    """For a plain call that has passed every check."""
    given = [it for it in tensors if it is not None]
    # A guard refuses a tensor that comes twice, and `recall` one that is not aligned.
    if len(set(map(id, given))) < len(given) or any(it.data_ptr() & LOW_BITS for it in given):
        return
    places = sum(1 << place for place, it in enumerate(tensors) if it is not None)
    _recent[settings] = ((places, tensor_guard(given), call), *_recent.get(settings, ())[: MAX_RECENT - 1])


def forget() -> None:
    _planned.clear()
    _recent.clear()
