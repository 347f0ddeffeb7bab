"""FlashAttention's arguments, as those of `attention`. Both generations of its interface come here."""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch._attention import attention
from sdpa_tune.torch._cache import attention_with_cache

Window = tuple[int, int]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window_size: Window,
    softcap: float,
    **keywords: Any,
) -> Any:
    """What `attention` returns, with a contiguous output. Rows come before heads, in and out."""
    keywords |= rules(causal, window_size, softcap)
    if "page_table" in keywords:
        # Only backward can differ from run to run, and there is none.
        del keywords["deterministic"]
        return attention_with_cache(q, k, v, **keywords)
    if keywords["is_causal"] or any(
        keywords.get(it) is not None for it in ("window", "chunk", "alibi_slopes")
    ):
        keywords["causal_corner"] = "bottom_right"
    if "query_offsets" in keywords:
        return attention(q, k, v, enable_gqa=True, **keywords)
    q, k, v = _heads_first("q", q), _heads_first("k", k), _heads_first("v", v)
    results = attention(q, k, v, enable_gqa=True, heads_inside_rows=True, **keywords)
    if isinstance(results, tuple):
        return (results[0].transpose(1, 2), *results[1:])
    return results.transpose(1, 2)


def rules(causal: bool, window_size: Window, softcap: float = 0.0) -> dict[str, Any]:
    try:
        before, after = (None if keys < 0 else keys for keys in window_size)
    except (TypeError, ValueError):
        raise InvalidInputError(
            f"window_size is {window_size!r}; give (keys before, keys after), with -1 for an open side"
        ) from None
    causal = bool(causal) or after == 0
    has_window = before is not None or (after is not None and not causal)
    window = (before, 0 if causal else after) if has_window else None
    return {"is_causal": causal, "window": window, "softcap": softcap if softcap > 0 else None}


def attend_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int | None,
    cache_batch_idx: Tensor | None,
    page_table: Tensor | None,
    **keywords: Any,
) -> Any:
    """What `attention_with_cache` returns."""
    offsets = keywords.get("query_offsets")
    sequences = q.shape[0] if offsets is None else offsets.shape[0] - 1
    if isinstance(cache_seqlens, (int, torch.SymInt)):
        cache_seqlens = torch.full((sequences,), cache_seqlens, dtype=torch.int32, device=q.device)
    if cache_batch_idx is not None:
        if cache_batch_idx.shape != (sequences,):
            raise InvalidInputError(
                f"cache_batch_idx is {tuple(cache_batch_idx.shape)}; give one index for each of {sequences} "
                "sequences"
            )
        page_table = cache_batch_idx[:, None] if page_table is None else _rows_of(page_table, cache_batch_idx)
    elif page_table is None:
        # A cache may have room for more sequences than this batch has.
        k_cache, v_cache = k_cache[:sequences], v_cache[:sequences]
    return attention_with_cache(q, k_cache, v_cache, cache_seqlens, page_table=page_table, **keywords)


def _rows_of(table: Tensor, indices: Tensor) -> Tensor:
    """An index outside the table leads to pages outside the cache, and not to another sequence's."""
    inside = indices.clamp(0, table.shape[0] - 1)
    return table[inside].where((inside == indices)[:, None], -1)


def packing(
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, max_seqlen_q: Any, max_seqlen_k: Any
) -> dict[str, Any]:
    """The keywords of a packed batch."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise UnsupportedError(
            f"cu_seqlens_{'q' if cu_seqlens_q is None else 'k'} is None; pack q, k and v alike, as "
            "(tokens, heads, dim), and give the offsets of both the queries and the keys"
        )
    return {
        "query_offsets": cu_seqlens_q,
        "key_offsets": cu_seqlens_k,
        "max_query_length": max_seqlen_q,
        "max_key_length": max_seqlen_k,
    }


def unstack(name: str, stacked: Tensor, rows: tuple[str, ...]) -> tuple[Tensor, ...]:
    """A view for each letter of `name`. Backward then joins their gradients in one copy."""
    if stacked.dim() != len(rows) + 3 or stacked.shape[-3] != len(name):
        raise InvalidInputError(
            f"{name} is {tuple(stacked.shape)}; give it as ({', '.join(rows)}, {len(name)}, heads, dim)"
        )
    return stacked.unbind(-3)


def _heads_first(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InvalidInputError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if tensor.dim() != 4:
        raise InvalidInputError(f"{name} is {tuple(tensor.shape)}; give it as (batch, length, heads, dim)")
    return tensor.transpose(1, 2)
