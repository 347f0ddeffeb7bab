"""Numbers the (rows, keys) matrices of a mask that are not broadcast. Its summary has them in order."""

from collections.abc import Iterable, Sequence
from math import prod

from torch import Tensor

from sdpa_tune._problem import MASK
from sdpa_tune.torch._geometry import Geometry

# Sizes and strides, from the outermost axis.
Axes = Sequence[tuple[int, int]]


def distinct_axes(mask: Tensor) -> Axes:
    """The fewest axes that walk the mask's matrices in order."""
    return _simplified(zip(mask.shape[:-2], mask.stride()[:-2], strict=True))


def first_matrices(layout: Geometry, mask: Tensor) -> list[int] | None:
    """Where each of `layout.offsets()` starts, or None if the calls take the matrices in another order."""
    axes = [(axis.size, axis.strides[MASK]) for axis in (*layout.outer, layout.batch, layout.heads)]
    if _simplified(axes) != distinct_axes(mask):
        return None
    groups = [0]
    for size, stride in axes[:-2]:
        groups = [group * size + index if stride else group for group in groups for index in range(size)]
    per_call = prod(size for size, stride in axes[-2:] if stride)
    return [group * per_call for group in groups]


def _simplified(axes: Iterable[tuple[int, int]]) -> Axes:
    kept: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1 or stride == 0:
            continue
        if kept and kept[-1][1] == size * stride:
            size *= kept.pop()[0]
        kept.append((size, stride))
    return kept
