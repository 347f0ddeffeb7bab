"""Packed batches, and plain attention on each of their sequences alone."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from sdpa_tune.torch import attention
from support import DEVICE, FP32, as_tuple, assert_near, normal, plain

# With sequences that have no queries, no keys, neither, and one token.
QUERIES, KEYS = (5, 0, 19, 1, 0, 3, 9), (7, 4, 19, 1, 0, 0, 4)
HEADS = 2


def ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(lengths: Sequence[int]) -> Tensor:
    return ints([0, *accumulate(lengths)])


def packed(
    queries: Sequence[int] = QUERIES,
    keys: Sequence[int] = KEYS,
    dtype: torch.dtype = FP32,
    heads: tuple[int, int] = (HEADS, HEADS),
    dim: int = 16,
) -> tuple[list[Tensor], dict[str, Any]]:
    """Q, K and V, and the keywords that pack them."""
    shapes = [(sum(queries), heads[0]), (sum(keys), heads[1]), (sum(keys), heads[1])]
    tensors = [normal(*shape, dim, dtype=dtype).requires_grad_() for shape in shapes]
    return tensors, {"query_offsets": offsets(queries), "key_offsets": offsets(keys)}


def spans(starts: Tensor, used: Tensor | None) -> list[slice]:
    pairs = list(pairwise(starts.tolist()))
    counts = [end - start for start, end in pairs] if used is None else used.tolist()
    return [slice(start, min(start + count, end)) for (start, end), count in zip(pairs, counts, strict=True)]


def each_alone(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    query_offsets: Tensor,
    key_offsets: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    max_query_length: int | None = None,
    max_key_length: int | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """What `attention` returns."""
    out = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=dtype)
    lse = q.new_full((q.shape[1], q.shape[0]), -torch.inf, dtype=dtype)
    key_spans = spans(query_offsets if key_offsets is None else key_offsets, key_lengths)
    for index, (rows, keys) in enumerate(zip(spans(query_offsets, query_lengths), key_spans, strict=True)):
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes.expand(len(key_spans), -1)[index]
        alone = [it.transpose(0, 1) for it in (q[rows], k[keys], v[keys])]
        own_out, lse[:, rows] = plain(dtype, *alone, return_lse=True, **options)
        out[rows] = own_out.transpose(0, 1)
    return (out, lse) if return_lse else out


def with_gradients(results: Any, leaves: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor]:
    results = as_tuple(results)
    given = [grad.to(it.dtype) for it, grad in zip(results, upstream, strict=False)]
    return [*results, *torch.autograd.grad(results[: len(given)], leaves, given)]


def assert_as_alone(
    got: Sequence[Tensor], tensors: Sequence[Tensor], upstream: Sequence[Tensor], **options: Any
) -> None:
    """Holds results and gradients, as `with_gradients` lists them, to the error rule."""

    def reference(dtype: torch.dtype) -> list[Tensor]:
        leaves = [it.detach().to(dtype).requires_grad_() for it in tensors]
        sinks = {"sinks": leaves[3]} if len(leaves) > 3 else {}
        return with_gradients(each_alone(dtype, *leaves[:3], **options | sinks), leaves, upstream)

    exact, rounded = reference(torch.float64), reference(tensors[0].dtype)
    count = len(got) - len(tensors)
    largest = max(it.abs().max().item() for it in exact[count:])
    for index, trio in enumerate(zip(got, exact, rounded, strict=True)):
        # A failure shows this.
        print("checking", f"result {index}" if index < count else f"gradient {index - count}")
        unseen = trio[1].isneginf()
        assert torch.equal(trio[0].isneginf(), unseen)
        assert_near(*(it.masked_fill(unseen, 0) for it in trio), largest if index >= count else None)


def check_packed(
    tensors: Sequence[Tensor], call: Callable[..., Any] = attention, **options: Any
) -> list[Tensor]:
    """Trains on a packed batch, checks all that comes of it, and returns that."""
    results = as_tuple(call(*tensors, **options))
    leaves = [*tensors, options["sinks"]] if "sinks" in options else tensors
    upstream = [normal(*it.shape, dtype=it.dtype) for it in results]
    got = with_gradients(results, leaves, upstream)
    assert_as_alone(got, leaves, upstream, **options)
    return got
