"""`multi_head_attention_forward`. The projections are PyTorch's; what lies between them is ours."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch import _checks, _family
from sdpa_tune.torch._attend import attend, check_dropout
from sdpa_tune.torch._internals import is_context_parallel
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._snapshot import snapshot
from sdpa_tune.torch._stats import CONTEXT_PARALLEL, hand_over

# `patch` replaces the name.
pytorch_multi_head = F.multi_head_attention_forward


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The function of `torch.nn.functional` behind `nn.MultiheadAttention`, with its arguments and results.

    Inputs are (length, batch, width) or (length, width), and True in a mask hides. The weights come
    from our kernels too, and averaged ones are never stored for each head. A query that sees no key
    has zero weights and attends to nothing, where PyTorch gives NaN.

    What we do not serve goes to PyTorch, as in `scaled_dot_product_attention`.
    """
    separate = (q_proj_weight, k_proj_weight, v_proj_weight)
    others = (in_proj_weight, in_proj_bias, bias_k, bias_v, *separate, static_k, static_v)
    obstacle = _obstacle(query, key, value, num_heads, key_padding_mask, attn_mask, others)
    if obstacle or is_context_parallel():
        return hand_over(
            f"a tensor is {obstacle}" if obstacle else CONTEXT_PARALLEL,
            pytorch_multi_head,
            *(query, key, value, embed_dim_to_check, num_heads, in_proj_weight, in_proj_bias, bias_k, bias_v),
            *(add_zero_attn, dropout_p, out_proj_weight, out_proj_bias, training, key_padding_mask),
            *(need_weights, attn_mask, use_separate_proj_weight, *separate, static_k, static_v),
            *(average_attn_weights, is_causal),
        )
    _check_inputs(query, key, value, embed_dim_to_check, num_heads)
    check_dropout(dropout_p)
    if is_causal and attn_mask is None:
        raise InvalidInputError("is_causal is only a hint that attn_mask is causal; pass that mask too")

    if use_separate_proj_weight:
        projected = _project_separately((query, key, value), separate, in_proj_bias)
    else:
        projected = project_packed(query, key, value, in_proj_weight, in_proj_bias)
    q, k, v = [_split_heads(tensor, num_heads) for tensor in projected]
    k, v = _static("static_k", static_k, k), _static("static_v", static_v, v)

    # PyTorch trusts the hint in just these cases.
    causal = is_causal and key_padding_mask is None and not need_weights
    scores = (q.shape[0], num_heads, q.shape[2], k.shape[2])
    mask = None if causal else _merged_masks(attn_mask, key_padding_mask, scores, query.dim() == 3)
    has_static = static_k is not None or static_v is not None
    if (bias_k is None) != (bias_v is None) or (bias_k is not None and has_static):
        raise InvalidInputError(
            "give both bias_k and bias_v or neither, and neither with static_k or static_v"
        )
    k, v = _extended(k, bias_k, add_zero_attn), _extended(v, bias_v, add_zero_attn)
    if mask is not None and k.shape[2] != scores[3]:
        mask = F.pad(mask, (0, k.shape[2] - scores[3]), value=1 if mask.dtype == torch.bool else 0)

    options = Options(
        causal="top_left" if causal else None,
        dropout=float(dropout_p) if training else 0.0,
        family=_family.forced,
        weights=("averaged" if average_attn_weights else "per_head") if need_weights else None,
    )
    out, *more = attend(q, k, v, mask, options)
    out = F.linear(out.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    if not need_weights:
        return out if query.dim() == 3 else out.squeeze(1), None
    weights = more[0]
    if weights.is_cuda and torch.is_autocast_enabled("cuda"):
        # PyTorch's come from a softmax, which autocast runs in float32 there.
        weights = weights.float()
    return (out, weights) if query.dim() == 3 else (out.squeeze(1), weights.squeeze(0))


def _obstacle(
    query: Any, key: Any, value: Any, heads: int, padding: Any, mask: Any, others: Sequence[Any]
) -> str | None:
    optional = [
        ("key_padding_mask", padding),
        ("attn_mask", mask),
        *[("a weight or bias", it) for it in others],
    ]
    named = [("query", query), ("key", key), ("value", value), *[it for it in optional if it[1] is not None]]
    for name, tensor in named:
        if reason := _checks.form_obstacle(name, tensor):
            return reason
    head_dim = query.shape[-1] // heads if query.dim() and heads > 0 else 0
    return _checks.place_obstacle(query) or _checks.width_obstacle(head_dim)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int) -> None:
    fault = None
    if query.dim() not in (2, 3) or key.dim() != query.dim() or value.dim() != query.dim():
        fault = "make all three (length, batch, width), or all (length, width)"
    elif key.shape[:-1] != value.shape[:-1] or key.shape[1:-1] != query.shape[1:-1]:
        fault = "all need the same batch, and key and value the same length"
    elif query.shape[-1] != width:
        fault = f"query's width must be embed_dim_to_check, {width}"
    elif heads < 1 or width % heads != 0:
        fault = f"num_heads is {heads}, and must divide query's width"
    if fault is not None:
        shapes = f"query is {tuple(query.shape)}, key is {tuple(key.shape)} and value is {tuple(value.shape)}"
        raise InvalidInputError(f"{shapes}: {fault}")


