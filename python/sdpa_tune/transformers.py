"""An attention back end for Hugging Face `transformers` 5. Grouped keys and values arrive uncopied."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import PreparedMask, attention, prepare_mask, scaled_dot_product_attention
from sdpa_tune.torch._tracing import constant_while_compiling, is_plain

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


@constant_while_compiling
def _supports_sdpa(config: type) -> bool | None:
    """Whether the models of a config take boolean masks, and say truly which of their layers are causal.

    One that does not is served as its eager attention is: its masks are added to the scores, and hold
    every rule. None if the models differ, or are unknown.
    """
    answers = _answers_of_models(config)
    return all(answers) if len(answers) == 1 else None


@cache
def _answers_of_models(config: type) -> set[bool]:
    package = config.__module__.rpartition(".")[0]
    # A tower's config may have no model class of its own.
    models = [it for it in _subclasses(PreTrainedModel) if it.config_class is config] or [
        it for it in _subclasses(PreTrainedModel) if package and it.__module__.startswith(f"{package}.")
    ]
    return {bool(model._supports_sdpa) for model in models}


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _mask(*arguments: Any, **keywords: Any) -> Tensor | None:
    """The mask, scanned once for all layers. It stays a tensor, as models slice and combine it."""
    make = sdpa_mask if _supports_sdpa(type(keywords.get("config"))) else eager_mask
    mask: Tensor | None = make(*arguments, **keywords)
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
    causal = causal and _supports_sdpa(type(getattr(module, "config", None))) is not False
    # A mask holds all the rules, windows too. With none, one query continues a cache, and several start it.
    causal = causal and attention_mask is None and query.shape[2] > 1
    options: dict[str, Any] = {"is_causal": causal, "scale": scaling, "enable_gqa": query.shape[1] > 1}
    extras: dict[str, Any] = {} if softcap is None else {"softcap": softcap}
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
