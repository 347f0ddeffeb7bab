"""`merge_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _calls, _checks, _devices, _launch
from sdpa_tune.torch._launch import Allocation
from sdpa_tune.torch._operands import Tensors
from sdpa_tune.torch._shapes import View
from sdpa_tune.torch._tracing import is_plain

# Between the parts and the head dim, kernels take three.
_MOST_DIMENSIONS = 5


def merge_attention(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The result on all keys, from those of the same queries on disjoint parts of them. It has gradients.

    A part whose log-sum-exp is infinite saw no key, and its output is not read. A sink belongs to one part.

    Args:
        outs: (parts, ..., dim), with any strides. A sequence of tensors is stacked first.
        lses: (parts, ...) in float32, with its dimensions in the same order.
        dtype: of the output. The default is that of `outs`. If they differ, one must be float32.

    Returns:
        The output and its log-sum-exp, contiguous.
    """
    if any(not isinstance(it, Tensor) and len(it) == 0 for it in (outs, lses)):
        raise InvalidInputError("there is nothing to merge; give at least one output and its log-sum-exp")
    outs, lses = (it if isinstance(it, Tensor) else torch.stack(list(it)) for it in (outs, lses))
    reason = _checks.form_obstacle("outs", outs) or _checks.form_obstacle("lses", lses)
    if reason := reason or _checks.place_obstacle(outs):
        raise UnsupportedError(f"a tensor is {reason}, which sdpa-tune does not serve")
    if (
        outs.dim() < 2
        or lses.shape != outs.shape[:-1]
        or (lses.dtype, lses.device) != (torch.float32, outs.device)
    ):
        raise InvalidInputError(
            f"outs is {tuple(outs.shape)} on {outs.device}, and lses is {lses.dtype} of {tuple(lses.shape)} "
            f"on {lses.device}; give (parts, ..., dim), and float32 of (parts, ...) on the same device"
        )
    is_trained = torch.is_grad_enabled() and (outs.requires_grad or lses.requires_grad)
    merge = _merge if is_plain(outs, lses) and not is_trained else _operator
    return merge(outs, lses, outs.dtype if dtype is None else dtype)


def _merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape, last = tuple(outs.shape[1:]), outs.dim() - _MOST_DIMENSIONS + 1
    tensors = (outs.flatten(1, last), lses.flatten(1, last)) if last > 1 else (outs, lses)
    out, lse = _calls.planned(_plan, tensors, shape, dtype)(tensors)
    return out, lse


def _plan(tensors: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> _launch.Run:
    outs, lses = (it for it in tensors if it is not None)
    missing = _MOST_DIMENSIONS - outs.dim()

    def padded(numbers: Sequence[int], filler: int) -> tuple[int, ...]:
        """Kernels count their second axis before the third, so those change places."""
        parts, batch, first, second, last = (numbers[0], *[filler] * missing, *numbers[1:])
        return parts, batch, second, first, last

    merged = (1, *outs.shape[1:])
    of_results = (View.contiguous(merged).strides, View.contiguous((*merged[:-1], 1)).strides)
    strides = [padded(it, 0) for it in (outs.stride(), (*lses.stride(), 1), *of_results)]
    device = outs.get_device()
    merge = _devices.plan_merge(device, (outs.dtype, dtype), padded(outs.shape, 1), strides, outs.data_ptr())
    results = {
        "out": Allocation(*View.contiguous(shape), dtype),
        "lse": Allocation(*View.contiguous(shape[:-1]), torch.float32),
    }
    return _launch.runner(merge, ("outs", "lses", "out", "lse"), device, ("outs", "lses"), results, {})


def _fake(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, torch.dtype], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor, Tensor, None]:
    outs, lses, lse = ctx.saved_tensors
    is_empty = lses.isinf()
    weights = (lses - lse).masked_fill(is_empty, -torch.inf).exp()
    terms = (outs.masked_fill(is_empty[..., None], 0).float() * out_grad.float()).sum(-1)
    lses_grad = weights * (terms - (weights * terms).sum(0) + lse_grad)
    return (weights[..., None] * out_grad).to(outs.dtype), lses_grad, None


_operator: Any = torch.library.custom_op("sdpa_tune::merge_attention", _merge, mutates_args=())
_operator.register_fake(_fake)
_operator.register_autograd(_backward, setup_context=_keep)
