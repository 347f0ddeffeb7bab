"""`patch`: routes PyTorch's attention to our kernels.

The kernel of `aten::scaled_dot_product_attention` is replaced, and not the Python function: names that were
imported earlier would miss that, and `causal_upper_left`, TorchScript and `torch.fx` go by its identity.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdpa_tune._native import __version__
from sdpa_tune.torch import _checks, _family, _internals
from sdpa_tune.torch._attend import attend, corner_of_bias
from sdpa_tune.torch._internals import constant_while_compiling
from sdpa_tune.torch._multi_head import multi_head_attention_forward, pytorch_multi_head
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._stats import hand_over, is_handing_over
from sdpa_tune.torch._tracing import PLAIN_TYPES

# `vmap` would take PyTorch's attention apart before autograd saw it. The CPU's and nested tensors' calls
# come through here to be counted.
KEYS = ("CUDA", "AutogradCUDA", "FuncTorchVmapMode", "CPU", "AutogradCPU")
KEYS_OF_NESTED = ("NestedTensorCUDA", "NestedTensorCPU", "AutogradNestedTensor")
NARROWED = (
    "the program narrowed PyTorch to one back end (to overrule that, patch with always=True or --always)"
)

_lock = threading.RLock()
_patches: list["Patch"] = []
_installed = ExitStack()


class Patch:
    """What `patch` returns. Call `undo`, or use it as a context manager."""

    def __init__(self, *, _always: bool) -> None:
        self._always = _always

    def undo(self) -> None:
        """Gives attention back to PyTorch, unless another patch is in place. A second call does nothing."""
        with _lock:
            if self in _patches:
                _patches.remove(self)
                _reinstall()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(*, always: bool = False) -> Patch:
    """Routes PyTorch's attention to our kernels, in all threads, until the result is undone.

    That is `scaled_dot_product_attention` under any name, `nn.MultiheadAttention` and the transformer
    layers, in training and in eval. `stats` tells which calls were served. A function that is already
    compiled keeps its kernels until `torch.compiler.reset()`.

    Args:
        always: also takes the calls of a program that has narrowed PyTorch to one back end, as with
            `sdpa_kernel(SDPBackend.MATH)`. Of nested patches, the latest decides.
    """
    with _lock:
        _patches.append(made := Patch(_always=always))
        _reinstall()
    return made


def _reinstall() -> None:
    _installed.close()
    if not _patches:
        return
    always = _patches[-1]._always
    kernel = _routed(always, _with_fallback(_internals.attention_kernel), _internals.attention_kernel)
    _installed.enter_context(_internals.attention_replaced(kernel, KEYS + KEYS_OF_NESTED))
    # These three go round the operator: a causal bias from the lower right, returned weights, and eval mode.
    dispatch = getattr(*_internals.causal_bias_attention())
    _replace(
        *_internals.causal_bias_attention(), staticmethod(_routed(always, _with_fallback(dispatch), dispatch))
    )
    _replace(
        F, "multi_head_attention_forward", _routed(always, multi_head_attention_forward, pytorch_multi_head)
    )
    _installed.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    _installed.callback(delattr, *_internals.multi_head_call())
    setattr(*_internals.multi_head_call(), _call_module)
    # So do jagged tensors, which are only counted.
    jagged = _internals.jagged_attention()
    _replace(*jagged, partial(hand_over, "a tensor is of the class NestedTensor", getattr(*jagged)))
    # The compiler's disk cache knows nothing of replaced kernels.
    tag = f"{torch.compiler.config.cache_key_tag}+sdpa-tune-{__version__}{'-always' * always}"
    _installed.callback(setattr, torch.compiler.config, "cache_key_tag", torch.compiler.config.cache_key_tag)
    torch.compiler.config.cache_key_tag = tag


def _replace(owner: object, name: str, replacement: object) -> None:
    _installed.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)


def _call_module(self: nn.MultiheadAttention, *arguments: Any, **keywords: Any) -> Any:
    """The module takes nested tensors on its fast path alone, so that is on for the length of their call."""
    query = arguments[0] if arguments else keywords.get("query")
    if not (isinstance(query, Tensor) and query.is_nested):
        return _internals.call_module(self, *arguments, **keywords)
    with _lock:
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(True)
        try:
            return hand_over(
                "a tensor is nested or sparse", _internals.call_module, self, *arguments, **keywords
            )
        finally:
            torch.backends.mha.set_fastpath_enabled(before)


def _routed(always: bool, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def attention(*arguments: Any, **keywords: Any) -> Any:
        if _is_pytorchs_own():
            return theirs(*arguments, **keywords)
        if not always and _is_narrowed():
            return hand_over(NARROWED, theirs, *arguments, **keywords)
        return ours(*arguments, **keywords)

    # TorchScript compiles PyTorch's function, whose operator then comes to us.
    attention.__prepare_scriptable__ = lambda: theirs  # type: ignore[attr-defined]
    return attention


@constant_while_compiling
def _is_pytorchs_own() -> bool:
    """An exported program must run where we are not installed."""
    return is_handing_over() or torch.compiler.is_exporting() or _internals.is_jit_tracing()


@constant_while_compiling
def _is_narrowed() -> bool:
    return _internals.count_attention_back_ends() == 1


def _with_fallback(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def ours(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        corner = None if attn_mask is None else corner_of_bias(attn_mask, is_causal)
        mask = attn_mask if corner is None else None
        if reason := _checks.obstacle(query, key, value, mask):
            arguments = (query, key, value, attn_mask, dropout_p, is_causal)
            return hand_over(f"a tensor is {reason}", theirs, *arguments, scale=scale, enable_gqa=enable_gqa)
        # The compiler's cache would keep a family that it was not told of. Its graphs look it up as they run.
        family = _family.forced if type(query) in PLAIN_TYPES else None
        options = Options("top_left" if is_causal else corner, scale, float(dropout_p), enable_gqa, family)
        return attend(query, key, value, mask, options)[0]

    return ours