def project_packed(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Sequence[Tensor]:
    """One product for inputs that are one tensor. Its parts stay views."""
    width = query.shape[-1]
    if weight is None or weight.shape != (3 * width, width) or not key.shape[-1] == value.shape[-1] == width:
        raise InvalidInputError(
            f"in_proj_weight is {None if weight is None else tuple(weight.shape)} for widths of {width}, "
            f"{key.shape[-1]} and {value.shape[-1]}; give one of (3 * width, width), or separate weights"
        )
    if key is not value:
        return _project_separately((query, key, value), weight.chunk(3), bias)
    if query is key:
        return F.linear(query, weight, bias).chunk(3, -1)
    q_weight, kv_weight = weight.split([width, 2 * width])
    q_bias, kv_bias = (None, None) if bias is None else bias.split([width, 2 * width])
    return F.linear(query, q_weight, q_bias), *F.linear(key, kv_weight, kv_bias).chunk(2, -1)


def _project_separately(
    inputs: Sequence[Tensor], weights: Sequence[Tensor | None], bias: Tensor | None
) -> Sequence[Tensor]:
    biases = (None, None, None) if bias is None else bias.chunk(3)
    projected = []
    for name, tensor, weight, own_bias in zip("qkv", inputs, weights, biases, strict=True):
        shape = (inputs[0].shape[-1], tensor.shape[-1])
        if weight is None or weight.shape != shape:
            found = None if weight is None else tuple(weight.shape)
            raise InvalidInputError(f"{name}_proj_weight is {found}; give one of shape {shape}")
        projected.append(F.linear(tensor, weight, own_bias))
    return projected


def _split_heads(tensor: Tensor, heads: int) -> Tensor:
    """(length, batch, width) or (length, width), as a view of (batch, heads, length, dim)."""
    batch = tensor.shape[1] if tensor.dim() == 3 else 1
    return tensor.view(tensor.shape[0], batch, heads, tensor.shape[-1] // heads).permute(1, 2, 0, 3)


def _static(name: str, static: Tensor | None, projected: Tensor) -> Tensor:
    if static is None:
        return projected
    batch, heads, _, dim = projected.shape
    if static.dim() != 3 or static.shape[0] != batch * heads or static.shape[2] != dim:
        raise InvalidInputError(f"{name} is {tuple(static.shape)}; make it ({batch * heads}, length, {dim})")
    return static.view(batch, heads, *static.shape[1:])


def _extended(tensor: Tensor, bias: Tensor | None, add_zeros: bool) -> Tensor:
    """Keys or values, followed by the learned one and the one of zeros."""
    batch, heads, _, dim = tensor.shape
    extra = [] if bias is None else [bias.reshape(1, heads, 1, dim).expand(batch, -1, -1, -1)]
    if add_zeros:
        extra.append(tensor.new_zeros(batch, heads, 1, dim))
    return torch.cat([tensor, *extra], 2) if extra else tensor


def _merged_masks(
    mask: Tensor | None, padding: Tensor | None, scores: tuple[int, int, int, int], batched: bool
) -> Tensor | None:
    """One mask as the kernels take it, repeated over no axis that neither has."""
    batch, heads, len_q, len_k = scores
    if mask is not None:
        _check_mask("attn_mask", mask, (len_q, len_k) if mask.dim() < 3 else (batch * heads, len_q, len_k))
        mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
    if padding is not None:
        _check_mask("key_padding_mask", padding, (batch, len_k) if batched else (len_k,))
        padding = padding.view(batch, 1, 1, len_k)
        # PyTorch's backward has a copy of this too.
        if mask is None and padding.is_floating_point() and torch.is_grad_enabled():
            return snapshot(padding)
    if mask is None or padding is None:
        only = padding if mask is None else mask
        return ~only if only is not None and only.dtype == torch.bool else only
    if mask.dtype == torch.bool:
        return ~(mask | padding) if padding.dtype == torch.bool else torch.where(mask, -torch.inf, padding)
    return torch.where(padding, -torch.inf, mask) if padding.dtype == torch.bool else mask + padding


def _check_mask(name: str, mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.shape != shape or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise InvalidInputError(
            f"{name} is {mask.dtype} of shape {tuple(mask.shape)}; give booleans or floats of shape {shape}"
        )
