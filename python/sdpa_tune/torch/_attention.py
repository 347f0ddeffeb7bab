"""`scaled_dot_product_attention` and `attention`."""

from typing import Any, Literal, TypedDict, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _checks, _family, _packed
from sdpa_tune.torch._arguments import read_chunk, read_scale, read_window
from sdpa_tune.torch._attend import attend, attend_again, autocast, check_dropout, corner_of_bias
from sdpa_tune.torch._internals import attention_function, is_context_parallel
from sdpa_tune.torch._operands import E4M3, Inputs
from sdpa_tune.torch._options import HEADS_INSIDE_ROWS, Options, asked_for
from sdpa_tune.torch._prepared_mask import PreparedMask
from sdpa_tune.torch._stats import CONTEXT_PARALLEL, hand_over, is_handing_over, is_passing_down

Corner = Literal["top_left", "bottom_right"]
WeightsKind = Literal["per_head", "averaged"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, as in `torch.nn.functional`.

    It runs on the current stream and copies no Q, K or V, whatever the strides. The output's axes lie
    in memory in the order of the query's. A row that sees no key is zeros, and `is_causal` and
    `attn_mask` may be given together. The first call of a kind compiles a kernel, in seconds.

    What we do not serve, such as CPU tensors, float64 and tensor subclasses, goes to PyTorch: see
    `stats`. So does a call inside `context_parallel`, which PyTorch's ring then spreads over the ranks.
    Under `patch`, the ring's steps, DTensors and jagged tensors come back to our kernels.

    Raises:
        InvalidInputError: for arguments that contradict each other. It is a `ValueError` and a
            `RuntimeError`.
        UnsupportedError: for a call that would go to PyTorch under `SDPA_TUNE_STRICT=1`, and inside
            `context_parallel` for a causal rule that is not `is_causal` alone.
        torch.OutOfMemoryError: if the output or the workspace does not fit.
    """
    mask, summary, causal = _read_mask(attn_mask, is_causal, "top_left")
    scale = None if scale is None else float(scale)
    given = (causal, scale, float(dropout_p), bool(enable_gqa), _family.forced)
    if F.scaled_dot_product_attention is not attention_function and is_context_parallel():
        return _by_ring(query, key, value, mask, Options(*given))
    if results := attend_again((query, key, value, mask, summary), given):
        return results[0]
    options = Options(*given)
    reason = _checks.obstacle(query, key, value, mask)
    if reason is None:
        return attend(query, key, value, mask, options, summary, given)[0]
    return _by_pytorch(reason, query, key, value, mask, options)


class _Keywords(TypedDict, total=False):
    scale: float | None
    enable_gqa: bool
    causal_corner: Corner
    window: tuple[int | None, int | None] | None
    chunk: int | None
    key_lengths: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    query_lengths: Tensor | None
    max_query_length: int | None
    max_key_length: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    allow_lowp_kv: bool
    allow_fp8: bool
    q_scale: float | Tensor
    k_scale: float | Tensor
    v_scale: float | Tensor
    deterministic: bool
    heads_inside_rows: bool


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: bool = False,
    return_weights: WeightsKind | None = None,
    return_max_scores: bool = False,
    **keywords: Unpack[_Keywords],
) -> Any: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_corner: Corner = "top_left",
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    query_lengths: Tensor | None = None,
    max_query_length: int | None = None,
    max_key_length: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    allow_lowp_kv: bool = False,
    allow_fp8: bool = False,
    q_scale: float | Tensor = 1.0,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    deterministic: bool = False,
    heads_inside_rows: bool = False,
    return_lse: bool = False,
    return_weights: WeightsKind | None = None,
    return_max_scores: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`scaled_dot_product_attention`, with all else that the kernels can do. It never goes to PyTorch.

    Args:
        causal_corner: where the diagonal of `is_causal`, `window`, `chunk` and ALiBi starts. From
            `"bottom_right"`, the last query is aligned with the last key, as when queries continue a cache.
        window: how many keys before and after its diagonal a query sees, besides the one on it. `None`
            leaves a side open. With `is_causal`, it sees none after.
        chunk: cuts the keys into chunks of this many. A query sees only the one that its diagonal is in.
        key_lengths: how many keys each batch entry has: int32 or int64 on the query's device, with the
            dimensions before the heads. Keys and values past that may hold anything.
        query_offsets: makes this a packed batch, whose `query`, `key`, `value` and output are (tokens, heads,
            dim). Sequence `i` has the queries from `query_offsets[i]` up to `query_offsets[i + 1]`. They are
            int32 or int64 on the query's device, and are read only there. The log-sum-exp is (heads, tokens),
            and what other calls have for each batch entry, this has for each sequence. Rows that no sequence
            has are zeros. If offsets fall or leave the tensors, all results are NaN.
        key_offsets: the same for keys and values. The default is `query_offsets`.
        query_lengths: how many of its queries each sequence of a packed batch uses, as `key_lengths` says of
            its keys.
        max_query_length: no sequence of a packed batch is longer, or else all results are NaN. It helps to
            choose the kernel, and may be far too large or left out.
        max_key_length: the same for keys. With no `key_offsets`, the default is `max_query_length`.
        softcap: replaces each scaled score `s` by `softcap * tanh(s / softcap)`, before the mask.
        alibi_slopes: (heads,), or with batch dimensions before that. Each score falls by its head's slope
            times the distance of its key from the query's diagonal, after the softcap. They get no gradient.
        sinks: a score for each head, which joins each row's softmax and has no value. It is neither scaled
            nor capped, counts in the log-sum-exp, and has a gradient.
        allow_lowp_kv: `key` and `value` may be float8 under a 16-bit `query`, and stand for their elements
            times `k_scale` and `v_scale`. Each is a number, or a tensor on the query's device that
            broadcasts to (..., that input's heads), which a CUDA graph reads anew in each replay. Such a call
            has no gradients.
        q_scale: `query`, `key` and `value` may also all be `float8_e4m3fn`, with no `allow_lowp_kv`. The
            query's scale is like the key's, with the key's heads. The output is bfloat16, and about 3% from
            the exact one.
        allow_fp8: a 16-bit call that needs no gradients may be rounded to float8 on the way in, where that is
            faster. Its output is then some percent from the exact one.
        deterministic: backward repeats its bits, as it does for all calls under
            `torch.use_deterministic_algorithms(True)`.
        heads_inside_rows: the output lies in memory as (..., length, heads, dim), whatever the query's
            order, so that its `transpose(-3, -2)` is contiguous. That of a packed batch is always contiguous.
        return_lse: also returns each row's log-sum-exp, in float32. It is `-inf` if the row sees no key.
        return_weights: also returns the weights, after dropout: `"per_head"`, or `"averaged"` over the
            heads, without that dimension.
        return_max_scores: also returns the largest score of each batch entry and head, in float32, with any
            bias and no sink. It is `-inf` if all keys are hidden.

    Returns:
        The output. If more is asked for, a tuple of the output, the log-sum-exp, the weights and the
        largest scores, less what is not. Gradients flow through the first three.

    Raises:
        UnsupportedError: also for what `scaled_dot_product_attention` hands over to PyTorch.
    """
    if F.scaled_dot_product_attention is not attention_function and is_context_parallel():
        raise UnsupportedError(
            f"{CONTEXT_PARALLEL}, where attention() would see only this rank's keys; call "
            "scaled_dot_product_attention, which takes PyTorch's ring. That has no window, key lengths, "
            "softcap, log-sum-exp or weights"
        )
    if causal_corner not in ("top_left", "bottom_right"):
        raise InvalidInputError(f"causal_corner is {causal_corner!r}; give 'top_left' or 'bottom_right'")
    diagonal = None if is_causal or causal_corner == "top_left" else causal_corner
    if diagonal and window is None and chunk is None and alibi_slopes is None:
        raise InvalidInputError(
            f"causal_corner is {causal_corner!r}, which needs is_causal=True, a window, a chunk or ALiBi"
        )
    if return_weights not in (None, "per_head", "averaged"):
        raise InvalidInputError(f"return_weights is {return_weights!r}; give 'per_head', 'averaged' or None")
    is_packed = query_offsets is not None
    mask, summary, causal = _read_mask(
        attn_mask, is_causal, causal_corner, bool(diagonal) or key_lengths is not None or is_packed
    )
    # By their names in the table of tensors.
    others = {"key_lengths": key_lengths, "alibi_slopes": alibi_slopes, "sinks": sinks}
    if is_packed:
        if mask is not None or return_weights is not None:
            raise UnsupportedError(
                "a packed batch takes no attn_mask and returns no weights; for those, pad it and give "
                "key_lengths"
            )
        if key_offsets is None:
            key_offsets = query_offsets
            max_key_length = max_query_length if max_key_length is None else max_key_length
        others |= {"query_offsets": query_offsets, "key_offsets": key_offsets, "query_lengths": query_lengths}
    elif not (key_offsets is query_lengths is None and max_query_length is max_key_length is None):
        raise InvalidInputError(
            "key_offsets, query_lengths, max_query_length and max_key_length are for a packed batch; "
            "give query_offsets too"
        )
    q_scale, others["q_scales"] = read_scale(q_scale, query)
    k_scale, others["k_scales"] = read_scale(k_scale, query)
    v_scale, others["v_scales"] = read_scale(v_scale, query)
    reason = _checks.obstacle(query, key, value, mask)
    for name, tensor in others.items():
        if reason is None and tensor is not None:
            reason = _checks.form_obstacle(name, tensor)
    if reason is not None:
        raise UnsupportedError(
            f"a tensor is {reason}; scaled_dot_product_attention hands such calls to PyTorch"
        )
    sequences = None
    if is_packed:
        sequences = _packed.count_sequences(query, key, value, query_offsets, key_offsets)
        if key_offsets is query_offsets and key_offsets is not None:
            # A call is recalled quickly only if its tensors are distinct objects.
            others["key_offsets"] = key_offsets.detach()
        query, key, value = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
    options = Options(
        causal=causal,
        scale=None if scale is None else float(scale),
        dropout=float(dropout_p),
        enable_gqa=bool(enable_gqa),
        family=_family.forced,
        allow_lowp_kv=bool(allow_lowp_kv) or query.dtype == E4M3,
        allow_fp8=bool(allow_fp8),
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        diagonal=diagonal,
        window=None if window is None else read_window(window),
        chunk=None if chunk is None else read_chunk(chunk),
        softcap=None if softcap is None else float(softcap),
        sequences=sequences,
        max_len_q=_packed.read_length("query", max_query_length) if is_packed else None,
        max_len_k=_packed.read_length("key", max_key_length) if is_packed else None,
        deterministic=bool(deterministic),
        layout=HEADS_INSIDE_ROWS if is_packed or heads_inside_rows else None,
        lse=bool(return_lse),
        weights=return_weights,
        max_scores=bool(return_max_scores),
    )
    results = attend(query, key, value, mask, options, summary, None, **others)
    if is_packed:
        results = (results[0].transpose(0, 1), *results[1:])
    count = 1 if len(results) == 1 else len(asked_for(options))
    return results[:count] if count > 1 else results[0]


def _read_mask(
    mask: Any, is_causal: bool, corner: str, keeps_corner: bool = False
) -> tuple[Tensor | None, Tensor | None, str | None]:
    """The mask tensor, its summary and the causal corner."""
    causal = corner if is_causal else None
    if mask is None or type(mask) is Tensor:
        return mask, None, causal
    summary = None
    if type(mask) is PreparedMask:
        mask, summary = mask._open()
    implied = corner_of_bias(mask, is_causal, keeps_corner)
    return (mask, summary, causal) if implied is None else (None, None, implied)


def _by_pytorch(
    reason: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    """The result, and where possible the refusals, that a call on our kernels would give."""
    check_dropout(options.dropout)
    if not any(_checks.form_obstacle("", it) for it in (query, key, value, mask) if it is not None):
        query, key, value, mask = autocast(query, key, value, mask)
        _checks.check_call(Inputs(query, key, value, mask), options)
    is_causal = options.causal == "top_left" and mask is None
    if options.causal is not None and not is_causal:
        len_q, len_k = query.shape[-2], key.shape[-2]
        seen = torch.ones(len_q, len_k, dtype=torch.bool, device=query.device)
        seen = seen.tril(0 if options.causal == "top_left" else len_k - len_q)
        mask = (
            seen
            if mask is None
            else torch.where(seen, mask, False if mask.dtype == torch.bool else -torch.inf)
        )
    return _hand_over(f"a tensor is {reason}", query, key, value, mask, is_causal, options)


def _by_ring(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """These are one rank's shards, so a mask that we made from their shapes would be wrong."""
    if options.causal == "bottom_right" or (options.causal and mask is not None):
        raise UnsupportedError(
            f"{CONTEXT_PARALLEL}, whose ring takes neither causal_lower_right nor is_causal with a mask; "
            "give is_causal alone"
        )
    return _hand_over(CONTEXT_PARALLEL, query, key, value, mask, options.causal is not None, options)


def _hand_over(
    reason: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    options: Options,
) -> Tensor:
    # A program may have put our function in the place of PyTorch's, and the call has then come back.
    is_back = not torch.compiler.is_dynamo_compiling() and (is_handing_over() or is_passing_down())
    function = attention_function if is_back else F.scaled_dot_product_attention
    arguments = (query, key, value, mask, options.dropout, is_causal)
    return hand_over(reason, function, *arguments, scale=options.scale, enable_gqa=options.enable_gqa)
