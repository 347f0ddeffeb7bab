"""FlashAttention's arguments, as those of `attention`. Both generations of its interface come here."""

from typing import Any

from torch import Tensor

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch._attention import attention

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
    try:
        before, after = (None if keys < 0 else keys for keys in window_size)
    except (TypeError, ValueError):
        raise InvalidInputError(
            f"window_size is {window_size!r}; give (keys before, keys after), with -1 for an open side"
        ) from None
    causal = bool(causal) or after == 0
    if before is not None or (after is not None and not causal):
        keywords["window"] = (before, after)
    if causal or any(keywords.get(it) is not None for it in ("window", "chunk", "alibi_slopes")):
        keywords["causal_corner"] = "bottom_right"
    if softcap > 0:
        keywords["softcap"] = softcap
    if "query_offsets" in keywords:
        return attention(q, k, v, is_causal=causal, enable_gqa=True, **keywords)
    q, k, v = _heads_first("q", q), _heads_first("k", k), _heads_first("v", v)
    results = attention(q, k, v, is_causal=causal, enable_gqa=True, heads_inside_rows=True, **keywords)
    if isinstance(results, tuple):
        return (results[0].transpose(1, 2), *results[1:])
    return results.transpose(1, 2)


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
