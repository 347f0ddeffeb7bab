"""Derivatives, for plain calls and for the operators alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _calls, _family, _unfused
from sdpa_tune.torch._checkpointing import with_seed_of_results
from sdpa_tune.torch._checks import TITLES
from sdpa_tune.torch._claims import Claim
from sdpa_tune.torch._internals import SingleLevelFunction, is_deterministic, with_direct_backward
from sdpa_tune.torch._operands import (
    BACKWARD_INPUTS,
    GRADIENTS,
    INPUTS,
    KEPT,
    MASK,
    SUMMARY,
    UPSTREAM,
    BackwardInputs,
    Inputs,
    Tensors,
    forward_inputs,
    named,
)
from sdpa_tune.torch._options import Options, asked_for
from sdpa_tune.torch._planning import PlannedCall, Wanted, plan_backward
from sdpa_tune.torch._tracing import is_plain

# The upstream gradients after the output's.
_NO_OTHERS = (None,) * (len(UPSTREAM) - 1)


def wanted_gradients(inputs: Inputs, options: Options) -> Wanted:
    """Empty unless autograd is to follow the call. The mask's costs a kernel, so it must be asked for."""
    if not is_grad_enabled():
        return ()
    given = named(INPUTS, inputs)
    asking = [name for name, tensor in given.items() if tensor.requires_grad]
    if not asking:
        return ()
    for name in asking:
        if name not in GRADIENTS:
            title = TITLES.get(name, name)
            raise UnsupportedError(f"{title} requires a gradient, and has none; pass {title}.detach()")
    check_differentiable(inputs, options)
    return tuple(INPUTS.index(it) for it in given if it in GRADIENTS and (it != "mask" or it in asking))


def check_differentiable(inputs: Inputs, options: Options) -> None:
    key = inputs.k
    if key.element_size() == 1 and options.allow_lowp_kv:
        raise UnsupportedError(
            f"key is {key.dtype}, which has no gradients; cast it and value, or use torch.no_grad()"
        )


@with_direct_backward
class SdpaTuneAttention(SingleLevelFunction):
    """For the operator, and for any plain call."""

    @staticmethod
    def forward(
        ctx: Any,
        work: tuple[PlannedCall | Callable[[], Sequence[Tensor]], Options, Wanted, Claim | None],
        *inputs: Tensor | None,
    ) -> Tensor | tuple[Tensor, ...]:
        """`work` has a plain call or an operator's dispatch. `inputs` are those that the claim made.

        A plain call returns a lone output as it is.
        """
        compute, options, wanted, claim = work
        results: tuple[Tensor, ...]
        if isinstance(compute, PlannedCall):
            plain_call, results = compute, compute.run(inputs)
        else:
            plain_call, results = None, tuple(compute())
            inputs = with_seed_of_results(inputs)
        out, stats = results[0], results[-1]
        if claim is not None and not claim.saves_mask:
            inputs = (*inputs[:MASK], None, *inputs[MASK + 1 :])
        mask, summary = inputs[MASK], inputs[SUMMARY]
        ctx.to_save = (out, stats, *inputs)
        ctx.notes = (options, plain_call, wanted, None if summary is None or mask is None else mask.stride())
        if plain_call and len(results) == len(KEPT):
            return out
        ctx.set_materialize_grads(False)
        constants = [
            it for name, it in named(tuple(asked_for(options)), results).items() if name not in GRADIENTS
        ]
        ctx.mark_non_differentiable(stats, *constants)
        return results

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor | None, *grads: Tensor | None) -> Tensors:
        options, plain_call, wanted, mask_strides = ctx.notes
        out, stats, *inputs = ctx.saved_tensors
        mask, summary = inputs[MASK], inputs[SUMMARY]
        # A hook on saved tensors may give back either in another layout.
        if summary is not None:
            inputs[SUMMARY] = summary.contiguous() if mask is None or mask.stride() == mask_strides else None
        others: Tensors = _NO_OTHERS
        if grads:
            by_name = dict(zip(map(GRADIENTS.get, asked_for(options)[1:]), grads, strict=False))
            others = tuple(map(by_name.get, UPSTREAM[1:]))
        tensors = (torch.zeros_like(out) if out_grad is None else out_grad, *others, out, stats, *inputs)
        found: list[Tensor | None] = [None] * len(inputs)
        for place, grad in zip(wanted, _gradients(tensors, options, plain_call, wanted), strict=True):
            found[place] = grad
        return None, *found


@with_direct_backward
class SdpaTuneBasicAttention(SingleLevelFunction):
    """For a plain call that `is_basic`. It is a few microseconds quicker, which a short step feels."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, call: PlannedCall
    ) -> Tensor:
        inputs = (query, key, value, mask)
        kept: tuple[Tensor, ...] = call.run(inputs)
        ctx.to_save = kept + inputs
        ctx.call = call
        return kept[0]

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Tensors:
        call = ctx.call
        tensors = (out_grad,) + _NO_OTHERS + ctx.saved_tensors
        # The mask and the call have none.
        return _gradients(tensors, call.options, call, call.wanted) + (None, None)


def _gradients(tensors: Tensors, options: Options, plain_call: PlannedCall | None, wanted: Wanted) -> Tensors:
    """One for each that is wanted, from `BackwardInputs`."""
    call = None
    if plain_call and not is_grad_enabled():
        # The forward call stands for its options and for what is wanted, and is quicker to hash.
        settings = (plain_call, is_deterministic())
        call = _calls.recall(tensors, settings)
        if call is None and is_plain(*tensors[: len(UPSTREAM)]):
            call = _calls.planned(plan_backward, tensors, options, wanted, is_deterministic())
            _calls.note(tensors, settings, call)
    elif not is_grad_enabled() and is_plain(*tensors) and not BackwardInputs(*tensors).q.is_meta:
        # Forward ran under a dispatch mode that has ended, as a selective checkpoint's has.
        call = _calls.planned(plan_backward, tensors, _family.applied(options), wanted, is_deterministic())
    if call is not None:
        grads: Tensors = call.run(tensors)
        return grads
    found: Tensors = torch.ops.sdpa_tune.attention_backward(*BackwardInputs(*tensors), wanted, *options)
    return found[: len(wanted)]


class SdpaTuneAttentionGradients(SingleLevelFunction):
    """Keeps the kernels' gradients in the graph. Nothing quadratic is made until they are differentiated."""

    @staticmethod
    def forward(ctx: Any, work: tuple[Callable[[], Any], Options, Wanted], *tensors: Tensor | None) -> Any:
        """`tensors` are `BackwardInputs`, less what forward kept: that is a function of its inputs."""
        compute, ctx.options, ctx.wanted = work
        results = compute()
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*results[len(ctx.wanted) :])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        tensors = BackwardInputs(*ctx.saved_tensors)
        direction = Inputs(**{INPUTS[place]: grad for place, grad in zip(ctx.wanted, grads, strict=False)})
        found = _unfused.double_backward(forward_inputs(tensors), tensors, direction, ctx.options)
        return None, *(
            None if it is None else found.get(name) for name, it in zip(BACKWARD_INPUTS, tensors, strict=True)
        )


def without_kept(tensors: BackwardInputs) -> Tensors:
    return tuple(None if name in KEPT else it for name, it in zip(BACKWARD_INPUTS, tensors, strict=True))
