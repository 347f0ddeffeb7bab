"""An attention back end for Hugging Face `transformers` 5. Grouped keys and values arrive uncopied."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import PreparedMask, attention, prepare_mask, scaled_dot_product_attention
from sdpa_tune.torch._tracing import is_plain

__all__ = ["register"]

# Some models refuse a name that has "sdpa" in it.
_NAME = "tuned"
# What some models pass in place of a mask to back ends that they do not know.
_UNSERVED = ("indices", "block_indices", "sinks")


def register() -> str:
    """Registers the back end, and returns its name.

    >>> model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=register())
    """
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    return _NAME


def _mask(*arguments: Any, **keywords: Any) -> Tensor | None:
    """The boolean mask, scanned once for all layers. It stays a tensor, as models slice and combine it."""
    mask: Tensor | None = sdpa_mask(*arguments, **keywords)
    # An inference tensor would not show that a model had changed it.
    if mask is not None and is_plain(mask) and mask.shape[-2] > 1 and not mask.is_inference():
        vars(mask)["_sdpa_tune_prepared"] = prepare_mask(mask.detach())
    return mask


def _prepared(mask: Tensor | None) -> Tensor | PreparedMask | None:
    # A graph must see what the mask holds at each replay.
    if mask is None or not is_plain(mask) or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return mask
    prepared: PreparedMask | None = vars(mask).get("_sdpa_tune_prepared")
    return prepared if prepared is not None and prepared._is_of(mask) else mask


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output as (batch, length, heads, dim), and the weights if they are asked for."""
    for name in _UNSERVED:
        if others.get(name) is not None:
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}`; use another attn_implementation"
            )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # A mask holds all the rules. With none, one query continues a cache, and several start it.
    options: dict[str, Any] = {"scale": scaling, "enable_gqa": query.shape[1] > 1}
    extras: dict[str, Any] = {} if softcap is None else {"softcap": softcap}
    if attention_mask is None:
        if causal and query.shape[2] > 1:
            options["is_causal"] = True
        if sliding_window and key.shape[2] > sliding_window:
            extras["window"] = (sliding_window - 1, sliding_window - 1)
            if causal and query.shape[2] == 1:
                extras |= {"is_causal": True, "causal_corner": "bottom_right"}
    mask = _prepared(attention_mask) if position_bias is None else _biased(attention_mask, position_bias)

    weights = None
    if s_aux is not None or output_attentions:
        extras |= {"return_lse": True, "return_weights": "per_head" if output_attentions else None}
        out, lse, *more = attention(query, key, value, mask, dropout, **options, **extras)
        weights = more[0] if more else None
        if s_aux is not None:
            # Each head's sink is one more score in its softmax, with no value.
            share = torch.sigmoid(lse - s_aux.view(-1, 1)).unsqueeze(-1)
            out = (out * share).to(out.dtype)
            weights = None if weights is None else (weights * share).to(out.dtype)
    else:
        call = attention if extras else scaled_dot_product_attention
        out = call(query, key, value, mask, dropout, **options, **extras)
    return out.transpose(1, 2).contiguous(), weights


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
