"""Runs the kernels on plain tensors. A kind of call is planned once and kept."""

import torch
from torch import Tensor

from sdpa_tune._errors import OutOfMemoryError
from sdpa_tune._problem import K_GRAD, LSE, MASK_GRAD, OUT, Q_GRAD, STATS, V_GRAD, WEIGHTS
from sdpa_tune.torch import _devices, _stats
from sdpa_tune.torch._options import Gradients, Inputs, Options, Results, Upstream
from sdpa_tune.torch._planning import Call, plan_backward, plan_forward
from sdpa_tune.torch._shapes import View, padded

MAX_CALLS = 4096
NO_SUMMARY = (0, 0)

_calls: dict[object, Call] = {}


def forward(inputs: Inputs, options: Options, with_stats: bool = True) -> Results:
    query, key, value, mask, summary, key_lengths, seed = inputs
    signature = (_traits(inputs), options, with_stats)
    call = _calls.get(signature) or _remember(signature, plan_forward(inputs, options, with_stats))
    outputs = call.outputs
    out = query.new_empty_strided(*outputs[OUT])
    stats = query.new_empty(outputs[STATS].shape, dtype=torch.float32) if STATS in outputs else None
    lse = query.new_empty(outputs[LSE].shape, dtype=torch.float32) if LSE in outputs else None
    weights = query.new_empty(outputs[WEIGHTS].shape) if WEIGHTS in outputs else None
    if call.plan is None:
        for tensor, fill in ((out, 0.0), (stats, 0.0), (lse, -torch.inf)):
            if tensor is not None:
                tensor.fill_(fill)
    else:
        tensors = (query, key, value, out, mask, weights, None, None, None, None, None, stats, lse)
        _run(call, tensors, summary, key_lengths, seed)
    _stats.served += 1
    return out, stats, lse, weights


def backward(inputs: Inputs, upstream: Upstream, options: Options, with_mask_grad: bool) -> Gradients:
    query, key, value, mask, summary, key_lengths, seed = inputs
    out, stats, out_grad, lse_grad, weights_grad = upstream
    switches = (options, with_mask_grad, torch.are_deterministic_algorithms_enabled())
    signature = (_traits(inputs + upstream), switches)
    call = _calls.get(signature) or _remember(signature, plan_backward(inputs, upstream, *switches))
    outputs = call.outputs
    q_grad = query.new_empty_strided(*outputs[Q_GRAD])
    k_grad = query.new_empty_strided(*outputs[K_GRAD])
    v_grad = query.new_empty_strided(*outputs[V_GRAD])
    mask_grad = mask.new_empty_strided(*outputs[MASK_GRAD]) if mask is not None and with_mask_grad else None
    grads = (q_grad, k_grad, v_grad, mask_grad)
    if call.plan is None:
        for grad in grads:
            if grad is not None:
                grad.zero_()
    else:
        rows = (stats.contiguous(), None if lse_grad is None else lse_grad.contiguous())
        tensors = (query, key, value, out, mask, weights_grad, out_grad, *grads, *rows)
        _run(call, tensors, summary, key_lengths, seed)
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


def _traits(tensors: tuple[Tensor | None, ...]) -> tuple[object, ...]:
    """All of some tensors that a plan or a refusal depends on."""
    return tuple(
        [
            None if it is None else (it.shape, it.stride(), it.dtype, it.device, it.data_ptr() & 15)
            for it in tensors
        ]
    )


def _remember(signature: object, call: Call) -> Call:
    if len(_calls) >= MAX_CALLS:
        _calls.clear()
    _calls[signature] = call
    return call


def _run(
    call: Call,
    tensors: tuple[Tensor | None, ...],
    summary: Tensor | None,
    key_lengths: Tensor | None,
    seed: Tensor | None,
) -> None:
    """`tensors` are the operands before the key lengths."""
    _, plan, device, workspace_bytes, layout, element_bytes, firsts = call
    out = tensors[OUT]
    assert plan is not None and out is not None  # noqa: PT018
    if key_lengths is not None:
        key_lengths = key_lengths.to(torch.int32).expand(out.shape[:-3]).contiguous()
    if seed is not None:
        seed = seed.contiguous()
    addresses = tuple([0 if it is None else it.data_ptr() for it in (*tensors, key_lengths, seed)])
    # PyTorch's allocator hands this out again only to later work on the same stream.
    workspace = out.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    scratch = 0 if workspace is None else workspace.data_ptr()
    stream = _devices.current_stream(device)
    try:
        if not layout.outer:
            plan.run(stream, addresses, scratch, _summary_part(summary, firsts, 0))
            return
        for index, offsets in enumerate(layout.offsets()):
            parts = zip(addresses, offsets, element_bytes, strict=True)
            starts = tuple(start and start + offset * size for start, offset, size in parts)
            plan.run(stream, starts, scratch, _summary_part(summary, firsts, index))
    except OutOfMemoryError as cause:
        raise torch.OutOfMemoryError(str(cause)) from cause


def _summary_part(summary: Tensor | None, firsts: list[int] | None, run: int) -> tuple[int, int]:
    """The address at which a run's part of the summary starts, and the bytes from there on."""
    if summary is None or firsts is None:
        return NO_SUMMARY
    offset = firsts[run] * summary.stride(0)
    return summary.data_ptr() + offset, summary.numel() - offset
