"""FlashAttention-2's `flash_attn`, on our kernels. Importing this touches no GPU."""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch._flash import Window, attend, attend_with_cache, packing, rules, unstack

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_FIXED, _PACKED = ("batch", "length"), ("tokens",)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on tensors of (batch, length, heads, dim). Consecutive heads of `q` may share one of `k`.

    Args:
        causal: the last query is aligned with the last key, as it is for a window and for ALiBi.
        window_size: how many keys a query sees before and after its own. -1 leaves a side open.
        softcap: if above 0, each scaled score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: (heads,) or (batch, heads).
        deterministic: backward repeats its bits.

    Returns:
        The output, contiguous. With `return_attn_probs`, also two tensors that pass no gradient on. One is
        the log-sum-exp, (batch, heads, queries), which is `+inf` if a row sees no key. The other is empty
        unless there is dropout. Then it has the softmax, (batch, heads, queries, keys), negated where a
        weight was dropped.
    """
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, *shared, return_attn_probs, {})


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, where `kv` is (batch, length, 2, heads, dim)."""
    k, v = unstack("kv", kv, _FIXED)
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, *shared, return_attn_probs, {})


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, where `qkv` is (batch, length, 3, heads, dim)."""
    q, k, v = unstack("qkv", qkv, _FIXED)
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, *shared, return_attn_probs, {})


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on a packed batch, of (tokens, heads, dim). The log-sum-exp is (heads, tokens).

    Args:
        cu_seqlens_q: the first query of each sequence, and then the end of the last, on the device of `q`.
        max_seqlen_q: no sequence has more queries, or else all results are NaN. It may be far too large.
        block_table: `k` and `v` are the pages of `flash_attn_with_kvcache`. Such a call has no gradients.

    Raises:
        UnsupportedError: for `return_attn_probs` together with dropout.
    """
    packed = packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        packed |= {"page_table": block_table, "key_lengths": packed.pop("key_offsets").diff()}
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, *shared, return_attn_probs, packed)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, where `kv` is (tokens, 2, heads, dim)."""
    k, v = unstack("kv", kv, _PACKED)
    packed = packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, *shared, return_attn_probs, packed)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, where `qkv` is (tokens, 3, heads, dim)."""
    q, k, v = unstack("qkv", qkv, _PACKED)
    packed = packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    shared = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, *shared, return_attn_probs, packed)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`flash_attn_func` on a cache, to which `k` and `v` are appended first. It has no gradients.

    It is `sdpa_tune.torch.attention_with_cache`, which has the details. `num_splits` changes nothing here.

    Args:
        k_cache: (batch, length, heads, dim), or with a `block_table` (pages, any page size, heads, dim).
        cache_seqlens: how many keys each sequence has before the call. It is left as it is.
        cache_batch_idx: each sequence's entry of the cache.
        cache_leftpad: where each sequence's keys start.
    """
    results = attend_with_cache(
        *(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table),
        new_key=k,
        new_value=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        key_starts=cache_leftpad,
        scale=softmax_scale,
        alibi_slopes=alibi_slopes,
        return_lse=return_softmax_lse,
        **rules(causal, window_size, softcap),
    )
    return (results[0], _infinite_if_empty(results[1])) if return_softmax_lse else results


def _infinite_if_empty(lse: Tensor) -> Tensor:
    return lse.detach().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    slopes: Tensor | None,
    deterministic: bool,
    returns_more: bool,
    packed: dict[str, Any],
) -> Any:
    def call(**more: Any) -> Any:
        return attend(q, k, v, causal, window, softcap, scale=scale, alibi_slopes=slopes, **packed, **more)

    if not returns_more:
        return call(dropout_p=dropout, deterministic=deterministic)
    if dropout == 0:
        out, lse = call(deterministic=deterministic, return_lse=True)
        signed = out.new_empty(0)
    elif packed:
        raise UnsupportedError(
            "return_attn_probs with dropout asks for the weights, which a packed batch does not return; "
            "for the log-sum-exp alone, call sdpa_tune.torch.attention with return_lse=True"
        )
    else:
        out, lse, kept = call(
            dropout_p=dropout, deterministic=deterministic, return_lse=True, return_weights="per_head"
        )
        with torch.no_grad():
            _, softmax = call(return_weights="per_head")
            signed = softmax.where(kept != 0, -softmax)
    return out, _infinite_if_empty(lse), signed
