"""Decides, call by call, whether PyTorch's fused attention operators run on our kernels or on their own.

Varlen attention and jagged tensors call these operators. DTensors and the ring of context parallelism call
`_scaled_dot_product_*_attention`, whose kernels only transpose and call these.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _checks, _internals, _invariance
from sdpa_tune.torch import _fused_operators as ours
from sdpa_tune.torch._fused_call import Declined
from sdpa_tune.torch._stats import hand_over, is_handing_over

Arguments = dict[str, Any]
# The patch's reason to leave a call, from its query, whether it has a mask, and whether it is packed.
Policy = Callable[[Tensor, bool, bool], str | None]


class _Adapter(NamedTuple):
    compute: Callable[..., Any]
    honoured: frozenset[str]
    # The place among the results of the dropout's seed, if the operator has a backward.
    seed: int | None = None


def _adapter(function: Callable[..., Any], seed: int | None = None) -> _Adapter:
    return _Adapter(function, frozenset(inspect.signature(function).parameters), seed)


def _in_place(function: Callable[..., Any], **fixed: Any) -> _Adapter:
    return _Adapter(
        partial(ours.written_to, forward=function, **fixed), _adapter(function).honoured | {"out"}
    )


_FORWARD = {
    "_flash_attention_forward": _adapter(ours.flash_forward, seed=2),
    "_efficient_attention_forward": _adapter(ours.efficient_forward, seed=2),
    "_cudnn_attention_forward": _adapter(ours.cudnn_forward, seed=6),
    "_flash_attention_forward_no_dropout_inplace": _in_place(ours.flash_forward),
    "_cudnn_attention_forward_no_dropout_inplace": _in_place(
        ours.cudnn_forward, attn_bias=None, compute_log_sumexp=True
    ),
}
_BACKWARD = {
    "_flash_attention_backward": _adapter(ours.flash_backward),
    "_efficient_attention_backward": _adapter(ours.efficient_backward),
    "_cudnn_attention_backward": _adapter(ours.cudnn_backward),
}
# They matter only under dropout, which no adapter honours: the weights that one side drops, the other's
# backward could not drop again, and a ring keeps only its last step's seed.
_SEEDS = ("rng_state", "unused", "philox_seed", "philox_offset")

# Whether our kernels ran the forward call that made a log-sum-exp or a seed. Varlen attention passes only the
# first on to backward, and a ring only the second.
_is_ours: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()
# Those of such calls that were invariant.
_invariant: WeakSet[UntypedStorage] = WeakSet()


@contextmanager
def fused_operators_routed(policy: Policy) -> Iterator[None]:
    with ExitStack() as undo:
        for route, adapters in ((_forward, _FORWARD), (_backward, _BACKWARD)):
            for name, adapter in adapters.items():
                undo.enter_context(_internals.operator_intercepted(name, partial(route, policy, adapter)))
        yield


def _forward(policy: Policy, adapter: _Adapter, theirs: Callable[[], Any], given: Arguments) -> Any:
    is_ours = False
    if is_handing_over():
        results = theirs()
    else:
        results = _ask(policy, given) or _attempt(adapter, given)
        is_ours = not isinstance(results, str)
        results = results if is_ours else hand_over(results, theirs)
    if adapter.seed is not None:
        for kept in (results[1], results[adapter.seed]):
            if kept is not None:
                _is_ours[kept.untyped_storage()] = is_ours
                if _invariance.is_on:
                    _invariant.add(kept.untyped_storage())
    return results


def _backward(policy: Policy, adapter: _Adapter, theirs: Callable[[], Any], given: Arguments) -> Any:
    """It follows forward, whose thread and settings are gone. With no trace of it, it decides alike."""
    kept = [it.untyped_storage() for name in ("logsumexp", *_SEEDS) if (it := given.get(name)) is not None]
    marks = map(_is_ours.get, kept)
    was_ours = next((it for it in marks if it is not None), None)
    if was_ours is False or (was_ours is None and _ask(policy, given)):
        return theirs()
    with _invariance.invariant() if any(it in _invariant for it in kept) else nullcontext():
        results = _attempt(adapter, given)
    if not isinstance(results, str):
        return results
    # Any other was counted with its forward.
    return hand_over(results, theirs) if was_ours else theirs()


def _ask(policy: Policy, given: Arguments) -> str | None:
    has_mask = given.get("bias", given.get("attn_bias")) is not None
    return policy(given["query"], has_mask, given.get("cum_seq_q", given.get("cu_seqlens_q")) is not None)


def _attempt(adapter: _Adapter, given: Arguments) -> Any:
    """The operator's results, or the reason why it is left to PyTorch."""
    if obstacle := _checks.obstacle(given["query"], given["key"], given["value"], None):
        return f"a tensor is {obstacle}"
    honoured = {}
    for name, value in given.items():
        if name in adapter.honoured:
            honoured[name] = value
        elif name not in _SEEDS and (isinstance(value, Tensor) or value):
            return f"a fused operator was given {name}"
    try:
        return adapter.compute(**honoured)
    except Declined as reason:
        return str(reason)
    except (InvalidInputError, UnsupportedError):
        # PyTorch serves the call, or refuses it in its own words.
        return "a fused operator has arguments that our kernels do not take"
