"""Fits tensors of any rank and strides to the kernels' (batch, head, row, column), without copying."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from torch import Tensor

from sdpa_tune._errors import InvalidInputError

# Wherever there are five of something, they are in this order.
Q, K, V, OUT, MASK = range(5)


class Axis(NamedTuple):
    """An axis before the rows. Only on the head axis can K and V be shorter than the rest."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.sizes[OUT]


UNIT = Axis((1,) * 5, (0,) * 5)


class Geometry(NamedTuple):
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    # Axes that no strides can fold into the batch. Each of their indices is a call.
    outer: list[Axis]
    batch: Axis
    heads: Axis
    # Of rows and of columns, for each of the five.
    matrix_strides: list[tuple[int, ...]]

    def strides(self, operand: int) -> tuple[int, ...]:
        return (self.batch.strides[operand], self.heads.strides[operand], *self.matrix_strides[operand])

    def offsets(self) -> Iterator[list[int]]:
        """Where each call starts in the five, in elements."""
        for indices in product(*(range(axis.size) for axis in self.outer)):
            steps = list(zip(indices, self.outer, strict=True))
            yield [sum(index * axis.strides[operand] for index, axis in steps) for operand in range(5)]


def geometry(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> Geometry:
    out_shape = _output_shape(query.shape, key.shape, value.shape, enable_gqa)
    if mask is not None:
        _check_mask(mask.shape, (*out_shape[:-1], key.shape[-2]))
    rank = max(len(out_shape), 3)
    q, k, v, m = (_broadcast_strides(tensor, rank) for tensor in (query, key, value, mask))
    sizes = _padded(out_shape, rank)
    out = _strides_in_order_of(q, sizes)
    strides = (q, k, v, out, m)

    *batches, heads = (
        Axis((sizes[axis],) * 5, tuple(each[axis] for each in strides)) for axis in range(rank - 2)
    )
    heads_k, heads_v = (_padded(tensor.shape, rank)[-3] for tensor in (key, value))
    if heads.strides[K] == heads.strides[V] == 0:
        # As one shared head, which a decoding kernel reads once for all query heads.
        heads_k = heads_v = 1
    elif not enable_gqa:
        heads_k = heads_v = heads.size
    heads = heads._replace(sizes=(heads.size, heads_k, heads_v, heads.size, heads.size))

    batches, heads = _fold([axis for axis in batches if axis.size != 1], heads)
    *outer, batch = sorted(batches, key=lambda axis: axis.size) or [UNIT]
    return Geometry(out_shape, out[-len(out_shape) :], outer, batch, heads, [each[-2:] for each in strides])


def _output_shape(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> tuple[int, ...]:
    def refusal(fault: str) -> InvalidInputError:
        return InvalidInputError(f"query is {tuple(q)}, key is {tuple(k)} and value is {tuple(v)}: {fault}")

    if min(len(q), len(k), len(v)) < 2:
        raise refusal("each needs at least 2 dimensions, (..., length, head dim)")
    if q[-1] != k[-1]:
        raise refusal(f"the head dims of query and key differ, {q[-1]} and {k[-1]}")
    if k[-2] != v[-2]:
        raise refusal(f"the lengths of key and value differ, {k[-2]} and {v[-2]}")
    rank = max(len(q), len(k), len(v))
    leading = []
    for axis, sizes in enumerate(zip(*(_padded(shape, rank)[:-2] for shape in (q, k, v)), strict=True)):
        if axis == rank - 3 and enable_gqa:
            if any(sizes[0] % shared if shared else sizes[0] for shared in sizes[1:]):
                raise refusal(f"the head counts of key and value must divide query's {sizes[0]}")
            leading.append(sizes[0])
            continue
        real = set(sizes) - {1}
        if len(real) > 1:
            hint = "; pass enable_gqa=True for grouped heads" if axis == rank - 3 else ""
            raise refusal(f"the sizes {sizes} of dimension {axis - rank} do not broadcast{hint}")
        leading.append(real.pop() if real else 1)
    return (*leading, q[-2], v[-1])


def _check_mask(shape: Sequence[int], scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise InvalidInputError(
            f"attn_mask is {tuple(shape)}, which does not broadcast to the scores, {scores}"
        )


def _padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _broadcast_strides(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    if tensor is None:
        return (0,) * rank
    own = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


def _strides_in_order_of(model: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Dense strides, with the axes ordered as in `model`. One with stride 0 there keeps its place."""
    moving = iter(
        sorted((axis for axis, stride in enumerate(model) if stride), key=lambda axis: -model[axis])
    )
    order = [next(moving) if stride else axis for axis, stride in enumerate(model)]
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return tuple(strides)


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """One axis that walks both, if every tensor steps over `inner` exactly as `outer` advances."""
    strides = []
    for far, size, near in zip(outer.strides, inner.sizes, inner.strides, strict=True):
        if size != 1 and far != size * near:
            return None
        strides.append(far if size == 1 else near)
    return Axis(tuple(outer.size * size for size in inner.sizes), tuple(strides))


def _fold(batches: list[Axis], heads: Axis) -> tuple[list[Axis], Axis]:
    """Joins batch axes to each other, and then to the heads, until at most one is left or none can."""
    folded: list[Axis] = []
    for axis in sorted(batches, key=lambda axis: -axis.strides[OUT]):
        if folded and (joined := _joined(folded[-1], axis)):
            folded[-1] = joined
        else:
            folded.append(axis)
    for axis in folded[::-1]:
        if len(folded) > 1 and (joined := _joined(axis, heads)):
            folded.remove(axis)
            heads = joined
    return folded, heads
