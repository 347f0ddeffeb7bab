"""The way from every public function to the kernels."""

import sys
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch import _back_ends, _calls, _checks, _invariance, _operators, _stats
from sdpa_tune.torch._autograd import SdpaTuneAttention, SdpaTuneBasicAttention, wanted_gradients
from sdpa_tune.torch._checkpointing import through_only_mode
from sdpa_tune.torch._claims import claim_of
from sdpa_tune.torch._internals import is_any_autocast_enabled, is_only_mode_a_checkpoints, mode_set_aside
from sdpa_tune.torch._launch import replaced
from sdpa_tune.torch._operands import Inputs, Tensors
from sdpa_tune.torch._options import AS_PYTORCH, Options, with_option
from sdpa_tune.torch._planning import PlannedCall, plan_forward
from sdpa_tune.torch._shapes import seed_shape
from sdpa_tune.torch._tracing import PLAIN_TYPES, is_plain

# In float32, which is how kernels take a rate.
ROUNDS_TO_ZERO = 2.0**-150


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Options,
    summary: Tensor | None = None,
    settings: Hashable = None,
    **others: Tensor | None,
) -> tuple[Tensor, ...]:
    """For tensors in which `_checks.obstacle` found none. The results start with those `asked_for`.

    `settings` stands for the options, and for all else that decides the call's layout or its coming here.
    `others` are further inputs, by their names in the table.
    """
    if is_any_autocast_enabled():
        original = mask
        query, key, value, mask = autocast(query, key, value, mask)
        summary = summary if mask is original else None
    if not 0 <= options.dropout <= ROUNDS_TO_ZERO:
        check_dropout(options.dropout)
        # Drawn on the device, it follows the generator's state and is new in each replay of a graph.
        shape = seed_shape(query, key, value, others.get("sinks") is not None)
        others["seed"] = torch.randint(1 << 62, shape, device=query.device)
    inputs = Inputs(query, key, value, mask, summary, **others)
    # The compiler's cache would keep what it was not told of. Its graphs look it up as they run.
    if _invariance.is_on and type(query) in PLAIN_TYPES:
        options = _invariance.applied(options)
    if options.allow_fp8 and is_grad_enabled() and any(it is not None and it.requires_grad for it in inputs):
        options = with_option(options, "allow_fp8", False)
    settings = (options if settings is None else settings, is_grad_enabled(), _invariance.is_on)
    call = _calls.recall(inputs, settings)
    if call is not None:
        return _run(call, inputs if call.claim is None else replaced(call.claim.steps, inputs))
    # A call with no other tensors makes no claim, whose steps the checkpoint would have to see.
    is_bare = mask is None and not any(it is not None for name, it in others.items() if name != "seed")
    if (
        is_bare
        and is_only_mode_a_checkpoints()
        and (results := _run_in_checkpoint(inputs, options, settings))
    ):
        return results
    if not is_plain(*inputs):
        return tuple(_operators.attention(*inputs, *_laid_out(inputs, options)))
    return _run(*_plan(inputs, options, settings))


def _laid_out(inputs: Inputs, options: Options) -> Options:
    if options.layout != AS_PYTORCH:
        return options
    _checks.check_call(inputs, options)
    layout = _back_ends.output_layout(inputs.q, inputs.k, inputs.v, inputs.mask, options)
    return with_option(options, "layout", layout)


def _plan(inputs: Inputs, options: Options, settings: Hashable) -> tuple[PlannedCall, Tensors]:
    """For a plain call. It also returns the inputs that the call's claim has made."""
    options = _laid_out(inputs, options)
    wanted = wanted_gradients(inputs, options)
    claim = claim_of(inputs, options, is_plain=True) if wanted else None
    taken = inputs if claim is None else replaced(claim.steps, inputs)
    call = _calls.planned(plan_forward, taken, options, bool(wanted), wanted, claim)
    _calls.note(inputs, settings, call)
    return call, taken


def _run_in_checkpoint(inputs: Inputs, options: Options, settings: Hashable) -> tuple[Tensor, ...] | None:
    """None unless the call is plain but for the checkpoint, and autograd follows it."""
    with mode_set_aside():
        call = _calls.recall(inputs, settings)
        if call is None and is_plain(*inputs) and wanted_gradients(inputs, options):
            call, _ = _plan(inputs, options, settings)
    if call is None or not call.wanted:
        return None
    compute = partial(through_only_mode, call.run, inputs, call.options)
    results: tuple[Tensor, ...] = SdpaTuneAttention.apply((compute, call.options, call.wanted, None), *inputs)
    return results


def attend_again(inputs: Tensors, settings: Hashable) -> tuple[Tensor, ...] | None:
    """For unchecked arguments. None unless `attend` has lately served their like, under these settings."""
    if is_any_autocast_enabled():
        return None
    call = _calls.recall(inputs, (settings, is_grad_enabled(), _invariance.is_on))
    if call is None:
        return None
    return _run(call, inputs if call.claim is None else replaced(call.claim.steps, inputs))


def _run(call: PlannedCall, inputs: Tensors) -> tuple[Tensor, ...]:
    if call.is_basic:
        results = SdpaTuneBasicAttention.apply(inputs[0], inputs[1], inputs[2], inputs[3], call)
    elif call.wanted:
        results = SdpaTuneAttention.apply((call, call.options, call.wanted, call.claim), *inputs)
    else:
        results = call.run(inputs)
    _stats.served += 1
    return results if type(results) is tuple else (results,)


def autocast_dtype(query: Tensor) -> torch.dtype | None:
    """None unless autocast applies to a call with this query."""
    device = query.device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device) or query.dtype in _checks.FP8:
        return None
    return torch.get_autocast_dtype(device)


def autocast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A float32 mask stays, as the kernels read it and a cast would fill in what is broadcast."""
    if (dtype := autocast_dtype(query)) is None:
        return query, key, value, mask
    query, key, value = [it.to(dtype) if it.dtype in _checks.FLOATS else it for it in (query, key, value)]
    if mask is not None and mask.dtype in (torch.float16, torch.bfloat16):
        mask = mask.to(dtype)
    return query, key, value, mask


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise InvalidInputError(f"dropout_p is {dropout_p}; give a probability from 0 to 1")


def corner_of_bias(mask: Any, is_causal: bool, keeps_corner: bool = False) -> str | None:
    """The causal corner that `causal_upper_left` or `causal_lower_right` stands for, if `mask` is one.

    On a square both are the top left, unless key lengths or a window make the caller keep the corner.
    """
    # Importing that module takes seconds, and no such mask exists until someone has.
    if type(mask) in _checks.SERVED_TYPES or "torch.nn.attention.bias" not in sys.modules:
        return None
    from torch.nn.attention import bias

    if not isinstance(mask, bias.CausalBias):
        return None
    if is_causal:
        raise InvalidInputError("attn_mask is a CausalBias and is_causal is set too; give only one of them")
    is_square = mask.seq_len_q == mask.seq_len_kv and not keeps_corner
    return "top_left" if is_square or mask.variant == bias.CausalVariant.UPPER_LEFT else "bottom_right"
