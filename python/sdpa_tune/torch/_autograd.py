"""Derivatives, for plain calls and for the operators alike.

These functions act on one level of autograd, as those of PyTorch's own operators do. That lets them run
inside the dispatcher under `torch.func`, where `torch.autograd.Function` cannot.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _launch
from sdpa_tune.torch._options import Inputs, Options, Results
from sdpa_tune.torch._tracing import is_plain

USE_MATH = "use PyTorch's attention under sdpa_kernel(SDPBackend.MATH) for it"


def needs_gradient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    asks = query.requires_grad or key.requires_grad or value.requires_grad
    return (asks or (mask is not None and mask.requires_grad)) and torch.is_grad_enabled()


class _ReverseOnly(_SingleLevelFunction):
    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UnsupportedError(f"an input has a tangent, and sdpa-tune has no forward mode; {USE_MATH}")


class SdpaTuneAttention(_ReverseOnly):
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[Inputs, Options], Results], options: Options, *inputs: Any
    ) -> Results:
        query, key, value, mask, summary, key_lengths, seed = inputs
        if key.dtype != query.dtype and key.element_size() == 1 and options.allow_lowp_kv:
            raise UnsupportedError(
                f"key is {key.dtype}, which has no gradients; cast it and value, or use torch.no_grad()"
            )
        results = compute((query, key, value, mask, summary, key_lengths, seed), options)
        out, stats, lse, weights = results
        ctx.options, ctx.plain = options, compute is _launch.forward
        ctx.mask_strides = None if summary is None else mask.stride()
        ctx.save_for_backward(
            query, key, value, _savable(mask), _savable(summary), _savable(key_lengths), seed, out, stats
        )
        ctx.set_materialize_grads(False)
        # An operator returns empty tensors for what was not asked for.
        unasked = [it for it, asked in ((lse, options.lse), (weights, options.weights)) if not asked]
        ctx.mark_non_differentiable(stats, *[it for it in unasked if it is not None])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        out_grad, _, lse_grad, weights_grad = grads
        query, key, value, mask, summary, key_lengths, seed, out, stats = ctx.saved_tensors
        # A hook on saved tensors may give back the mask in another layout than its summary is of.
        if summary is not None and mask.stride() != ctx.mask_strides:
            summary = None
        inputs = (query, key, value, mask, summary, key_lengths, seed)
        upstream = (
            out,
            stats,
            torch.zeros_like(out) if out_grad is None else out_grad,
            lse_grad,
            weights_grad,
        )
        with_mask_grad = mask is not None and ctx.needs_input_grad[5]
        if ctx.plain and not torch.is_grad_enabled() and is_plain(out_grad, lse_grad, weights_grad):
            found = _launch.backward(inputs, upstream, ctx.options, with_mask_grad)
        else:
            found = torch.ops.sdpa_tune.attention_backward(*inputs, *upstream, with_mask_grad, *ctx.options)
        return (
            None,
            None,
            found[0],
            found[1],
            found[2],
            found[3] if with_mask_grad else None,
            None,
            None,
            None,
        )


class SdpaTuneAttentionGradients(_ReverseOnly):
    """Keeps gradients in the graph, so that their own derivative is an error and not a missing term."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *tensors: Any) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise UnsupportedError(f"sdpa-tune has no second derivative of attention; {USE_MATH}")


def _savable(tensor: Tensor | None) -> Tensor | None:
    """A mask that a model cached under `inference_mode` may come back in training."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor
