"""Allocates the results of a planned call and runs its kernels. All here is paid by every eager call."""

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._problem import K_GRAD, LSE, MASK_GRAD, OUT, Q_GRAD, STATS, V_GRAD, WEIGHTS
from sdpa_tune.torch import _devices, _stats
from sdpa_tune.torch._options import BackwardInputs, Gradients, Inputs, Results
from sdpa_tune.torch._planning import Call
from sdpa_tune.torch._shapes import View, padded

NO_SUMMARY = (0, 0)


def forward(call: Call, inputs: Inputs) -> Results:
    query, key, value, mask, summary, key_lengths, seed = inputs
    outputs, empty = call.outputs, _devices.allocator(call.device)
    out = empty(*outputs[OUT])
    stats = empty(*outputs[STATS]) if STATS in outputs else None
    lse = empty(*outputs[LSE]) if LSE in outputs else None
    weights = empty(*outputs[WEIGHTS]) if WEIGHTS in outputs else None
    if call.plan is None:
        for tensor, fill in ((out, 0.0), (stats, 0.0), (lse, -torch.inf), (weights, 0.0)):
            if tensor is not None:
                tensor.fill_(fill)
    else:
        tensors = (query, key, value, out, mask, weights, None, None, None, None, None, stats, lse)
        _run(call, empty, tensors, summary, key_lengths, seed)
    _stats.served += 1
    return out, stats, lse, weights


def backward(call: Call, inputs: BackwardInputs) -> Gradients:
    query, key, value, mask, summary, key_lengths, seed, out, stats, out_grad, lse_grad, weights_grad = inputs
    outputs, empty = call.outputs, _devices.allocator(call.device)
    q_grad = empty(*outputs[Q_GRAD])
    k_grad = empty(*outputs[K_GRAD])
    v_grad = empty(*outputs[V_GRAD])
    mask_grad = empty(*outputs[MASK_GRAD]) if MASK_GRAD in outputs else None
    grads = (q_grad, k_grad, v_grad, mask_grad)
    if call.plan is None:
        for grad in grads:
            if grad is not None:
                grad.zero_()
    else:
        rows = (stats.contiguous(), None if lse_grad is None else lse_grad.contiguous())
        tensors = (query, key, value, out, mask, weights_grad, out_grad) + grads + rows
        _run(call, empty, tensors, summary, key_lengths, seed)
    if not call.broadcasts:
        return grads
    if mask is not None and mask_grad is not None:
        mask_grad = _summed_to(mask, mask_grad)
    return _summed_to(query, q_grad), _summed_to(key, k_grad), _summed_to(value, v_grad), mask_grad


def empty_gradient(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(*View.of(tensor).dense(tensor.shape))


def _summed_to(tensor: Tensor, grad: Tensor) -> Tensor:
    if grad.shape == tensor.shape:
        return grad
    summed = empty_gradient(tensor)
    shape = padded(tensor.shape, grad.dim())
    if axes := [axis for axis, size in enumerate(shape) if size != grad.shape[axis]]:
        torch.sum(grad, axes, keepdim=True, out=summed.view(shape))
        return summed
    return grad.as_strided(summed.shape, summed.stride())


def _run(
    call: Call,
    empty: _devices.Allocator,
    tensors: tuple[Tensor | None, ...],
    summary: Tensor | None,
    key_lengths: Tensor | None,
    seed: Tensor | None,
) -> None:
    """`tensors` are the operands before the key lengths."""
    plan, out, layout = call.plan, tensors[OUT], call.geometry
    assert plan is not None and out is not None  # noqa: PT018
    if key_lengths is not None:
        if key_lengths.dtype != torch.int32:
            key_lengths = key_lengths.clamp(0, torch.iinfo(torch.int32).max).to(torch.int32)
        key_lengths = key_lengths.expand(out.shape[:-3]).contiguous()
    if seed is not None:
        seed = seed.contiguous()
    addresses = _native.addresses(tensors + (key_lengths, seed))
    # PyTorch's allocator hands this out again only to later work on the same stream.
    workspace = None if call.workspace is None else empty(*call.workspace)
    scratch = 0 if workspace is None else workspace.data_ptr()
    stream = _devices.current_stream(call.device)
    if not layout.outer:
        part = NO_SUMMARY if summary is None else _summary_part(call, summary, 0)
        plan.run(stream, addresses, scratch, part)
        return
    for index, offsets in enumerate(layout.offsets()):
        parts = zip(addresses, offsets, call.element_bytes, strict=True)
        starts = tuple(start and start + offset * size for start, offset, size in parts)
        plan.run(stream, starts, scratch, _summary_part(call, summary, index))


def _summary_part(call: Call, summary: Tensor | None, run: int) -> tuple[int, int]:
    """The address at which a run's part of the summary starts, and the bytes from there on."""
    if summary is None or call.first_matrices is None:
        return NO_SUMMARY
    offset = call.first_matrices[run] * summary.stride(0)
    return summary.data_ptr() + offset, summary.numel() - offset
