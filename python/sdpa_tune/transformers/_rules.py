"""A mask in the kernels' own terms: rules, lengths and offsets, all linear in the tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune.torch import attention
from sdpa_tune.transformers._patterns import Pattern


class Rules(NamedTuple):
    """Keywords of `attention`. Offsets count tokens through all rows of the batch."""

    is_causal: bool = False
    causal_corner: str = "top_left"
    window: tuple[int, int | None] | None = None
    chunk: int | None = None
    # It is (batch, 1, 1, keys).
    attn_mask: Tensor | None = None
    key_lengths: Tensor | None = None
    query_lengths: Tensor | None = None
    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    max_query_length: int | None = None
    max_key_length: int | None = None
    # No keyword: these rules say the mask only together with offsets that a layer is given.
    needs_offsets: bool = False


def attend_by_rules(query: Tensor, key: Tensor, value: Tensor, rules: Rules, **options: Any) -> Tensor:
    """The output as (batch, length, heads, dim)."""
    options |= dict(zip(Rules._fields, rules, strict=True))
    del options["needs_offsets"]
    if rules.query_offsets is None:
        out: Tensor = attention(query, key, value, **options)
        return out.transpose(1, 2).contiguous()
    packed_query, packed_key, packed_value = [it.transpose(1, 2).flatten(0, 1) for it in (query, key, value)]
    out = attention(packed_query, packed_key, packed_value, **options)
    return torch.unflatten(out, 0, (query.shape[0], query.shape[2]))


def rules_of(pattern: Pattern, sizes: tuple[int, int, int], given: dict[str, Any]) -> Rules | None:
    """For a mask of (batch, queries, keys) that is asked for with these keywords, if rules can say it."""
    batch, len_q, len_k = sizes
    first_key, real = given.get("kv_offset", 0), given.get("attention_mask")
    if not isinstance(first_key, int) or (pattern.chunk and first_key):
        return None
    rules = Rules(pattern.is_causal, window=pattern.window, chunk=pattern.chunk)
    if real is not None:
        if real.dim() != 2 or real.shape[0] != batch or real.dtype != torch.bool:
            return None
        # A copy, of just these keys. Those past the end are hidden.
        real = F.pad(real, (-first_key, first_key + len_k - real.shape[1]))
    # The key on the first query's diagonal. A static cache counts on the device.
    shift = given.get("q_offset", 0) - first_key
    is_square = isinstance(shift, int) and shift == 0 and len_q == len_k
    if pattern.documents is not None:
        is_whole = is_square and real is None and pattern.documents.shape == (batch, len_k)
        return _by_documents(rules, pattern.documents, pattern.positions) if is_whole else None
    if is_square or not (pattern.is_causal or pattern.window or pattern.chunk):
        return rules if real is None else _padded(rules, real)

    # Steps of generation come here, so nothing waits for the GPU.
    if real is not None:
        if pattern.chunk:
            return None
        rules = rules._replace(attn_mask=real[:, None, None])
    if isinstance(shift, int) and shift in (0, len_k - len_q):
        return rules._replace(causal_corner="bottom_right" if shift else "top_left")
    if not pattern.is_causal or (isinstance(shift, int) and not 0 < shift < len_k - len_q):
        return None
    filled = torch.zeros(batch, dtype=torch.int32, device=given.get("device")).add_(shift + len_q)
    return rules._replace(causal_corner="bottom_right", key_lengths=filled)


def _padded(rules: Rules, real: Tensor) -> Rules | None:
    """It waits for the GPU once, as `transformers` does to learn if there is any padding."""
    batch, length = real.shape
    places = torch.arange(length, device=real.device)
    starts, counts = real.byte().argmax(-1).int(), real.sum(-1, dtype=torch.int32)
    unbroken = (places >= starts[:, None]) & (places < (starts + counts)[:, None])
    is_full, has_holes, is_on_left = torch.stack(
        [real.all(), (real != unbroken).any(), starts.any()]
    ).tolist()
    if is_full:
        return rules
    if not has_holes and not is_on_left:
        return rules._replace(key_lengths=counts)
    # Offsets would cost the second derivatives, but only they can start the chunks after the padding.
    if has_holes or not rules.is_causal or (torch.is_grad_enabled() and not rules.chunk):
        return None if rules.chunk else rules._replace(attn_mask=real[:, None, None])
    rows = torch.arange(batch + 1, dtype=torch.int32, device=real.device) * length
    return rules._replace(
        query_offsets=rows + F.pad(starts, (0, 1)),
        query_lengths=length - starts,
        key_lengths=counts,
        max_query_length=length,
    )


def _by_documents(rules: Rules, documents: Tensor, positions: Tensor | None) -> Rules | None:
    """It waits for the GPU, as `transformers` just has to learn that there are several."""
    batch, length = documents.shape
    steps = documents.diff(prepend=documents[:, :1] - 1)
    on_host = steps.flatten().cpu()
    starts = on_host.nonzero().flatten()
    # Numbers that fall may come again, and join tokens that lie apart.
    if (on_host < 0).any():
        return None
    if rules.chunk:
        firsts = starts % length if positions is None else positions.flatten().cpu()[starts]
        # The mask's chunks start with the row or with position 0, and the kernels' with each document.
        if (firsts % rules.chunk).any():
            return rules._replace(needs_offsets=True)
    offsets = F.pad(starts, (0, 1), value=batch * length).int()
    return rules._replace(
        query_offsets=offsets.to(documents.device), max_query_length=int(offsets.diff().max())
    )


def within_documents(
    rules: Rules, query: Tensor, offsets: tuple[Tensor, Tensor], longest: tuple[int | None, int | None]
) -> Rules | None:
    """With the offsets that a layer is given, in place of any that the positions have shown."""
    if rules.attn_mask is not None or rules.key_lengths is not None:
        return None
    query_offsets, key_offsets = [_within_rows(it, query) for it in offsets]
    # Reading one from a tensor would wait for the GPU.
    max_q, max_k = [it if isinstance(it, int) else query.shape[2] for it in longest]
    return Rules(
        rules.is_causal,
        window=rules.window,
        chunk=rules.chunk,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        max_query_length=max_q,
        max_key_length=max_k,
    )


def _within_rows(offsets: Tensor, query: Tensor) -> Tensor:
    batch, length = query.shape[0], query.shape[2]
    offsets = offsets.to(query.device, torch.int32).flatten().clamp(max=batch * length)
    if batch == 1:
        return offsets
    ends = torch.arange(1, batch, dtype=torch.int32, device=query.device) * length
    merged = torch.cat([offsets, ends.clamp(offsets[0], offsets[-1])]).sort().values
    # Offsets that fall must stay malformed.
    return merged.where((offsets.diff() >= 0).all(), -1)
