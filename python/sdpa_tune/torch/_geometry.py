"""Fits tensors of any rank and strides to the kernels' (batch, head, row, column), without copying."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from sdpa_tune._problem import K_GRAD, KEY_LENGTHS, OPERANDS, OUT, SEED, STATS, V_GRAD, K, V
from sdpa_tune.torch._shapes import View, padded


class Axis(NamedTuple):
    """An axis before the rows, in each operand. Only the head axis can be shorter in K and V."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.sizes[OUT]


UNIT = Axis((1,) * len(OPERANDS), (0,) * len(OPERANDS))


class Geometry(NamedTuple):
    # Axes that are not folded into the batch. Each of their indices is a run of the plan.
    outer: list[Axis]
    batch: Axis
    heads: Axis
    # Of rows and of columns, in each operand.
    matrix_strides: list[tuple[int, ...]]

    def strides(self, operand: int) -> tuple[int, ...]:
        return (self.batch.strides[operand], self.heads.strides[operand], *self.matrix_strides[operand])

    def offsets(self) -> Iterator[list[int]]:
        """Where each run starts in each operand, in elements."""
        for indices in product(*(range(axis.size) for axis in self.outer)):
            steps = list(zip(indices, self.outer, strict=True))
            yield [sum(index * axis.strides[operand] for index, axis in steps) for operand in OPERANDS]


def geometry(views: Mapping[int, View], averaged: bool = False) -> Geometry:
    """`views` has the call's operands, each with two last axes after those that it shares with the output."""
    rank = max(len(views[OUT].shape), 4)
    sizes = padded(views[OUT].shape, rank)
    strides = [views.get(operand, View((), ())).broadcast_strides(rank) for operand in OPERANDS]
    *batches, heads = (
        Axis((sizes[axis],) * len(OPERANDS), tuple(each[axis] for each in strides))
        for axis in range(rank - 2)
    )
    heads_k, heads_v = (padded(views[operand].shape, rank)[-3] for operand in (K, V))
    if heads.strides[K] == heads.strides[V] == 0 and K_GRAD not in views:
        # As one shared head, which a decoding kernel reads once for all query heads.
        heads_k = heads_v = 1
    shared = {K: heads_k, V: heads_v, K_GRAD: heads_k, V_GRAD: heads_v}
    heads = heads._replace(sizes=tuple(shared.get(operand, heads.size) for operand in OPERANDS))

    # Dropout follows a matrix's number within its run, and backward may meet other strides than
    # forward did. So under dropout the runs depend on the shape alone.
    if SEED not in views:
        batches = [axis for axis in batches if axis.size != 1]
        if STATS not in views:
            batches.sort(key=lambda axis: -axis.strides[OUT])
        batches = _fold(batches)
        if KEY_LENGTHS not in views and not averaged:
            batches, heads = _fold_into_heads(batches, heads)
        # The statistics and key lengths of a run are contiguous, so with those the batch is the last axis.
        if STATS not in views:
            batches.sort(key=lambda axis: axis.size)
    *outer, batch = batches or [UNIT]
    return Geometry([axis for axis in outer if axis.size != 1], batch, heads, [each[-2:] for each in strides])


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """One axis that walks both, if every tensor steps over `inner` exactly as `outer` advances."""
    strides = []
    for far, size, near in zip(outer.strides, inner.sizes, inner.strides, strict=True):
        if size != 1 and far != size * near:
            return None
        strides.append(far if size == 1 else near)
    return Axis(tuple(outer.size * size for size in inner.sizes), tuple(strides))


def _fold(batches: list[Axis]) -> list[Axis]:
    """Joins neighbours wherever they can be."""
    folded: list[Axis] = []
    for axis in batches:
        if folded and (joined := _joined(folded[-1], axis)):
            folded[-1] = joined
        else:
            folded.append(axis)
    return folded


def _fold_into_heads(batches: list[Axis], heads: Axis) -> tuple[list[Axis], Axis]:
    """Joins batch axes to the heads, until one is left or none can be."""
    left = list(batches)
    for axis in reversed(batches):
        if len(left) > 1 and (joined := _joined(axis, heads)):
            left.remove(axis)
            heads = joined
    return left, heads
