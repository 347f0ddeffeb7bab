"""Derivatives, for plain calls and for the operators alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _calls, _unfused
from sdpa_tune.torch._claims import Claim
from sdpa_tune.torch._internals import SingleLevelFunction, is_deterministic, with_direct_backward
from sdpa_tune.torch._options import BackwardInputs, Inputs, Options, Results
from sdpa_tune.torch._planning import Call, plan_backward
from sdpa_tune.torch._tracing import is_plain


def needs_gradient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    asks = query.requires_grad or key.requires_grad or value.requires_grad
    return (asks or (mask is not None and mask.requires_grad)) and is_grad_enabled()


def is_basic(inputs: Inputs, options: Options) -> bool:
    """Whether a call has only Q, K, V, an output, and perhaps a mask that is simply saved."""
    mask, *others = inputs[3:]
    if mask is not None and mask.requires_grad:
        return False
    return all(it is None for it in others) and not options.lse and not options.weights


def check_differentiable(query: Tensor, key: Tensor, options: Options) -> None:
    if key.dtype != query.dtype and key.element_size() == 1 and options.allow_lowp_kv:
        raise UnsupportedError(
            f"key is {key.dtype}, which has no gradients; cast it and value, or use torch.no_grad()"
        )


@with_direct_backward
class SdpaTuneAttention(SingleLevelFunction):
    """For the operator, and for any plain call."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        work: tuple[Call | Callable[[], Results], Inputs, Options, Claim | None],
    ) -> Tensor | Results:
        """`work` has a plain call, or an operator's dispatch, and the inputs that the claim took.

        A plain call returns a lone output as it is.
        """
        compute, inputs, options, claim = work
        results: Results
        if isinstance(compute, Call):
            plain_call, results = compute, compute.run(inputs)
        else:
            plain_call, results = None, compute()
        out, stats, lse, weights = results
        _, _, _, _, summary, key_lengths, seed = inputs
        if claim is not None and not claim.saves_mask:
            mask = None
        saved: tuple[Tensor | None, ...] = (query, key, value, mask, out, stats)
        if summary is not None or key_lengths is not None or seed is not None:
            saved += (summary, key_lengths, seed)
        ctx.to_save = saved
        ctx.notes = (options, plain_call, None if summary is None or mask is None else mask.stride())
        if plain_call and lse is None and weights is None:
            return out
        ctx.set_materialize_grads(False)
        # An operator returns empty tensors for what was not asked for.
        unasked = [it for it, asked in ((lse, options.lse), (weights, options.weights)) if not asked]
        ctx.mark_non_differentiable(stats, *[it for it in unasked if it is not None])
        return results

    @staticmethod
    def backward(
        ctx: Any,
        out_grad: Tensor | None,
        stats_grad: None = None,
        lse_grad: Tensor | None = None,
        weights_grad: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        options, plain_call, mask_strides = ctx.notes
        query, key, value, mask, out, stats, *more = ctx.saved_tensors
        summary, key_lengths, seed = more or (None, None, None)
        # A hook on saved tensors may give back either in another layout.
        if summary is not None:
            summary = summary.contiguous() if mask is None or mask.stride() == mask_strides else None
        if out_grad is None:
            out_grad = torch.zeros_like(out)
        upstream = (out, stats, out_grad, lse_grad, weights_grad)
        inputs = (query, key, value, mask, summary, key_lengths, seed) + upstream
        return _gradients(inputs, options, plain_call, mask is not None and ctx.needs_input_grad[3])


@with_direct_backward
class SdpaTuneBasicAttention(SingleLevelFunction):
    """For a plain call that `is_basic`. It is a few microseconds quicker, which a short step feels."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, call: Call
    ) -> Tensor:
        results: Results = call.run((query, key, value, mask, None, None, None))
        out, stats, _, _ = results
        ctx.to_save = (query, key, value, mask, out, stats)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, out, stats = ctx.saved_tensors
        inputs = (query, key, value, mask, None, None, None, out, stats, out_grad, None, None)
        return _gradients(inputs, ctx.call.options, ctx.call, False)


def _gradients(
    inputs: BackwardInputs, options: Options, plain_call: Call | None, with_mask_grad: bool
) -> tuple[Tensor | None, ...]:
    """One for each argument of either `forward`."""
    if plain_call and not is_grad_enabled():
        # The forward call stands for its options, and is quicker to hash.
        settings = (plain_call, with_mask_grad, is_deterministic())
        call = _calls.recall(inputs, settings)
        if call is None and is_plain(*inputs[-3:]):
            call = _calls.planned(plan_backward, inputs, options, *settings[1:])
            _calls.note(inputs, settings, call)
        if call is not None:
            grads: tuple[Tensor | None, ...] = call.run(inputs)
            return grads + (None,)
    found = torch.ops.sdpa_tune.attention_backward(*inputs, with_mask_grad, *options)
    return found[0], found[1], found[2], found[3] if with_mask_grad else None, None


class SdpaTuneAttentionGradients(SingleLevelFunction):
    """Keeps the kernels' gradients in the graph. Nothing quadratic is made until they are differentiated."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Any], settings: tuple[Options, bool], *tensors: Tensor | None
    ) -> Any:
        """`tensors` are `Inputs` and the three upstream gradients. The output is a function of the first."""
        results = compute()
        ctx.save_for_backward(*tensors)
        ctx.options, ctx.with_mask_grad = settings
        if not ctx.with_mask_grad:
            ctx.mark_non_differentiable(results[3])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, direction = ctx.saved_tensors, (*grads[:3], grads[3] if ctx.with_mask_grad else None)
        found = _unfused.double_backward(saved[:7], saved[7:], direction, ctx.options)
        return None, None, *found[:4], None, None, None, *found[4:]
