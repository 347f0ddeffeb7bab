"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import scaled_dot_product_attention
from sdpa_tune.torch._internals import is_context_parallel
from sdpa_tune.transformers import _masks
from sdpa_tune.transformers._conventions import goes_by_is_causal, reads_text
from sdpa_tune.transformers._weights import attend_with_extras, caller_wants_weights, is_collected

# These return their weights as they were before the sinks took their share.
_WEIGHTS_IGNORE_SINKS = ("granite_swa", "granitemoe_swa")


def attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output as (batch, length, heads, dim), and the weights if they are asked for."""
    config, mask = getattr(module, "config", None), attention_mask
    says_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    len_q, len_k = query.shape[2], key.shape[2]
    # A mask holds all the rules, windows too. Without one, a query that continues a cache sees every key.
    causal = says_causal and mask is None and not (len_q == 1 and len_k > 1)
    if causal and config is not None:
        causal = is_causal is not None or goes_by_is_causal(config)
        if causal and len_q != len_k:
            causal, mask = False, _masks.earlier_keys(query, key)

    if indices is not None:
        mask = _masks.restricted(mask, _masks.selected_keys(indices, query, key))
    if block_indices is not None:
        # A layer that drops its mask passes positions in its place, which say nothing of padding.
        block = _masks.block_size(module, attention_mask is None and "cache_position" in others)
        mask = _masks.restricted(mask, _masks.selected_keys(block_indices, query, key, block))
    # A multimodal model hands the text's offsets to its towers too, which keep their images apart anyway.
    if cu_seq_lens_q is not None and (config is None or reads_text(config)):
        offsets = (cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k)
        mask = _masks.restricted(mask, _masks.same_document(query, key, *offsets, says_causal))
    if position_bias is not None:
        mask = _masks.biased(mask, position_bias)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        mask = mask.float()

    weights = None
    with_weights = bool(output_attentions) or is_collected(module) or caller_wants_weights(module)
    sinks = sinks if s_aux is None else s_aux.view(-1, 1, 1)
    is_basic = softcap is None and sinks is None and not with_weights
    if (mask is not None or not is_basic) and is_context_parallel():
        raise UnsupportedError(
            f"{type(module).__name__} needs a mask, a softcap, sinks or weights, which the ring of "
            "context_parallel does not have; run it outside, or, if the mask comes only from sharded "
            "position_ids, pass an attention_mask of ones"
        )
    if is_basic:
        out = scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scaling, enable_gqa=query.shape[1] > 1
        )
    else:
        out, weights = attend_with_extras(
            (query, key, value, mask, dropout, causal),
            scale=scaling,
            softcap=softcap,
            sinks=sinks,
            with_weights=with_weights,
            weights_ignore_sinks=getattr(config, "model_type", None) in _WEIGHTS_IGNORE_SINKS,
        )
    return out.transpose(1, 2).contiguous(), weights
