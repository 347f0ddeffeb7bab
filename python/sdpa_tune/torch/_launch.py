"""Makes the function that runs a planned call.

Every eager call pays about a microsecond for each Python function on its way. So the usual call is the
extension's launcher alone, and only one that needs more is wrapped.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune.torch import _devices
from sdpa_tune.torch._operands import TABLE, Tensors
from sdpa_tune.torch._shapes import View, padded

# From `Inputs` to results, or from `BackwardInputs` to gradients.
Run = Callable[[Tensors], Any]


class Allocation(NamedTuple):
    """The arguments of an allocator."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def runner(
    plan: _native.Plan | _native.Scheduler | _native.Merge,
    operands: Sequence[str],
    device: int,
    names: Sequence[str],
    outputs: Mapping[str, Allocation],
    copies: Mapping[str, Allocation],
) -> Run:
    """It takes the tensors of `names` and returns `outputs`. Kernels read `copies`, not their originals."""
    order = (*outputs, *names)
    run: Run = _native.Launcher(
        _devices.access(device),
        # Python would copy a named tuple in each call.
        [tuple(it) for it in outputs.values()],
        plan.run,
        [order.index(name) for name in operands],
        ((plan.workspace_bytes,), (1,), torch.uint8) if plan.workspace_bytes else None,
    )
    if not copies:
        return run
    return with_replaced(
        run, [(names.index(it), names.index(it), partial(_copy, copies[it])) for it in copies]
    )


def filler(outputs: Mapping[str, Allocation]) -> Run:
    """For a call with no scores. It needs no kernel of ours, so none can be missing from a bundle."""

    def filled(given: Tensor, name: str, wanted: Allocation) -> Tensor:
        result = given.new_empty_strided(wanted.shape, wanted.strides, dtype=wanted.dtype).zero_()
        if name in ("lse", "max_scores", "stats"):
            (result[..., 0] if name == "stats" else result).fill_(-torch.inf)
        return result

    def run(tensors: Tensors) -> Tensors:
        given = next(it for it in tensors if it is not None)
        return tuple(filled(given, name, wanted) for name, wanted in outputs.items())

    return run


# Each makes a tensor from that in one place, for another place.
Steps = Sequence[tuple[int, int, Callable[[Tensor], Tensor | None]]]


def replaced(steps: Steps, tensors: Tensors) -> Tensors:
    changed: list[Any] = list(tensors)
    for source, target, make in steps:
        changed[target] = make(changed[source])
    return tuple(changed)


def with_replaced(run: Run, steps: Steps) -> Run:
    return lambda tensors: run(replaced(steps, tensors))


def with_sums(run: Run, sums: Sequence[Allocation | None]) -> Run:
    """Each gradient is summed and cast to its entry in `sums`, if it has one."""

    def summed(tensors: Tensors) -> Tensors:
        pairs = zip(run(tensors), sums, strict=True)
        return tuple(grad if wanted is None else _sum(wanted, grad) for grad, wanted in pairs)

    return summed


def gradient_like(name: str, tensor: Tensor) -> Allocation:
    """What backward returns for that input."""
    model = View.of(tensor) if TABLE[name].is_strided else View((), ())
    return Allocation(*model.dense(tensor.shape), tensor.dtype)


def _copy(wanted: Allocation, tensor: Tensor) -> Tensor:
    if tensor.dtype != wanted.dtype and not tensor.is_floating_point():
        limits = torch.iinfo(wanted.dtype)
        tensor = tensor.clamp(limits.min, limits.max)
    return tensor.new_empty(wanted.shape, dtype=wanted.dtype).copy_(tensor)


def _sum(wanted: Allocation, grad: Tensor) -> Tensor:
    summed = grad.new_empty_strided(wanted.shape, wanted.strides, dtype=wanted.dtype)
    shape = padded(wanted.shape, grad.dim())
    axes = [axis for axis, size in enumerate(shape) if size != grad.shape[axis]]
    if axes and grad.dtype == wanted.dtype:
        torch.sum(grad, axes, keepdim=True, out=summed.view(shape))
    else:
        summed.view(shape).copy_(grad.sum_to_size(shape))
    return summed
