"""Tells a plain eager call from one that PyTorch is tracing, transforming or watching."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sdpa_tune.torch._internals import TRACING_TYPES, has_unusual_dispatch, holds_its_values, is_forward_mode

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# A captured graph enters forward mode behind the back of `is_forward_mode`. Looking for tangents takes
# microseconds, so ordinary calls do that only once such a graph has been made.
has_traced_forward_mode = False


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a call may skip the dispatcher, which costs more than the rest of the call."""
    if torch.compiler.is_dynamo_compiling() or is_forward_mode() or has_unusual_dispatch():
        return False
    return _are_ordinary(tensors) and not (has_traced_forward_mode and has_tangent(*tensors))


def _are_ordinary(tensors: tuple[Tensor | None, ...]) -> bool:
    return all(it is None or (type(it) in PLAIN_TYPES and holds_its_values(it)) for it in tensors)


def has_tangent(*tensors: Tensor | None) -> bool:
    """Under `torch.func`, for the innermost transform that is still to see the call."""
    global has_traced_forward_mode
    if is_forward_mode():
        has_traced_forward_mode |= any(isinstance(it, TRACING_TYPES) for it in tensors)
    elif not has_traced_forward_mode and (not has_unusual_dispatch() or _are_ordinary(tensors)):
        return False
    floats = (it for it in tensors if it is not None and it.is_floating_point() and not it.is_inference())
    return any(forward_ad.unpack_dual(it, level=0).tangent is not None for it in floats)
