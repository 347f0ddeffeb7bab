"""The shapes and strides of results. Sizes may be symbolic, so none is hashed."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch._operands import TABLE
from sdpa_tune.torch._options import Options

# The dimensions that each axis of the table stands for in a call.
Sizes = dict[str, tuple[int, ...]]


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "View":
        return View(tuple(tensor.shape), tensor.stride())

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "View":
        return View((), ()).dense(shape)

    @staticmethod
    def with_heads_inside_rows(shape: Sequence[int]) -> "View":
        if len(shape) < 3:
            return View.contiguous(shape)
        *outer, rows, heads, columns = View.contiguous((*shape[:-3], shape[-2], shape[-3], shape[-1])).strides
        return View(tuple(shape), (*outer, heads, rows, columns))

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)

    def dense(self, shape: Sequence[int]) -> "View":
        """Dense strides, with the axes in this view's order. One that it broadcasts keeps its place."""
        model = self.broadcast_strides(len(shape))
        placed = [axis for axis, stride in enumerate(model) if stride != 0]
        moving = iter(sorted(placed, key=lambda axis: -model[axis]))
        order = [next(moving) if axis in placed else axis for axis in range(len(shape))]
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = step
            step = step * max(shape[axis], 1)
        return View(tuple(shape), tuple(strides))


def padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def output_shape(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> tuple[int, ...]:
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
    for axis, sizes in enumerate(zip(*(padded(shape, rank)[:-2] for shape in (q, k, v)), strict=True)):
        if axis == rank - 3 and enable_gqa:
            if any((sizes[0] % shared if shared != 0 else sizes[0]) != 0 for shared in sizes[1:]):
                raise refusal(f"the head counts of key and value must divide query's {sizes[0]}")
            leading.append(sizes[0])
            continue
        real = [size for size in sizes if size != 1] or [1]
        if any(size != real[0] for size in real):
            hint = "; pass enable_gqa=True for grouped heads" if axis == rank - 3 else ""
            raise refusal(f"the sizes {sizes} of dimension {axis - rank} do not broadcast{hint}")
        leading.append(real[0])
    return (*leading, q[-2], v[-1])


def axis_sizes(q: Sequence[int], k: Sequence[int], v: Sequence[int], options: Options) -> Sizes:
    """The batch has any number of dimensions. A call on matrices has none for the heads either."""
    out = output_shape(q, k, v, options.enable_gqa)
    return {
        "Batch": out[:-3],
        "Sequences": out[:-3] if options.sequences is None else (*out[:-3], options.sequences),
        "Offsets": (*out[:-3], (options.sequences or 0) + 1),
        "Heads": out[-3:-2],
        "KeyHeads": padded(k, len(out))[-3:-2],
        "ValueHeads": padded(v, len(out))[-3:-2],
        "WeightHeads": () if options.weights == "averaged" else out[-3:-2],
        "Queries": (q[-2],),
        "Keys": (k[-2],),
        "Pages": out[:-3],
        "PageKeys": (k[-2],),
        "Dim": (q[-1],),
        "ValueDim": (v[-1],),
        "Two": (2,),
    }


def shape_of(name: str, sizes: Sizes) -> tuple[int, ...]:
    """A tensor with no batch axis is one for all of the last batch dimension. `vmap` adds earlier ones."""
    batch = sizes["Batch"]
    shape = () if TABLE[name].has_batch or not batch else (*batch[:-1], 1)
    for axis in TABLE[name].axes:
        shape += sizes[axis]
    return shape


def seed_shape(query: Tensor, key: Tensor, value: Tensor, has_sinks: bool) -> tuple[int, ...]:
    """A seed and an offset for each run, so that forward and backward number their matrices alike.

    A run takes three batch dimensions whatever their strides, or one if the others may have their own sinks.
    """
    rank, shared = max(query.dim(), key.dim(), value.dim()), 1 if has_sinks else 3
    if rank <= 3 + shared:
        return (2,)
    q, k, v = (padded(tensor.shape, rank) for tensor in (query, key, value))
    return (*[max(q[axis], k[axis], v[axis]) for axis in range(rank - 3 - shared)], *[1] * shared, 2)


def check_broadcasts(name: str, shape: Sequence[int], whole: str, full: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    if len(shape) > len(full) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise InvalidInputError(
            f"{name} is {tuple(shape)}, which does not broadcast to {whole}, {tuple(full)}"
        )
