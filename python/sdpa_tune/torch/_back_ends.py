"""What PyTorch's own attention would do with a call, where a program may have come to rely on it."""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from sdpa_tune.torch import _internals
from sdpa_tune.torch._options import CONTIGUOUS, HEADS_INSIDE_ROWS, Options

# PyTorch pads the head dim for its flash kernels, and a mask's rows for its efficient ones, to this.
ALIGNMENT = 8


def of_call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> SDPBackend:
    if options.causal == "bottom_right":
        return _first_able(query, key, value, None, options.dropout, False, options.enable_gqa)
    return _chosen(query, key, value, mask, options)


def output_layout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
) -> str | None:
    """The `Options.layout` in which PyTorch would return the output."""
    back_end = of_call(query, key, value, mask, options)
    if back_end == SDPBackend.EFFICIENT_ATTENTION:
        return HEADS_INSIDE_ROWS
    is_padded = back_end == SDPBackend.FLASH_ATTENTION and query.is_cuda and query.shape[-1] % ALIGNMENT != 0
    return CONTIGUOUS if back_end == SDPBackend.MATH or is_padded else None


def saves_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: Options) -> bool:
    """Whether PyTorch's backward would read this very tensor, and so refuse one that had changed."""
    # The first would be cast. With the second, PyTorch computes step by step.
    if bias.dtype != query.dtype or options.weights:
        return False
    back_end = _chosen(query, key, value, bias, options._replace(causal=None))
    if back_end != SDPBackend.EFFICIENT_ATTENTION:
        return back_end != SDPBackend.MATH
    *outer, last = bias.stride() or (1,)
    return last == 1 and all(type(stride) is int and stride % ALIGNMENT == 0 for stride in outer)


def is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> bool:
    """Whether PyTorch would take a fused operator of the GPU."""
    return query.is_cuda and _chosen(query, key, value, mask, options) != SDPBackend.MATH


def _chosen(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> SDPBackend:
    # Tracing may name a GPU that this machine lacks.
    if query.is_cuda and not torch.cuda.is_available():
        return SDPBackend.MATH
    arguments = (query, key, value, mask, options.dropout, options.causal is not None)
    # PyTorch raises for some calls that we serve, and warns too if no enabled back end can take them. No
    # program relies on its ways there.
    try:
        if not cuda.math_sdp_enabled() and _first_able(*arguments, options.enable_gqa) == SDPBackend.MATH:
            return SDPBackend.MATH
        return _internals.choose_back_end(*arguments, enable_gqa=options.enable_gqa)
    except (IndexError, RuntimeError):
        return SDPBackend.MATH


def _first_able(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    grouped: bool,
) -> SDPBackend:
    """In the order that `causal_lower_right` tries them, whatever the program prefers."""
    call = cuda.SDPAParams(query, key, value, mask, dropout, causal, grouped)
    if cuda.can_use_flash_attention(call):
        return SDPBackend.FLASH_ATTENTION
    if cuda.can_use_efficient_attention(call):
        return SDPBackend.EFFICIENT_ATTENTION
    # The compiler cannot follow the last question.
    if query.is_cuda and not torch.compiler.is_dynamo_compiling() and cuda.can_use_cudnn_attention(call):
        return SDPBackend.CUDNN_ATTENTION
    return SDPBackend.MATH
