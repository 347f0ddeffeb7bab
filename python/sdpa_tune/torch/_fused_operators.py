"""PyTorch's fused attention operators, on our kernels.

Each keeps all of its operator's conventions, so that either side's backward can follow either's forward.
A function names the arguments that it honours. A call that sets any other is left to PyTorch.

| Operator  | `is_causal` from | Log-sum-exp                             | Of a row with no keys |
|-----------|------------------|-----------------------------------------|-----------------------|
| flash     | bottom right     | (batch, heads, rows) or (heads, tokens) | `inf`                 |
| efficient | either corner    | (sequences, heads, rows padded)         | 0, and `inf` to pad   |
| cuDNN     | top left         | (batch, heads, rows, 1), or as flash's  | `-inf`                |
"""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune.torch import _internals
from sdpa_tune.torch._arguments import MAX_WINDOW
from sdpa_tune.torch._fused_call import Declined, FusedCall, Packing
from sdpa_tune.torch._options import HEADS_INSIDE_ROWS

# The efficient operator pads the rows of its log-sum-exp to a multiple of this.
LSE_ALIGNMENT = 32
# By `custom_mask_type`.
CORNERS = {0: None, 1: "top_left", 2: "bottom_right"}


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
    seqused_k: Tensor | None,
) -> tuple[Tensor, ...]:
    packing = Packing(cum_seq_q, cum_seq_k, max_q, max_k, seqused_k)
    out, lse = _flash(
        query, key, value, packing, is_causal, scale, window_size_left, window_size_right
    ).forward()
    state, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out, lse.nan_to_num_(nan, inf, inf), state, unused, query.new_empty(0)


def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
) -> tuple[Tensor, ...]:
    packing = Packing(cum_seq_q, cum_seq_k, max_q, max_k)
    call = _flash(query, key, value, packing, is_causal, scale, window_size_left, window_size_right)
    return call.backward(grad_out, out, logsumexp)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    is_causal: bool,
    scale: float | None,
    *sides: int | None,
) -> FusedCall:
    _check_16_bits(query)
    before, after = (MAX_WINDOW if keys is None or keys < 0 else min(keys, MAX_WINDOW) for keys in sides)
    corner = "bottom_right"
    if is_causal or after == 0:
        window = None if before == MAX_WINDOW else (before, MAX_WINDOW)
        return FusedCall(query, key, value, packing, scale=scale, causal=corner, window=window)
    if before == after == MAX_WINDOW:
        return FusedCall(query, key, value, packing, scale=scale)
    # PyTorch takes the number of keys for an open side and the reverse, which these queries can tell apart.
    len_q, len_k = (query.shape[1], key.shape[1]) if query.dim() == 4 else packing[2:4]
    if min(after + 1, len_q or 0) > (len_k or 0):
        raise Declined("a fused operator has a wide window over more queries than keys")
    return FusedCall(query, key, value, packing, scale=scale, diagonal=corner, window=(before, after))


def efficient_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    custom_mask_type: int,
    compute_log_sumexp: bool,
    scale: float | None,
) -> tuple[Any, ...]:
    _check_bias(query, bias, compute_log_sumexp)
    # This operator's forward does not hold its callers to their bound on the keys.
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, None)
    call = _efficient(query, key, value, packing, bias, custom_mask_type, scale)
    out, *asked = call.forward(with_lse=compute_log_sumexp)
    batch, rows, heads, _ = query.shape
    if cu_seqlens_q is not None:
        out, batch, rows = out[None], len(cu_seqlens_q) - 1, max_seqlen_q or 0
    if asked:
        lse, padding = asked[0].nan_to_num_(nan, inf, 0.0), -rows % LSE_ALIGNMENT
        if cu_seqlens_q is None:
            lse = F.pad(lse, (0, padding), value=inf)
        else:
            lse = _by_sequence(lse, cu_seqlens_q, rows + padding)
    else:
        lse = query.new_empty((batch, heads, 0), dtype=torch.float32)
    return out, lse, *_unused_seeds(query), rows, key.shape[1] if max_seqlen_k is None else max_seqlen_k


