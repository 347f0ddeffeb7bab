"""Copies a mask or key lengths, so that a later change of the caller's tensor does not reach us.

Traced calls copy in an operator. The compiler would drop a plain clone, and it merges the equal calls of a
model's layers into one.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune.torch._internals import SingleLevelFunction, apply_in_operator, below_autograd
from sdpa_tune.torch._options import OPERATOR_TAGS
from sdpa_tune.torch._tracing import has_tangent, is_plain

ROW_ALIGNMENT = 16

_library = torch.library.Library("sdpa_tune", "FRAGMENT")
_library.define("snapshot(Tensor tensor) -> Tensor", tags=OPERATOR_TAGS)
snapshot_operator = torch.ops.sdpa_tune.snapshot.default


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that is broadcast where `tensor` is, and that passes its gradient on."""
    copy: Tensor = (
        copied(tensor) if is_plain(tensor) and not tensor.requires_grad else snapshot_operator(tensor)
    )
    return copy


def without_repeats(tensor: Tensor) -> Tensor:
    """A view that has size 1 wherever `tensor` is broadcast."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def copied(tensor: Tensor) -> Tensor:
    """`snapshot`, for a plain tensor that needs no gradient."""
    if tensor.is_contiguous():
        return tensor.clone()
    distinct = without_repeats(tensor)
    keys = distinct.shape[-1]
    if distinct.dim() > 1 and distinct.stride(-1) == 1 and distinct.stride(-2) > keys:
        # Rows are cropped from wider ones to align them, as the fastest kernels like.
        width = (keys + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT
        copy = distinct.new_empty(*distinct.shape[:-1], width)[..., :keys].copy_(distinct)
    else:
        copy = distinct.clone()
    return copy.expand(tensor.shape)


class SdpaTuneSnapshot(SingleLevelFunction):
    """The derivative of `copied` would put the gradient of a whole broadcast axis in its first place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, compute: Any) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _kernel(tensor: Tensor) -> Tensor:
    # An operator's result must not be a view.
    return copied(tensor).data


def _differentiable(keys: Any, tensor: Tensor) -> Any:
    if has_tangent(tensor):
        return tensor.clone()
    return apply_in_operator(SdpaTuneSnapshot, tensor, below_autograd(snapshot_operator, keys, (tensor,)))


def _batched(info: Any, dims: tuple[int], tensor: Tensor) -> tuple[Tensor, int]:
    return snapshot_operator(tensor.movedim(dims[0], 0)), 0


_library.impl("snapshot", _kernel, "CompositeExplicitAutograd")
_library.impl("snapshot", _differentiable, "Autograd", with_keyset=True)
torch.library.register_fake("sdpa_tune::snapshot", copied, lib=_library)
torch.library.register_vmap("sdpa_tune::snapshot", _batched, lib=_library)
