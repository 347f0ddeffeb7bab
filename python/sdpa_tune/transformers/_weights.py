"""Calls that `scaled_dot_product_attention` cannot express: softcaps, sinks and returned weights."""

import sys
from collections import deque
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from sdpa_tune.torch import _checks, attention
from sdpa_tune.torch._internals import forward_hooks, next_node_number, running_node_number
from sdpa_tune.torch._stats import hand_over
from sdpa_tune.transformers._conventions import takes_output_attentions
from sdpa_tune.transformers._masks import biased, restricted

try:
    from transformers.utils.output_capturing import _active_collector
except ImportError:  # It came with transformers 5.2.
    _active_collector = None

# Query, key, value, mask, dropout rate and `is_causal`.
Arguments = tuple[Tensor, Tensor, Tensor, Tensor | None, float, bool]

# For each layer, the autograd nodes at which its weights began or ceased to be collected, latest first.
_switches: WeakKeyDictionary[Module, deque[tuple[int, bool]]] = WeakKeyDictionary()
_MAX_SWITCHES = 1024


def is_collected(layer: Module) -> bool:
    """Whether the model's hooks wait for weights. Some models keep `output_attentions` from their layers."""
    if _active_collector is None:
        return False
    if torch.compiler.is_compiling():
        # Unless the model's own call is in this graph, reading breaks it, as the layer's hook will anyway.
        can_read = _active_collector.compiling or _has_capturing_hook(layer)
        return can_read and _has_weights(_active_collector.get())
    outputs = _active_collector.get()
    if outputs is None:
        # A checkpointed layer runs again after its model has returned, and must save the same tensors.
        node = running_node_number()
        return node is not None and _was_collected(layer, node)
    collected = _has_weights(outputs)
    if (collected or _switches) and torch.is_grad_enabled():
        node = next_node_number()
        if collected != _was_collected(layer, node):
            _switches.setdefault(layer, deque(maxlen=_MAX_SWITCHES)).appendleft((node, collected))
    return collected


def _was_collected(layer: Module, node: int) -> bool:
    return next((collected for first, collected in _switches.get(layer, ()) if first <= node), False)


def caller_wants_weights(layer: Module) -> bool:
    """For the back end to call. Some layers are told `output_attentions`, and do not pass it on."""
    if torch.compiler.is_compiling() or not takes_output_attentions(type(layer).forward):
        return False
    return bool(sys._getframe(2).f_locals.get("output_attentions"))


def _has_capturing_hook(layer: Module) -> bool:
    hooks = (it for it in forward_hooks(layer) if isinstance(it, FunctionType))
    return any(it.__name__ == "output_capturing_hook" for it in hooks)


def _has_weights(outputs: dict[str, Any] | None) -> bool:
    return outputs is not None and any(name.endswith("attentions") for name in outputs)


def attend_with_extras(
    arguments: Arguments,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    with_weights: bool,
    weights_ignore_sinks: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output and the weights. `sinks` broadcasts to (batch, heads, queries, 1)."""
    query, key, value, mask, _, _ = arguments
    reason = _checks.obstacle(query, key, value, mask)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "enable_gqa": query.shape[1] > 1}
    # Kernels take a sink for each head. The rest are applied below: for each query, or after the weights.
    is_late = reason is not None or (with_weights and weights_ignore_sinks)
    if sinks is not None and sinks.shape == (query.shape[1], 1, 1) and not is_late:
        options["sinks"], sinks = sinks.flatten(), None
    if reason is not None:
        out, lse, *more = hand_over(f"a tensor is {reason}", _unfused, *arguments, scale, softcap)
    elif sinks is None and not with_weights:
        return attention(*arguments, **options), None
    else:
        options |= {"return_lse": True, "return_weights": "per_head" if with_weights else None}
        out, lse, *more = attention(*arguments, **options)
    weights = more[0] if with_weights else None
    # A sink is one more score in its row's softmax, with no value.
    share = None if sinks is None else torch.sigmoid(lse.unsqueeze(-1) - sinks)
    if weights is not None:
        if share is not None and not weights_ignore_sinks:
            out, weights, share = (out * share).to(out.dtype), (weights * share).to(out.dtype), None
        if weights.requires_grad:
            # As under eager attention, the loss depends on the very tensor that is returned.
            out = weights @ _for_each_head(value, query).to(weights.dtype)
    return out if share is None else (out * share).to(out.dtype), weights


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // grouped.shape[1]
    return grouped if group <= 1 else grouped.repeat_interleave(group, 1)


def _unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, log-sum-exp and weights, for tensors that the kernels do not serve."""
    scores = query @ _for_each_head(key, query).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = biased(mask, scores)
    if is_causal:
        scores = restricted(scores, torch.ones_like(scores, dtype=torch.bool).tril())
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = torch.dropout(scores.softmax(-1).masked_fill(empty, 0), dropout, True).to(value.dtype)
    lse = scores.logsumexp(-1).masked_fill(empty.squeeze(-1), -torch.inf)
    return weights @ _for_each_head(value, query), lse, weights
