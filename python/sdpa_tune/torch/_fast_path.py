"""`aten::_native_multi_head_attention`, on our kernels.

The fast path of `torch.backends.mha` ends in it: from `nn.MultiheadAttention`, and from the fused layers of
`nn.TransformerEncoder`, which pass a padded batch as a nested tensor. With a mask or weights, PyTorch's own
kernel stores every score.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune.torch import _checks, _family, _internals
from sdpa_tune.torch._attend import attend
from sdpa_tune.torch._multi_head import project_packed
from sdpa_tune.torch._options import HEADS_INSIDE_ROWS, Options
from sdpa_tune.torch._snapshot import without_repeats

# The `mask_type` of a mask of (batch, keys). Others broadcast to the scores as they are.
KEY_PADDING = 1
OF_SCORES = 2


def with_shared_heads(merge_masks: Callable[..., Any]) -> Callable[..., Any]:
    """That method of `nn.MultiheadAttention` stores the sum of its two masks once for each head."""

    @wraps(merge_masks)
    def merge(self: Any, attn_mask: Tensor | None, key_padding_mask: Tensor | None, query: Tensor) -> Any:
        if attn_mask is None or key_padding_mask is None or attn_mask.dim() != 2:
            return merge_masks(self, attn_mask, key_padding_mask, query)
        batch, length, _ = query.shape
        merged = attn_mask.view(length, length) + key_padding_mask.view(batch, 1, 1, length)
        return merged.expand(-1, self.num_heads, -1, -1), OF_SCORES

    return merge


def reason_to_leave(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    mask: Tensor | None,
    need_weights: bool,
    **_: Any,
) -> str | None:
    if not query.dim() == key.dim() == value.dim() == 3 or num_head < 1 or embed_dim % num_head:
        return "a fused layer has arguments that our kernels do not take"
    if obstacle := _checks.place_obstacle(query) or _checks.width_obstacle(embed_dim // num_head):
        return f"a tensor is {obstacle}"
    is_packable = query is key is value and mask is None and not need_weights
    if (query.is_nested or key.is_nested or value.is_nested) and not (is_packable and query.numel()):
        return "a tensor is nested, and the call is not self-attention with no mask and no weights"
    return None


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_attn_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """Inputs are (batch, length, width)."""
    nested = query.contiguous() if query.is_nested else None
    if nested is not None:
        query = key = value = _rows_of(nested)
    projected = project_packed(query, key, value, qkv_weight, qkv_bias)
    q, k, v = [
        torch.unflatten(it, -1, (num_head, embed_dim // num_head)).transpose(-3, -2) for it in projected
    ]
    weights = ("averaged" if average_attn_weights else "per_head") if need_weights else None
    options = Options(family=_family.forced, layout=HEADS_INSIDE_ROWS, weights=weights)
    if nested is None:
        results = attend(q, k, v, _read_mask(mask, mask_type, query.dtype), options)
    else:
        results = _attend_packed(q, k, v, _internals.nested_lengths(nested), options)
    heads = results[0].transpose(-3, -2).flatten(-2)
    if nested is None:
        return F.linear(heads, proj_weight, proj_bias), results[1] if weights else None
    # Making a nested view of the product would check every sequence, in every layer.
    out = torch.empty_like(nested, dtype=heads.dtype)
    # Autocast leaves a call with `out` alone.
    torch.addmm(proj_bias.to(heads.dtype), heads, proj_weight.to(heads.dtype).T, out=_rows_of(out))
    return out, None


def _rows_of(nested: Tensor) -> Tensor:
    return nested.values()[: nested.numel()].view(-1, nested.size(2))


def _read_mask(mask: Tensor | None, mask_type: int | None, dtype: torch.dtype) -> Tensor | None:
    """Floats are a bias, as in training. PyTorch's kernel would hide every key whose bias is not zero."""
    if mask is None:
        return None
    if mask_type == KEY_PADDING:
        mask = mask[:, None, None]
    # A conversion would fill in what is broadcast.
    mask = without_repeats(mask)
    if not mask.is_floating_point():
        return mask.logical_not()
    return mask if mask.dtype == dtype else mask.float()


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, options: Options) -> tuple[Tensor, ...]:
    # The lengths are on the host. A blocking copy would wait for the GPU in every layer.
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)).to(q.device, non_blocking=True)
    longest = int(lengths.max())
    options = options._replace(sequences=len(lengths), max_len_q=longest, max_len_k=longest)
    # A call is recalled quickly only if its tensors are distinct objects.
    return attend(q, k, v, None, options, query_offsets=offsets, key_offsets=offsets.detach())
