"""Makes the function that runs a planned call.

Every eager call pays about a microsecond for each Python function on its way. So the usual call is the
extension's launcher alone, and only one that needs more is wrapped.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._problem import (
    K_GRAD,
    KEY_LENGTHS,
    LSE,
    MASK,
    MASK_GRAD,
    OPERANDS,
    OUT,
    OUT_GRAD,
    Q_GRAD,
    SEED,
    STATS,
    V_GRAD,
    WEIGHTS,
    K,
    Q,
    V,
)
from sdpa_tune.torch import _devices
from sdpa_tune.torch._geometry import Geometry
from sdpa_tune.torch._options import Tensors
from sdpa_tune.torch._shapes import View, padded

# From `Inputs` to `Results`, or from `BackwardInputs` to `Gradients`.
Run = Callable[[Tensors], Any]

# The operands in those four. A mask's summary is no operand.
SUMMARY = -1
INPUTS = (Q, K, V, MASK, SUMMARY, KEY_LENGTHS, SEED)
BACKWARD_INPUTS = (*INPUTS, OUT, STATS, OUT_GRAD, LSE, WEIGHTS)
RESULTS = (OUT, STATS, LSE, WEIGHTS)
GRADIENTS = (Q_GRAD, K_GRAD, V_GRAD, MASK_GRAD)


def runner(
    plan: _native.Plan | None,
    given: Mapping[int, Tensor],
    outputs: Mapping[int, View],
    dtypes: Mapping[int, torch.dtype],
    layout: Geometry,
    summary: tuple[Tensor, Sequence[int]] | None = None,
) -> Run:
    """`plan` is None if there is nothing to compute. `summary` comes with the first matrix of each run."""
    is_backward = Q_GRAD in outputs
    order = GRADIENTS + BACKWARD_INPUTS if is_backward else RESULTS + INPUTS
    results = [(*outputs[it], dtypes[it]) if it in outputs else None for it in order[:4]]
    launcher = partial(_native.Launcher, _devices.access(given[Q].get_device()), results)
    run: Run
    if plan is None:
        run = partial(_filled, launcher(), [-torch.inf if it == LSE else 0.0 for it in order[:4]])
    else:
        starts = None if summary is None else [first * summary[0].shape[-1] for first in summary[1]]
        element_bytes = [dtypes[it].itemsize for it in OPERANDS]
        run = launcher(
            run=partial(_run_each, plan, layout, element_bytes, starts) if layout.outer else plan.run,
            places=[order.index(it) if it in order else None for it in OPERANDS],
            workspace=((plan.workspace_bytes,), (1,), torch.uint8) if plan.workspace_bytes else None,
            summary=None if summary is None else (order.index(SUMMARY), summary[0].numel()),
        )
        batch_shape = tuple((given[OUT] if is_backward else outputs[OUT]).shape[:-3])
        if not _is_tidy(given, batch_shape):
            run = partial(_on_tidied, run, batch_shape)
    pairs = zip(GRADIENTS, INPUTS, strict=False)
    broadcasts = any(outputs[grad].shape != given[it].shape for grad, it in pairs if grad in outputs)
    return partial(_summed, run) if broadcasts else run


def with_mask_from_summary(run: Run, mask_of: Callable[[Tensor], Tensor] | None) -> Run:
    """For inputs with a summary and no mask. A plan that reads no mask still wants an address for it."""

    def completed(inputs: Any) -> Any:
        summary = inputs[4]
        return run((*inputs[:3], summary if mask_of is None else mask_of(summary), *inputs[4:]))

    return completed


def empty_gradient(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(*View.of(tensor).dense(tensor.shape))


def _filled(allocate: Run, fills: Sequence[float], inputs: Tensors) -> Tensors:
    pairs = zip(allocate(inputs), fills, strict=True)
    return tuple(None if result is None else result.fill_(fill) for result, fill in pairs)


def _run_each(
    plan: _native.Plan,
    layout: Geometry,
    element_bytes: Sequence[int],
    summary_starts: Sequence[int] | None,
    stream: int,
    addresses: tuple[int, ...],
    workspace: int,
    summary: tuple[int, int],
) -> None:
    """One run for each index of the axes that fold into neither batch nor heads."""
    for index, offsets in enumerate(layout.offsets()):
        parts = zip(addresses, offsets, element_bytes, strict=True)
        starts = tuple(start and start + offset * size for start, offset, size in parts)
        skipped = summary_starts[index] if summary_starts else 0
        plan.run(stream, starts, workspace, (summary[0] + skipped, summary[1] - skipped))


def _is_tidy(given: Mapping[int, Tensor], batch_shape: tuple[int, ...]) -> bool:
    """Kernels take the operands from STATS on contiguous, and a 32-bit key length for each batch entry."""
    lengths = given.get(KEY_LENGTHS)
    if lengths is not None and (lengths.dtype, lengths.shape) != (torch.int32, batch_shape):
        return False
    return all(tensor.is_contiguous() for operand, tensor in given.items() if operand >= STATS)


def _on_tidied(run: Run, batch_shape: tuple[int, ...], inputs: Tensors) -> Any:
    def tidied(tensor: Tensor | None, operand: int) -> Tensor | None:
        if tensor is None or operand < STATS:
            return tensor
        if operand == KEY_LENGTHS:
            if tensor.dtype != torch.int32:
                tensor = tensor.clamp(0, torch.iinfo(torch.int32).max).to(torch.int32)
            tensor = tensor.expand(batch_shape)
        return tensor.contiguous()

    return run(tuple(map(tidied, inputs, BACKWARD_INPUTS)))


def _summed(run: Run, inputs: Tensors) -> Tensors:
    pairs = zip(inputs, run(inputs), strict=False)
    return tuple(None if it is None or grad is None else _summed_to(it, grad) for it, grad in pairs)


def _summed_to(tensor: Tensor, grad: Tensor) -> Tensor:
    if grad.shape == tensor.shape:
        return grad
    summed = empty_gradient(tensor)
    shape = padded(tensor.shape, grad.dim())
    if axes := [axis for axis, size in enumerate(shape) if size != grad.shape[axis]]:
        torch.sum(grad, axes, keepdim=True, out=summed.view(shape))
        return summed
    return grad.as_strided(summed.shape, summed.stride())
