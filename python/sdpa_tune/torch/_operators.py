"""The operators that PyTorch's tracers, transforms and dispatch modes see. Plain calls go round them."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from sdpa_tune._problem import LSE, OUT, STATS, WEIGHTS
from sdpa_tune.torch import _batching, _calls, _family, _launch, _stats, _unfused
from sdpa_tune.torch._autograd import (
    SdpaTuneAttention,
    SdpaTuneAttentionGradients,
    check_differentiable,
    needs_gradient,
)
from sdpa_tune.torch._claims import claim_of
from sdpa_tune.torch._internals import apply_in_operator, below_autograd
from sdpa_tune.torch._options import INPUTS_SCHEMA, OPERATOR_TAGS, OPTIONS_SCHEMA, UPSTREAM_SCHEMA, Options
from sdpa_tune.torch._planning import forward_outputs, plan_backward, plan_forward
from sdpa_tune.torch._tracing import has_tangent

_library = torch.library.Library("sdpa_tune", "FRAGMENT")
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_library.define(f"attention({INPUTS_SCHEMA}, {OPTIONS_SCHEMA}) -> {_FOUR}", tags=OPERATOR_TAGS)
_library.define(
    f"attention_backward({INPUTS_SCHEMA}, {UPSTREAM_SCHEMA}, bool with_mask_grad, {OPTIONS_SCHEMA})"
    f" -> {_FOUR}",
    tags=OPERATOR_TAGS,
)
attention = torch.ops.sdpa_tune.attention.default
attention_backward = torch.ops.sdpa_tune.attention_backward.default


def _options(arguments: Sequence[Any]) -> Options:
    """A compiled graph that names no family takes the one that is forced while it runs."""
    options = Options(*arguments)
    return options._replace(family=options.family or _family.forced)


def _filled(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if it is None else it for it in results)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _calls.planned(plan_forward, arguments[:7], _options(arguments[7:]), True)
    results = call.run(arguments[:7])
    _stats.served += 1
    return _filled(results, arguments[0])


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    settings = (_options(arguments[13:]), arguments[12], torch.are_deterministic_algorithms_enabled())
    call = _calls.planned(plan_backward, arguments[:12], *settings)
    return _filled(call.run(arguments[:12]), arguments[0])


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    query, views = arguments[0], forward_outputs(arguments[:7], Options(*arguments[7:]), with_stats=True)
    dtypes = {OUT: query.dtype, STATS: torch.float32, LSE: torch.float32, WEIGHTS: query.dtype}
    results = [
        query.new_empty_strided(*views[it], dtype=dtypes[it]) if it in views else None for it in dtypes
    ]
    return _filled(results, query)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = (*arguments[:3], arguments[3] if arguments[12] else None)
    return _filled([None if it is None else _launch.empty_gradient(it) for it in inputs], arguments[0])


def _differentiable_forward(keys: Any, *arguments: Any) -> Any:
    inputs, options = arguments[:7], Options(*arguments[7:])
    is_dual = has_tangent(*inputs[:4])
    if not is_dual and not needs_gradient(*inputs[:4]):
        return below_autograd(attention, keys, arguments)()
    check_differentiable(inputs[0], inputs[1], options)
    if is_dual:
        return _filled(_unfused.forward(inputs, options), inputs[0])
    if claim := claim_of(inputs, options, is_plain=False):
        inputs = claim.take(inputs)
    compute = below_autograd(attention, keys, (*inputs, *options))
    return apply_in_operator(SdpaTuneAttention, *inputs[:4], (compute, inputs, options, claim))


def _differentiable_backward(keys: Any, *arguments: Any) -> Any:
    inputs, upstream, with_mask_grad = arguments[:7], arguments[9:12], arguments[12]
    options = Options(*arguments[13:])
    if has_tangent(*inputs[:4], *upstream):
        *grads, mask_grad = _unfused.backward(inputs, upstream, options)
        return _filled([*grads, mask_grad if with_mask_grad else None], inputs[0])
    compute = below_autograd(attention_backward, keys, arguments)
    return apply_in_operator(
        SdpaTuneAttentionGradients, compute, (options, with_mask_grad), *inputs, *upstream
    )


for _name, _real, _fake, _differentiable, _batched in (
    ("attention", _forward, _fake_forward, _differentiable_forward, _batching.forward),
    ("attention_backward", _backward, _fake_backward, _differentiable_backward, _batching.backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _library.impl(_name, _differentiable, "Autograd", with_keyset=True)
    torch.library.register_fake(f"sdpa_tune::{_name}", _fake, lib=_library)
    torch.library.register_vmap(f"sdpa_tune::{_name}", _batched, lib=_library)


# Like PyTorch's formulas, these count hidden scores too, and five matrix products in backward.
@register_flop_formula(torch.ops.sdpa_tune.attention)
def _forward_flops(q: Sequence[int], k: Sequence[int], v: Sequence[int], *_: Any, out_shape: Any) -> int:
    return 2 * prod(out_shape[0][:-1]) * k[-2] * (q[-1] + v[-1])


@register_flop_formula(torch.ops.sdpa_tune.attention_backward)
def _backward_flops(q: Sequence[int], k: Sequence[int], v: Sequence[int], *rest: Any, out_shape: Any) -> int:
    out: Sequence[int] = rest[4]
    return 2 * prod(out[:-1]) * k[-2] * (3 * q[-1] + 2 * v[-1])
