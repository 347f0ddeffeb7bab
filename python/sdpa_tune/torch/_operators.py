"""The operators that PyTorch's tracers, transforms and dispatch modes see. Plain calls go round them."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from sdpa_tune.torch import _batching, _calls, _checks, _family, _invariance, _launch, _stats, _unfused
from sdpa_tune.torch._autograd import (
    SdpaTuneAttention,
    SdpaTuneAttentionGradients,
    check_differentiable,
    wanted_gradients,
    without_kept,
)
from sdpa_tune.torch._checkpointing import translate_policies
from sdpa_tune.torch._claims import claim_of
from sdpa_tune.torch._internals import apply_in_operator, below_autograd
from sdpa_tune.torch._launch import Allocation
from sdpa_tune.torch._operands import (
    BACKWARD_INPUTS,
    GRADIENTS,
    INPUTS,
    BackwardInputs,
    Inputs,
    forward_inputs,
    schema,
)
from sdpa_tune.torch._options import (
    OPERATOR_TAGS,
    OPTIONS_SCHEMA,
    Options,
    asked_for,
    options_from,
    with_option,
)
from sdpa_tune.torch._planning import Wanted, forward_outputs, plan_backward, plan_forward
from sdpa_tune.torch._tracing import has_tangent, is_plain

_library = torch.library.Library("sdpa_tune", "FRAGMENT")
# It returns the results that are `asked_for`, and the statistics.
_library.define(f"attention({schema(INPUTS)}, {OPTIONS_SCHEMA}) -> Tensor[]", tags=OPERATOR_TAGS)
# It returns the gradients of the inputs in the `wanted` places, then empty tensors up to a fixed number. A
# list would not do: `is_grads_batched` could not loop over the operator.
_MOST_GRADIENTS = sum(name in GRADIENTS for name in INPUTS)
_library.define(
    f"attention_backward({schema(BACKWARD_INPUTS)}, int[] wanted, {OPTIONS_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * _MOST_GRADIENTS)})",
    tags=OPERATOR_TAGS,
)
attention = torch.ops.sdpa_tune.attention.default
attention_backward = torch.ops.sdpa_tune.attention_backward.default


def _read_forward(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*arguments[: len(INPUTS)]), options_from(arguments)


def _read_backward(arguments: Sequence[Any]) -> tuple[BackwardInputs, Wanted, Options]:
    count = len(BACKWARD_INPUTS)
    return BackwardInputs(*arguments[:count]), tuple(arguments[count]), options_from(arguments)


def _filled_up(grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (*grads, *[grads[0].new_empty(0) for _ in range(len(grads), _MOST_GRADIENTS)])


def _forward(*arguments: Any) -> list[Tensor]:
    inputs, options = _read_forward(arguments)
    options = _invariance.applied(_family.applied(options))
    results = _calls.planned(plan_forward, inputs, options, True).run(inputs)
    _stats.served += 1
    return list(results)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, wanted, options = _read_backward(arguments)
    options = _invariance.applied(_family.applied(options))
    settings = (options, wanted, torch.are_deterministic_algorithms_enabled())
    return _filled_up(_calls.planned(plan_backward, tensors, *settings).run(tensors))


def _empty(like: Tensor, allocations: Iterable[Allocation]) -> list[Tensor]:
    return [like.new_empty_strided(it.shape, it.strides, dtype=it.dtype) for it in allocations]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    inputs, options = _read_forward(arguments)
    sizes = _checks.check_call(inputs, options)
    return _empty(inputs.q, forward_outputs(inputs, options, sizes, with_stats=True).values())


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, wanted, _ = _read_backward(arguments)
    inputs = forward_inputs(tensors)
    return _filled_up(_empty(inputs.q, [_launch.gradient_like(INPUTS[it], inputs[it]) for it in wanted]))


def _differentiable_forward(keys: Any, *arguments: Any) -> Any:
    inputs, options = _read_forward(arguments)
    if has_tangent(*inputs):
        check_differentiable(inputs, options)
        if _invariance.applied(options).invariant:
            _invariance.refuse("it has forward-mode derivatives")
        results = _unfused.forward(inputs, options)
        return [results[name] for name in (*asked_for(options), "stats")]
    translate_policies()
    wanted = wanted_gradients(inputs, options)
    if not wanted:
        return below_autograd(attention, keys, arguments)()
    # Under `vmap`, only here is it known that the call needs gradients.
    options = with_option(options, "allow_fp8", False)
    claim = claim_of(inputs, options, is_plain=False)
    taken = inputs if claim is None else _launch.replaced(claim.steps, inputs)
    compute = below_autograd(attention, keys, (*taken, *options))
    return list(apply_in_operator(SdpaTuneAttention, (compute, options, wanted, claim), *taken))


def _differentiable_backward(keys: Any, *arguments: Any) -> Any:
    tensors, wanted, options = _read_backward(arguments)
    if has_tangent(*without_kept(tensors)):
        grads = _unfused.backward(forward_inputs(tensors), tensors, options)
        return _filled_up([grads[INPUTS[place]] for place in wanted])
    work = (below_autograd(attention_backward, keys, arguments), options, wanted)
    return apply_in_operator(SdpaTuneAttentionGradients, work, *without_kept(tensors))


for _name, _real, _fake, _differentiable, _batched in (
    ("attention", _forward, _fake_forward, _differentiable_forward, _batching.forward),
    ("attention_backward", _backward, _fake_backward, _differentiable_backward, _batching.backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _library.impl(_name, _differentiable, "Autograd", with_keyset=True)
    torch.library.register_fake(f"sdpa_tune::{_name}", _fake, lib=_library)
    torch.library.register_vmap(f"sdpa_tune::{_name}", _batched, lib=_library)


def _count_scores(inputs: Inputs, out: Tensor, options: Options) -> int:
    """Those that are hidden too, but none between two sequences."""
    queries, keys = inputs.q.shape[-2], inputs.k.shape[-2]
    if options.sequences is None:
        scores = queries * keys
    elif is_plain(inputs.query_offsets, inputs.key_offsets) and not out.is_meta and out.numel():
        each = inputs.query_offsets.diff().double() * inputs.key_offsets.diff()
        scores = round(each.sum(-1).mean().item())
    else:
        # The offsets have no values, so take the sequences to be alike.
        scores = queries * keys // max(options.sequences, 1)
    count: int = prod(out.shape[:-2]) * scores
    return count


# Like PyTorch's formulas, these count five matrix products in backward.
@register_flop_formula(torch.ops.sdpa_tune.attention, get_raw=True)
def _forward_flops(*arguments: Any, out_val: Any) -> int:
    of, options = _read_forward(arguments)
    count: int = 2 * _count_scores(of, out_val[0], options) * (of.q.shape[-1] + of.v.shape[-1])
    return count


@register_flop_formula(torch.ops.sdpa_tune.attention_backward, get_raw=True)
def _backward_flops(*arguments: Any, out_val: Any) -> int:
    of, _, options = _read_backward(arguments)
    scores = _count_scores(forward_inputs(of), of.out, options)
    count: int = 2 * scores * (3 * of.q.shape[-1] + 2 * of.v.shape[-1])
    return count
