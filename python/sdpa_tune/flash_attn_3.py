"""FlashAttention-3's `flash_attn_interface`, on our kernels. Importing this touches no GPU."""

import operator
from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import make_schedule, merge_attention
from sdpa_tune.torch._checks import FP8
from sdpa_tune.torch._flash import Window, attend, attend_with_cache, packing, rules, unstack

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on tensors of (batch, length, heads, dim). Consecutive heads of `q` may share one of `k`.

    `num_splits`, `pack_gqa` and `sm_margin` are hints for FlashAttention's speed, and change nothing here.

    Args:
        causal: the last query is aligned with the last key, as it is for a window and for chunks.
        k_descale: (batch, heads of `k`). `k` and `v` may be float8 under a 16-bit `q`, and stand for their
            elements times this and `v_descale`. Such a call has no gradients.
        q_descale: of that shape too, where all three are `float8_e4m3fn`. The output is then bfloat16.
        window_size: how many keys a query sees before and after its own. -1 leaves a side open.
        attention_chunk: if above 0, a query sees only the chunk of this many keys that its own is in.
        softcap: if above 0, each scaled score `s` becomes `softcap * tanh(s / softcap)`.
        deterministic: backward repeats its bits.

    Returns:
        The output, contiguous. With `return_attn_probs`, also the log-sum-exp, (batch, heads, queries). It
        is `-inf` if a row sees no key, and passes no gradient on.

    Raises:
        UnsupportedError: for `qv`.
    """
    descales = (q_descale, k_descale, v_descale)
    shared = (softmax_scale, causal, descales, window_size, attention_chunk, softcap, deterministic)
    return _attend(q, k, v, qv, *shared, return_attn_probs, {})


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, where `qkv` is (batch, length, 3, heads, dim).

    For grouped heads it is (batch, length, heads, dim): `num_heads_q` of queries, then those of the keys,
    and as many of the values.
    """
    if qkv.dim() != 4:
        q, k, v = unstack("qkv", qkv, ("batch", "length"))
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise InvalidInputError(
            f"qkv is {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; give the number of query heads, "
            "which must leave as many heads for the keys as for the values"
        )
    else:
        heads_kv = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split_with_sizes([num_heads_q, heads_kv, heads_kv], 2)
    descales = (q_descale, k_descale, v_descale)
    shared = (softmax_scale, causal, descales, window_size, attention_chunk, softcap, deterministic)
    return _attend(q, k, v, None, *shared, return_attn_probs, {})


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on a packed batch, of (tokens, heads, dim). The log-sum-exp is (heads, tokens).

    Args:
        cu_seqlens_q: the first query of each sequence, and then the end of the last, on the device of `q`.
            With neither this, `cu_seqlens_k` nor `seqused_q`, the tensors are those of `flash_attn_func`.
        max_seqlen_q: no sequence has more queries, or else all results are NaN. It may be far too large.
        seqused_q: how many of its queries each sequence uses. The other rows of the output are zeros.
        seqused_k: the same for its keys.
    """
    lengths: dict[str, Any] = {"key_lengths": seqused_k}
    if cu_seqlens_q is not None or cu_seqlens_k is not None or seqused_q is not None:
        lengths.update(packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
        lengths["query_lengths"] = seqused_q
    descales = (q_descale, k_descale, v_descale)
    shared = (softmax_scale, causal, descales, window_size, attention_chunk, softcap, deterministic)
    return _attend(q, k, v, qv, *shared, return_attn_probs, lengths)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`flash_attn_func` on a cache, to which `k` and `v` are appended first. It has no gradients.

    It is `sdpa_tune.torch.attention_with_cache`, which has the details.

    Args:
        k_cache: (batch, length, heads, dim), or with a `page_table` (pages, any page size, heads, dim).
        qv: the scores also have its product with the values, as in latent attention (MLA).
        cache_seqlens: how many keys each sequence has before the call. It is left as it is.
        cache_batch_idx: each sequence's entry of the cache, or its row of the table.
        cache_leftpad: where each sequence's keys start.
        cu_seqlens_q: `q` is packed, as (tokens, heads, dim). So are `k` and `v`, with `cu_seqlens_k_new`.
        scheduler_metadata: from `get_scheduler_metadata`.
    """
    return attend_with_cache(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        cache_batch_idx,
        page_table,
        query_latent=qv,
        query_offsets=cu_seqlens_q,
        max_query_length=max_seqlen_q,
        new_key=k,
        new_value=v,
        # Engines pass these also where they append nothing.
        new_offsets=None if k is None else cu_seqlens_k_new,
        rotary_positions=None if rotary_cos is None else rotary_seqlens,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        key_starts=cache_leftpad,
        schedule=scheduler_metadata,
        scale=softmax_scale,
        chunk=attention_chunk if attention_chunk > 0 else None,
        return_lse=return_softmax_lse,
        **rules(causal, window_size, softcap),
        **_scales(q, k_cache, q_descale, k_descale, v_descale),
    )


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """`sdpa_tune.torch.make_schedule`. A schedule serves any head dims, dtype, pages and new keys.

    With no `cu_seqlens_q`, `max_seqlen_q` must be exactly the queries of each sequence.
    """
    if isinstance(cache_seqlens, Tensor) and cache_seqlens.shape != (batch_size,):
        raise InvalidInputError(
            f"cache_seqlens is {tuple(cache_seqlens.shape)} and batch_size is {batch_size}; make them agree"
        )
    window = (attention_chunk - 1, 0) if attention_chunk > 0 else rules(causal, window_size)["window"]
    sizes = (num_heads_q, num_heads_kv, operator.index(max_seqlen_q))
    return make_schedule(
        cache_seqlens, *sizes, query_offsets=cu_seqlens_q, key_starts=cache_leftpad, window=window
    )


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`sdpa_tune.torch.merge_attention`, on outputs of (parts, batch, length, heads, dim).

    Returns:
        The output, in `out` if that is given, and its log-sum-exp, (batch, length, heads).
    """
    merged, lse = merge_attention(out_partial, lse_partial, out_dtype if out is None else out.dtype)
    if out is not None and (out.shape != merged.shape or out_dtype not in (None, out.dtype)):
        raise InvalidInputError(
            f"out is {out.dtype} of {tuple(out.shape)}; give it as {tuple(merged.shape)}, in any out_dtype"
        )
    return merged if out is None else out.copy_(merged), lse


def _scales(
    q: Tensor, k: Tensor, q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None
) -> dict[str, Any]:
    given = {"q_scale": q_descale, "k_scale": k_descale, "v_scale": v_descale}
    if q_descale is not None and not (isinstance(q, Tensor) and q.dtype in FP8):
        raise InvalidInputError("q_descale is for a float8 q; leave it out for others")
    if isinstance(k, Tensor) and k.dtype in FP8:
        return {name: 1.0 if it is None else it for name, it in given.items()}
    if k_descale is not None or v_descale is not None:
        raise InvalidInputError("k_descale and v_descale are for float8 k and v; leave them out for others")
    return {}


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    scale: float | None,
    causal: bool,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    window: Window,
    chunk: int,
    softcap: float,
    deterministic: bool,
    returns_lse: bool,
    keywords: dict[str, Any],
) -> Any:
    if qv is not None:
        raise UnsupportedError(
            "qv is served only by flash_attn_with_kvcache; here, pass cat([q, qv], -1) as q, and "
            "cat([k, v], -1) as k"
        )
    if scales := _scales(q, k, *descales):
        keywords |= scales | {"allow_lowp_kv": True}
    if chunk > 0:
        keywords["chunk"] = chunk
    results = attend(
        q,
        k,
        v,
        causal,
        window,
        softcap,
        scale=scale,
        deterministic=deterministic,
        return_lse=returns_lse,
        **keywords,
    )
    return (results[0], results[1].detach()) if returns_lse else results
