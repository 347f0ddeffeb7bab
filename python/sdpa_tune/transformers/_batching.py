"""Serves `generate_batch` and the rest of continuous batching, straight from its paged cache.

transformers builds no masks there, and captures graphs, only if the back end's name has "flash" in it. So for
as long as a model is served, it has such a name. It has no hook for that.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import attention, attention_with_cache
from sdpa_tune.transformers._conventions import NAME

BATCHING_NAME = f"{NAME}_flash_batching"


class Stored(NamedTuple):
    """What a layer attends to, once its new keys and values have been offered to the cache."""

    # As the cache returned them: (1, heads, tokens, dim).
    key: Tensor
    value: Tensor
    key_offsets: Tensor
    window: int | None = None
    # Unless those are all: the layer's pages, with a table of them or else a list of all sequences' slots.
    pages: tuple[Tensor, Tensor] | None = None
    table: Tensor | None = None
    slots: Tensor | None = None


@cache
def watch_batching() -> None:
    from transformers.generation import continuous_batching as library

    if not hasattr(library.ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        return
    _wrap(library.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _switch)
    _wrap(library.ContinuousMixin, "generate_batch", _generate)
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        if hasattr(library.initialization, name):
            _wrap(library.initialization, name, _keep_block_table)
    if hasattr(library, "cache_allocators"):
        _wrap(library.PagedAttentionCache, "update", _update)
    if hasattr(library.continuous_api, "hook_cached_tensor_meta"):
        _wrap(library.continuous_api, "hook_cached_tensor_meta", _probe)


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *given, **named: replacement(original, *given, **named)))


def _rename(model: Any, name: str) -> None:
    for config in (model.config, model.config.get_text_config()):
        config._attn_implementation_internal = name


def _probe(original: Any, model: Any, *others: Any, **named: Any) -> Any:
    """To learn what its layers store, the library makes one ordinary call of the model."""
    if model.config._attn_implementation != BATCHING_NAME:
        return original(model, *others, **named)
    _rename(model, NAME)
    try:
        return original(model, *others, **named)
    finally:
        _rename(model, BATCHING_NAME)


def _generate(original: Any, model: Any, *others: Any, **named: Any) -> Any:
    """A manager that fails before it starts restores no name."""
    was_ours = model.config._attn_implementation == NAME
    try:
        return original(model, *others, **named)
    except BaseException:
        if was_ours:
            _rename(model, NAME)
        raise


def _switch(original: Any, manager: Any, model: Any, *others: Any, **named: Any) -> None:
    if model.config._attn_implementation in (NAME, BATCHING_NAME):
        # The manager restores this name when it stops. `set_attn_implementation` would load FlashAttention.
        manager._original_attn_impl = NAME
        _rename(model, BATCHING_NAME)
    else:
        original(manager, model, *others, **named)


def _keep_block_table(original: Any, config: Any, settings: Any, user_requested: bool) -> None:
    """The table has no place for the ring of a sliding window, nor for latents."""
    kinds = set(getattr(config, "layer_types", None) or ())
    has_window = kinds - {"full_attention"} if kinds else getattr(config, "sliding_window", None)
    if config._attn_implementation != BATCHING_NAME or has_window or getattr(config, "kv_lora_rank", None):
        original(config, settings, user_requested)


def _update(
    original: Any,
    paged: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> Any:
    """In newer versions, a layer updates the cache itself, which then gathers its keys."""
    if paged.config._attn_implementation != BATCHING_NAME:
        return original(paged, key_states, value_states, layer_idx, kwargs)
    allocator, reads = paged.layer_to_allocator[layer_idx], kwargs["read_index"]
    slots = None
    if (
        allocator.supports_block_table
        and kwargs.get("block_table") is None
        and reads[allocator.index].numel()
    ):
        slots, kwargs["read_index"] = reads[allocator.index], [it[:0] for it in reads]
    key, value = original(paged, key_states, value_states, layer_idx, kwargs)
    table = kwargs.get("block_table")
    pages = None
    if table is not None:
        pages = allocator.get_cache_for_block_table(layer_idx)
    elif slots is not None:
        pages = allocator._kv_token_views[layer_idx]
    window = getattr(allocator, "sliding_window", None)
    kwargs["stored"] = Stored(key, value, kwargs["cu_seq_lens_k"], window, pages, table, slots)
    return key, value


def _store(layer: int, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Stored:
    """In older versions, a layer leaves the cache to the back end."""
    paged, offsets, reads, table = (
        keywords.get(it) for it in ("cache", "cu_seq_lens_k", "read_index", "block_table")
    )
    if paged is None or reads is None or offsets is None:
        raise UnsupportedError(
            "this model is set up for continuous batching; before calling it otherwise, stop its manager, or "
            "if none runs, call model.set_attn_implementation(sdpa_tune.transformers.register())"
        )
    (group, place), window = paged.layer_index_to_group_indices[layer], paged.sliding_windows[layer]
    if isinstance(offsets, dict):
        offsets = offsets["full_attention" if window == 1 else "sliding_attention"]
    keys, values = paged.key_cache[place], paged.value_cache[place]
    if table is not None:
        by_page = (-1, paged.block_size)
        return Stored(
            key,
            value,
            offsets,
            None,
            (keys.unflatten(0, by_page), values.unflatten(0, by_page)),
            table[group],
        )
    # A window's ring must be read before it is written over.
    slots = reads[group] if window == 1 and reads[group].numel() else None
    reads = reads if slots is None else [it[:0] for it in reads]
    key, value = (
        it.transpose(0, 1)[None] for it in paged.update(key, value, layer, reads, keywords["write_index"])
    )
    pages = None if slots is None else (keys, values)
    return Stored(key, value, offsets, None if window == 1 else window, pages, None, slots)


def attend_in_batch(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    stored: Stored | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """The output as (1, tokens, heads, dim)."""
    layer: Any = module
    if stored is None:
        stored = _store(layer.layer_idx, key, value, keywords)
        key, value = stored.key, stored.value
    elif stored.pages is not None and (key is not stored.key or value is not stored.value):
        raise UnsupportedError(
            f"{type(module).__name__} changes its keys or values after caching them, so they cannot be read "
            "from the cache; serve this model with attn_implementation='sdpa'"
        )
    query, key, value = (it[0].transpose(0, 1) for it in (query.to(key.dtype), key, value))
    offsets, key_offsets = keywords["cu_seq_lens_q"], stored.key_offsets
    options: dict[str, Any] = {
        "is_causal": True,
        "scale": scaling,
        "softcap": softcap,
        "query_offsets": offsets,
    }
    options |= {
        "sinks": s_aux,
        "max_query_length": keywords.get("max_length_q", keywords.get("max_seqlen_q")),
    }
    if stored.pages is None:
        window = None if stored.window is None else (stored.window - 1, 0)
        out = attention(
            *(query, key, value),
            key_offsets=key_offsets,
            window=window,
            causal_corner="bottom_right",
            enable_gqa=True,
            **options,
        )
    elif stored.slots is None:
        lengths = (key_offsets - offsets).diff()
        out = attention_with_cache(
            query,
            *stored.pages,
            lengths,
            page_table=stored.table,
            new_key=key,
            new_value=value,
            new_offsets=offsets,
            **options,
        )
    else:
        # Pages of one key. All sequences share one row of the table, in which each has a stretch of its own.
        count = min(len(it) for it in stored.pages)
        keys, values = (it[:count, None] for it in stored.pages)
        table = stored.slots.view(torch.int32)[::2].expand(len(offsets) - 1, -1)
        out = attention_with_cache(
            query, keys, values, key_offsets[1:], page_table=table, key_starts=key_offsets[:-1], **options
        )
    return out[None], None
