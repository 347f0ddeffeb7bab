"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _checks, scaled_dot_product_attention
from sdpa_tune.torch._internals import is_context_parallel
from sdpa_tune.transformers import _masks
from sdpa_tune.transformers._conventions import goes_by_is_causal, reads_text
from sdpa_tune.transformers._lazy_mask import LazyMask, elements_of
from sdpa_tune.transformers._rules import Rules, attend_by_rules, within_documents
from sdpa_tune.transformers._towers import TowerConfig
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
    max_length_q: int | None = None,
    max_length_k: int | None = None,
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

    with_weights = bool(output_attentions) or is_collected(module) or caller_wants_weights(module)
    sinks = sinks if s_aux is None else s_aux.view(-1, 1, 1)
    offsets = None if cu_seq_lens_q is None else _own_offsets(config, cu_seq_lens_q, cu_seq_lens_k)
    chunk = None
    if offsets is not None or isinstance(mask, LazyMask):
        rules = _rules_of(module, query, key, mask, causal, dropout)
        if rules is not None and offsets is not None:
            longest = (max_length_q, max_length_k)
            rules = within_documents(rules, query, offsets, longest) if len_q == len_k else None
        elif rules is not None and rules.needs_offsets:
            rules = None
        is_pairwise = with_weights or not (
            position_bias is None and indices is None and block_indices is None
        )
        if rules is not None and not is_pairwise and _takes_rules(query, key, value, sinks):
            options = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "enable_gqa": True}
            sinks = None if sinks is None else sinks.flatten()
            return attend_by_rules(query, key, value, rules, sinks=sinks, **options), None
        if rules is not None and offsets is not None and rules.chunk:
            # The mask's own chunks would run through the documents.
            mask, causal, chunk = None, rules.is_causal, rules.chunk
        elif isinstance(mask, LazyMask):
            mask = elements_of(mask)

    if indices is not None:
        mask = _masks.restricted(mask, _masks.selected_keys(indices, query, key))
    if block_indices is not None:
        # A layer that drops its mask passes positions in its place, which say nothing of padding.
        block = _masks.block_size(module, attention_mask is None and "cache_position" in others)
        mask = _masks.restricted(mask, _masks.selected_keys(block_indices, query, key, block))
    if offsets is not None:
        mask = _masks.restricted(mask, _masks.same_document(query, key, *offsets, says_causal, chunk))
    if position_bias is not None:
        mask = _masks.biased(mask, position_bias)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        mask = mask.float()

    weights = None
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


def _own_offsets(config: Any, of_queries: Tensor, of_keys: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if isinstance(config, TowerConfig):
        if of_queries.shape[0] <= 2:
            return None
    # A multimodal model hands the text's offsets to its other towers too, whose images are apart anyway.
    elif config is not None and not reads_text(config):
        return None
    return of_queries, of_queries if of_keys is None else of_keys


def _rules_of(
    layer: Module, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, dropout: float
) -> Rules | None:
    if not isinstance(mask, LazyMask):
        return Rules(is_causal) if mask is None else None
    # Reentrant checkpointing may run this again on a dense copy, and offsets drop other weights than that.
    if dropout and not torch.is_grad_enabled():
        return None
    return mask.contents.rules_for(layer, (query.shape[0], 1, query.shape[2], key.shape[2]))


def _takes_rules(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> bool:
    has_plain_sinks = sinks is None or sinks.shape == (query.shape[1], 1, 1)
    is_served = _checks.obstacle(query, key, value, None) is None and not is_context_parallel()
    return has_plain_sinks and is_served and query.shape[0] == key.shape[0] == value.shape[0]
