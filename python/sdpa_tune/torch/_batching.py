"""The operators under `vmap`: the mapped axis becomes one more axis before the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_tune.torch._options import Options
from sdpa_tune.torch._shapes import output_shape, padded, weights_shape

Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def forward(info: Any, dims: Sequence[int | None], *arguments: Any) -> Mapped:
    options = Options(*arguments[7:])
    q, k, v = (_own_shape(tensor, dim) for tensor, dim in zip(arguments[:3], dims, strict=False))
    shape = output_shape(q, k, v, options.enable_gqa)
    query, *inputs = _inputs(arguments, dims, max(len(shape), 4))
    results = torch.ops.sdpa_tune.attention(_repeated(query, info.batch_size), *inputs, *options)
    shapes = [
        shape,
        (*shape[:-1], 2),
        shape[:-1] if options.lse else None,
        weights_shape(shape, k[-2], options.weights) if options.weights else None,
    ]
    return _mapped(results, shapes, info.batch_size)


def backward(info: Any, dims: Sequence[int | None], *arguments: Any) -> Mapped:
    with_mask_grad, options = arguments[12], Options(*arguments[13:])
    rank = max(len(_own_shape(arguments[7], dims[7])), 4)
    inputs = _inputs(arguments, dims, rank)
    ranks = (rank, rank, rank, rank - 1, rank - (options.weights == "averaged"))
    upstream = [_leading(*each) for each in zip(arguments[7:12], dims[7:12], ranks, strict=True)]
    # Each sample has its own gradient of an input that all of them share.
    count = 4 if with_mask_grad else 3
    inputs[:count] = [_repeated(tensor, info.batch_size) for tensor in inputs[:count]]
    upstream = [_repeated(tensor, info.batch_size) for tensor in upstream]
    grads = torch.ops.sdpa_tune.attention_backward(*inputs, *upstream, with_mask_grad, *options)
    shapes = [_own_shape(arguments[index], dims[index]) if index < count else None for index in range(4)]
    return _mapped(grads, shapes, info.batch_size)


def _inputs(arguments: Sequence[Any], dims: Sequence[int | None], rank: int) -> list[Tensor | None]:
    """A seed that is not mapped drops the same weights in every sample, as `randomness="same"` asks."""
    matrices = [_leading(arguments[index], dims[index], rank) for index in range(4)]
    summary = arguments[4] if dims[3] is None and dims[4] is None else None
    if arguments[3] is None and (alone := _leading(arguments[4], dims[4], rank - 1)) is not None:
        summary = alone.contiguous()
    return [*matrices, summary, *(_leading(arguments[index], dims[index], rank - 3) for index in (5, 6))]


def _own_shape(tensor: Tensor, dim: int | None) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(tensor.shape) if axis != dim)


def _leading(tensor: Tensor | None, dim: int | None, rank: int) -> Tensor | None:
    """With the mapped axis, or one of size 1, before `rank` others."""
    if tensor is None:
        return None
    moved = tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
    return moved.view(moved.shape[0], *padded(moved.shape[1:], rank))


def _repeated(tensor: Tensor | None, samples: int) -> Tensor | None:
    return None if tensor is None else tensor.expand(samples, *tensor.shape[1:])


def _mapped(results: Sequence[Tensor], shapes: Sequence[Sequence[int] | None], samples: int) -> Mapped:
    """A result with no shape is a placeholder."""
    pairs = zip(results, shapes, strict=True)
    shaped = tuple(result if shape is None else result.view(samples, *shape) for result, shape in pairs)
    return shaped, tuple(None if shape is None else 0 for shape in shapes)
