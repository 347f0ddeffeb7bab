"""Makes a model's mask, and folds into it what a layer passes beside it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _invariance
from sdpa_tune.torch._tracing import is_plain
from sdpa_tune.transformers._conventions import (
    goes_by_is_causal,
    has_plain_layers,
    leaves_masks_to_us,
    remedy,
    takes_boolean_masks,
)
from sdpa_tune.transformers._lazy_mask import Contents, LazyMask
from sdpa_tune.transformers._patterns import pattern_of
from sdpa_tune.transformers._rules import Rules, rules_of


def make_mask(**keywords: Any) -> Tensor | None:
    """A tensor, which models and hooks may edit. None where it would only repeat `is_causal`."""
    config, kv_length = keywords.get("config"), keywords["kv_length"]
    # Before transformers 5.4, the queries' positions are given in place of their number.
    q_length = keywords["q_length"] if "q_length" in keywords else keywords["cache_position"].shape[0]
    make = sdpa_mask if takes_boolean_masks(type(config)) else eager_mask
    # Without a mask the queries must be the last keys, which those that start a static cache are not.
    if q_length != 1 and (q_length != kv_length or not _can_go_without(config)):
        keywords["allow_is_causal_skip"] = False
    if _invariance.is_on:
        keywords = _for_invariance(keywords)
    # The mask of a single query is already linear, and a layer takes it more quickly than rules.
    rules = _as_rules(keywords) if q_length > 1 or _invariance.is_on else None
    if rules is None:
        mask: Tensor | None = make(**keywords)
        return mask
    if _is_implied(rules, keywords, make is sdpa_mask):
        return None
    # A static cache will count on in place, and the caller may reuse its padding.
    kept = {name: it.clone() if isinstance(it, Tensor) else it for name, it in keywords.items()}
    build = partial(make, **kept | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    dtype = torch.bool if make is sdpa_mask else keywords.get("dtype", torch.float32)
    shape = (keywords["batch_size"], 1, q_length, kv_length)
    return LazyMask(dtype, keywords.get("device", "cpu"), Contents(shape, rules, build))


def _for_invariance(keywords: dict[str, Any]) -> dict[str, Any]:
    """Drops a padding mask that hides nothing, as the kernels may get none. It waits for the GPU."""
    padding = keywords.get("attention_mask")
    if is_tracing(padding):
        return keywords
    if keywords.get("kv_offset", 0):
        _invariance.refuse(
            "its cache has dropped the keys before its window, which moves the others (give the model "
            "past_key_values=DynamicCache(), which keeps them)"
        )
    filled = keywords.get("q_offset", 0) + keywords.get("q_length", keywords["kv_length"])
    is_clear = (
        padding is not None
        and padding.dim() == 2
        and padding.shape[1] >= filled
        and padding[:, :filled].all()
    )
    return keywords | {"attention_mask": None} if is_clear else keywords


def _as_rules(keywords: dict[str, Any]) -> Rules | None:
    padding = keywords.get("attention_mask")
    config: type = type(keywords.get("config"))
    if not is_plain(padding) or is_tracing(padding) or not leaves_masks_to_us(config):
        return None
    sizes = (keywords["batch_size"], keywords.get("q_length", 0), keywords["kv_length"])
    pattern = pattern_of(keywords.get("mask_function", causal_mask_function))
    return None if pattern is None or not all(sizes) else rules_of(pattern, sizes, keywords)


def _is_implied(rules: Rules, keywords: dict[str, Any], is_boolean: bool) -> bool:
    """Whether `transformers` would make no mask."""
    has_tensors = any(isinstance(it, Tensor) for it in rules)
    if has_tensors or (keywords.get("local_size") or math.inf) <= keywords["kv_length"]:
        return False
    is_causal_skip = is_boolean and keywords.get("allow_is_causal_skip", True)
    return bool(is_causal_skip or keywords.get("allow_is_bidirectional_skip"))


def _can_go_without(config: Any) -> bool:
    # The text model of a multimodal one may be given the masks of the whole.
    return has_plain_layers(type(config)) and goes_by_is_causal(
        getattr(config, "text_config", None) or config
    )


def restricted(mask: Tensor | None, seen: Tensor) -> Tensor:
    """`mask`, less what is not `seen`."""
    if mask is None:
        return seen
    return mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf)


def biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return restricted(bias, mask) if mask.dtype == torch.bool else bias + mask


def earlier_keys(query: Tensor, key: Tensor) -> Tensor:
    """The causal mask of queries that are the last of the keys."""
    len_q, len_k = query.shape[2], key.shape[2]
    return torch.ones(len_q, len_k, dtype=torch.bool, device=query.device).tril(len_k - len_q)


def same_document(
    query: Tensor, key: Tensor, offsets_q: Tensor, offsets_k: Tensor, is_causal: bool, chunk: int | None
) -> Tensor:
    """For a packed batch. The offsets count tokens through all of its rows, as FlashAttention's do."""
    batch, len_q, len_k = query.shape[0], query.shape[2], key.shape[2]
    offsets_q, offsets_k = (it.to(query.device).flatten() for it in (offsets_q, offsets_k))
    queries, keys = (torch.arange(batch * length, device=query.device) for length in (len_q, len_k))
    if is_causal:
        # Layers that share another's keys may keep only the last queries.
        queries = queries + (offsets_q[-1] - batch * len_q).clamp(min=0)
    of_query = _document_of(queries, offsets_q, chunk).view(batch, 1, len_q, 1)
    of_key = _document_of(keys, offsets_k, chunk).view(batch, 1, 1, len_k)
    if is_causal or len_q == len_k:
        return of_query == of_key
    # Cross-attention is also handed the text's offsets, which say nothing of an image's keys.
    return (of_query == of_key) | (offsets_k[-1] != batch * len_k)


def _document_of(tokens: Tensor, offsets: Tensor, chunk: int | None) -> Tensor:
    """Each chunk of a document counts as one."""
    document = torch.bucketize(tokens, offsets, right=True)
    if chunk is None:
        return document
    return document + (tokens - offsets[document - 1]) // chunk * offsets.shape[0]


def selected_keys(indices: Tensor, query: Tensor, key: Tensor, block: int = 1) -> Tensor:
    """`indices` is (batch, [groups of heads,] queries, choices), in blocks of keys. Negative ones pad it."""
    len_k = key.shape[2]
    blocks = (len_k + block - 1) // block
    indices = (indices.unsqueeze(1) if indices.dim() == 3 else indices).long()
    # What selects nothing lands in a spare column.
    columns = indices.where((indices >= 0) & (indices < blocks), blocks)
    chosen = indices.new_zeros((*indices.shape[:-1], blocks + 1), dtype=torch.bool).scatter_(
        -1, columns, True
    )
    seen = (chosen if block == 1 else chosen.repeat_interleave(block, -1))[..., :len_k]
    return seen if seen.shape[1] == 1 else seen.repeat_interleave(query.shape[1] // seen.shape[1], 1)


def block_size(layer: torch.nn.Module, has_dropped_mask: bool) -> int:
    """How many keys each of a layer's `block_indices` stands for."""
    size: int | None = getattr(getattr(layer, "indexer", None), "block_size", None)
    if size is None or has_dropped_mask:
        raise UnsupportedError(
            f"{type(layer).__name__} passes `block_indices` without their size or a mask; name the back end "
            f"when loading the model, not in set_attn_implementation, or {remedy(supports_sdpa=True)}"
        )
    return size