def efficient_backward(
    grad_out_: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    logsumexp: Tensor,
    custom_mask_type: int,
    scale: float | None,
) -> tuple[Tensor | None, ...]:
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    call, rows = _efficient(query, key, value, packing, None, custom_mask_type, scale), query.shape[1]
    if logsumexp.numel() == 0:
        raise Declined("a fused operator's backward was given no log-sum-exp")
    if cu_seqlens_q is None:
        grads = call.backward(grad_out_, out, logsumexp[..., :rows])
    else:
        lse = _by_token(logsumexp, cu_seqlens_q, rows)
        grads = tuple(it[None] for it in call.backward(grad_out_[0], out[0], lse))
    return *(it.contiguous() for it in grads), None


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    bias: Tensor | None,
    mask_type: int,
    scale: float | None,
) -> FusedCall:
    if mask_type not in CORNERS or query.dim() != 4:
        raise Declined("the efficient operator has a mask type or a rank that we do not know")
    if packing.query_offsets is not None:
        if not packing.max_len_q:
            raise Declined("the efficient operator has offsets and no max_seqlen_q")
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    corner = CORNERS[mask_type]
    return FusedCall(query, key, value, packing, bias, scale=scale, causal=corner, layout=HEADS_INSIDE_ROWS)


def _by_sequence(lse: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """From (heads, tokens) to (sequences, heads, rows)."""
    tokens = offsets[:-1, None] + torch.arange(rows, device=lse.device)
    spread = lse[:, tokens.clamp(0, lse.shape[1] - 1)].transpose(0, 1).contiguous()
    return spread.masked_fill_((tokens >= offsets[1:, None])[:, None], inf)


def _by_token(lse: Tensor, offsets: Tensor, count: int) -> Tensor:
    """The way back. Kernels ignore what a token gets that is in no sequence."""
    tokens = torch.arange(count, dtype=offsets.dtype, device=lse.device)
    sequences = torch.searchsorted(offsets[1:-1], tokens, right=True)
    return lse[sequences, :, (tokens - offsets[sequences]).clamp(0, lse.shape[2] - 1)].T


def cudnn_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    compute_log_sumexp: bool,
    is_causal: bool,
    scale: float | None,
    seqused_k: Tensor | None = None,
) -> tuple[Any, ...]:
    _check_bias(query, attn_bias, compute_log_sumexp)
    call = _cudnn(
        query, key, value, Packing(cum_seq_q, cum_seq_k, max_q, max_k, seqused_k), attn_bias, is_causal, scale
    )
    out, *asked = call.forward(with_lse=compute_log_sumexp)
    lse = asked[0] if asked else None
    if cum_seq_q is None:
        out = out.transpose(1, 2)
        lse = lse[..., None] if lse is not None and _internals.cudnn_lse_rank() == 4 else lse
    return out, lse, cum_seq_q, cum_seq_k, max_q, max_k, *_unused_seeds(query), None


def cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    call = _cudnn(query, key, value, Packing(cum_seq_q, cum_seq_k, max_q, max_k), None, is_causal, scale)
    if cum_seq_q is not None:
        return call.backward(grad_out, out, logsumexp)
    grads = call.backward(grad_out.transpose(1, 2), out.transpose(1, 2), logsumexp.flatten(2))
    return tuple(it.transpose(1, 2) for it in grads)


def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> FusedCall:
    _check_16_bits(query)
    if packing.query_offsets is None:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    elif not _internals.cudnn_packs_as_flash():
        raise Declined("this PyTorch's cuDNN operator has a packed log-sum-exp of its own")
    corner = "top_left" if packing.key_lengths is None else "bottom_right"
    return FusedCall(query, key, value, packing, bias, scale=scale, causal=corner if is_causal else None)


def written_to(out: Tensor, forward: Callable[..., tuple[Any, ...]], **given: Any) -> Tensor:
    """The operators that fill a caller's output, and return the log-sum-exp."""
    query, offsets = given["query"], given["cum_seq_q"]
    if offsets is None or (out.dtype, out.shape) != (
        query.dtype,
        (*query.shape[:-1], given["value"].shape[-1]),
    ):
        raise Declined("a fused operator's given output is not that of a packed batch")
    results = forward(**given)
    # Rows that no sequence has stay the caller's.
    tokens = torch.arange(len(out), device=out.device)[:, None, None]
    torch.where((tokens >= offsets[0]) & (tokens < offsets[-1]), results[0], out, out=out)
    lse: Tensor = results[1]
    return lse


def _check_16_bits(query: Tensor) -> None:
    """PyTorch's backward must be able to follow."""
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise Declined(f"a fused operator for 16 bits was given {query.dtype}")


def _check_bias(query: Tensor, bias: Tensor | None, with_lse: bool) -> None:
    if bias is not None and with_lse:
        # Beside a fill such as -1e9, one float32 loses the logarithm of the row's sum.
        raise Declined("a fused operator has a mask and keeps only a log-sum-exp for backward")
    if bias is not None and bias.dtype != query.dtype:
        raise Declined("a fused operator's mask is not of the query's dtype")


def _unused_seeds(query: Tensor) -> list[Tensor]:
    return [query.new_empty((), dtype=torch.int64) for _ in ("seed", "offset")]
