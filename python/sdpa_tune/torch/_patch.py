"""`patch`: routes PyTorch's attention to our kernels.

The kernel of `aten::scaled_dot_product_attention` is replaced, and not the Python function: names that were
imported earlier would miss that, and `causal_upper_left`, TorchScript and `torch.fx` go by its identity.
What never comes to that operator with plain tensors is served further down, by `_fused_routing`, and
the fused layers of eval mode by `_fast_path`.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune._native import __version__
from sdpa_tune.torch import (
    _back_ends,
    _checks,
    _compiled,
    _devices,
    _family,
    _fast_path,
    _internals,
    _invariance,
    _stats,
)
from sdpa_tune.torch._attend import attend, attend_again, corner_of_bias
from sdpa_tune.torch._fused_routing import fused_operators_routed
from sdpa_tune.torch._internals import constant_while_compiling
from sdpa_tune.torch._multi_head import multi_head_attention_forward, pytorch_multi_head
from sdpa_tune.torch._options import AS_PYTORCH, Options
from sdpa_tune.torch._stats import DTENSOR, JAGGED, hand_over, is_handing_over, is_passing_down
from sdpa_tune.torch._tracing import PLAIN_TYPES

# `vmap` would take PyTorch's attention apart before autograd saw it. The CPU's and nested tensors' calls
# come through here to be counted.
KEYS = ("CUDA", "AutogradCUDA", "FuncTorchVmapMode", "CPU", "AutogradCPU")
KEYS_OF_NESTED = ("NestedTensorCUDA", "NestedTensorCPU", "AutogradNestedTensor")
NARROWED = (
    "the program narrowed PyTorch to one back end (to overrule that, patch with always=True or --always)"
)
OUTRUN = (
    "PyTorch's 16-bit kernels use this GPU's newest tensor cores, and ours cannot "
    "(to overrule that, patch with always=True or --always)"
)
# Where that is so. A call with a mask tensor stays ours, as we skip what that hides.
OUTRUN_ON = ((10, 0), (10, 3))

_lock = threading.RLock()
_patches: list["Patch"] = []
_installed = ExitStack()
# Whether the calls were packed, of those that were compiled under one back end. Their graphs hold PyTorch's
# fused operators but not that setting, and we cannot tell those operators' calls from others.
_compiled_narrowed: set[bool] = set()
# Its graphs are those that hold leave to round to fp8, which must end with its patch.
_setting = _compiled.Setting()


class Patch:
    """What `patch` returns. Call `undo`, or use it as a context manager."""

    def __init__(self, *, _always: bool, _allow_fp8: bool) -> None:
        self._always, self._allow_fp8 = _always, _allow_fp8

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


def patch(*, always: bool = False, allow_fp8: bool = False) -> Patch:
    """Routes PyTorch's attention to our kernels, in all threads, until the result is undone.

    That is `scaled_dot_product_attention` under any name, `nn.MultiheadAttention` and the transformer
    layers, in training and in eval. Varlen attention, jagged tensors, DTensors and context parallelism are
    served through PyTorch's fused operators. `stats` tells which calls were served. A function that is
    already compiled keeps its operators until `torch.compiler.reset()`.

    Args:
        always: also takes the calls of a program that has narrowed PyTorch to one back end, as with
            `sdpa_kernel(SDPBackend.MATH)`, and on sm_100 and sm_103 the 16-bit calls with no mask tensor,
            where PyTorch can use tensor cores that we cannot. Of nested patches, the latest decides.
        allow_fp8: as for `attention`, in calls of `scaled_dot_product_attention`. Code that was compiled
            under it is compiled again once it ends.
    """
    with _lock:
        _patches.append(made := Patch(_always=always, _allow_fp8=bool(allow_fp8)))
        _reinstall()
    return made


def _reinstall() -> None:
    _installed.close()
    _stats.is_patched = bool(_patches)
    if not _patches:
        _setting.change("", outdates_graphs=True)
        _compiled_narrowed.clear()
        return
    always, allow_fp8 = _patches[-1]._always, _patches[-1]._allow_fp8
    tag = f"+sdpa-tune-{__version__}{'-always' * always}{'-fp8' * allow_fp8}"
    _setting.change(tag, outdates_graphs=not allow_fp8)
    kernel = _routed(always, _operator(always, allow_fp8), _internals.attention_kernel)
    _installed.enter_context(_internals.attention_replaced(kernel, KEYS + KEYS_OF_NESTED))
    _installed.enter_context(fused_operators_routed(partial(_reason_to_leave_fused, always)))
    # These three go round the operator: a causal bias from the lower right, returned weights, and eval mode.
    dispatch = getattr(*_internals.causal_bias_attention())
    _replace(
        *_internals.causal_bias_attention(),
        staticmethod(_routed(always, _causal_bias(always, allow_fp8, dispatch), dispatch)),
    )
    _replace(F, "multi_head_attention_forward", _routed(always, _multi_head(always), pytorch_multi_head))
    _installed.enter_context(
        _internals.operator_intercepted("_native_multi_head_attention", partial(_fused_layer, always))
    )
    module = torch.nn.MultiheadAttention
    _replace(module, "merge_masks", _fast_path.with_shared_heads(module.merge_masks))
    # So do jagged tensors. They come through here to be counted if they reach no fused operator, which the
    # compiler would not do after the graph break of such a call.
    jagged = getattr(*_internals.jagged_attention())
    counted = _routed(always, partial(hand_over, JAGGED, jagged), jagged, is_packed=True)
    _replace(*_internals.jagged_attention(), torch.compiler.disable(counted))


def _replace(owner: object, name: str, replacement: object) -> None:
    _installed.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)


def _routed(
    always: bool, ours: Callable[..., Any], theirs: Callable[..., Any], *, is_packed: bool = False
) -> Callable[..., Any]:
    def attention(*arguments: Any, **keywords: Any) -> Any:
        if _is_pytorchs_own():
            return theirs(*arguments, **keywords)
        if not always and _is_narrowed():
            _note_narrowed(is_packed)
            return hand_over(NARROWED, theirs, *arguments, **keywords)
        return ours(*arguments, **keywords)

    # TorchScript compiles PyTorch's function, whose operator then comes to us.
    attention.__prepare_scriptable__ = lambda: theirs  # type: ignore[attr-defined]
    return attention


@constant_while_compiling
def _is_pytorchs_own() -> bool:
    """An exported program must run where we are not installed."""
    return is_handing_over() or _internals.is_exporting() or _internals.is_jit_tracing()


@constant_while_compiling
def _is_narrowed() -> bool:
    return _internals.count_attention_back_ends() == 1 and not _invariance.is_on


@constant_while_compiling
def _note_narrowed(is_packed: bool) -> None:
    if _internals.is_being_compiled() and not torch.backends.cuda.math_sdp_enabled():
        _compiled_narrowed.add(is_packed)


@constant_while_compiling
def _note_rounding() -> bool:
    _setting.note_graph()
    return True


@constant_while_compiling
def _is_outrun_on(device: torch.device) -> bool:
    return _devices.capability(device) in OUTRUN_ON and not _invariance.is_on


def _is_outrun(query: Tensor) -> bool:
    """For a call with no mask tensor."""
    return _is_outrun_on(query.device) and (
        query.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled(query.device.type)
    )


def _reason_to_leave(
    always: bool, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> str | None:
    if obstacle := _checks.obstacle(query, key, value, mask):
        return f"a tensor is {obstacle}"
    return OUTRUN if not always and mask is None and _is_outrun(query) else None


def _reason_to_leave_fused(always: bool, query: Tensor, has_mask: bool, is_packed: bool) -> str | None:
    if always or _invariance.is_on:
        return None
    if _is_narrowed() or (is_packed in _compiled_narrowed and not is_passing_down()):
        return NARROWED
    return OUTRUN if not has_mask and query.element_size() == 2 and _is_outrun_on(query.device) else None


def _family_for(query: Tensor) -> str | None:
    """The compiler's cache would keep a family that it was not told of. Its graphs look it up as they run."""
    return _family.forced if type(query) in PLAIN_TYPES else None


def _operator(always: bool, allow_fp8: bool) -> Callable[..., Tensor]:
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
        causal = "top_left" if is_causal else None
        given = (causal, scale, float(dropout_p), enable_gqa, _family_for(query))
        settings = (given, always, allow_fp8, _internals.attention_preferences())
        if results := attend_again((query, key, value, attn_mask, None), settings):
            return results[0]
        if reason := _reason_to_leave(always, query, key, value, attn_mask):
            arguments = (query, key, value, attn_mask, dropout_p, is_causal)
            # No operator runs while the call is compiled, so none can tell that it was reached.
            is_traced = reason == DTENSOR and _internals.is_being_compiled()
            if is_traced and not _back_ends.is_fused(query, key, value, attn_mask, Options(*given)):
                reason = _stats.unfused(reason)
            return hand_over(
                reason, _internals.attention_kernel, *arguments, scale=scale, enable_gqa=enable_gqa
            )
        options = Options(*given, layout=AS_PYTORCH, allow_fp8=allow_fp8 and _note_rounding())
        return attend(query, key, value, attn_mask, options, settings=settings)[0]

    return ours


def _causal_bias(always: bool, allow_fp8: bool, theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def ours(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        # PyTorch makes this an `is_causal` call of the operator, which comes to us.
        if corner_of_bias(attn_mask, is_causal) == "top_left":
            return theirs(*arguments)
        if reason := _reason_to_leave(always, query, key, value, None):
            return hand_over(reason, theirs, *arguments)
        scale = None if scale is None else float(scale)
        given = ("bottom_right", scale, float(dropout_p), enable_gqa, _family_for(query))
        options = Options(*given, layout=AS_PYTORCH, allow_fp8=allow_fp8 and _note_rounding())
        return attend(
            query, key, value, None, options, settings=(options, _internals.attention_preferences())
        )[0]

    return ours


def _multi_head(always: bool) -> Callable[..., Any]:
    if always:
        return multi_head_attention_forward
    names = list(inspect.signature(multi_head_attention_forward).parameters)

    def ours(*arguments: Any, **keywords: Any) -> Any:
        query = arguments[0] if arguments else keywords.get("query")
        if isinstance(query, Tensor) and _is_outrun(query):
            given = {**dict(zip(names, arguments, strict=False)), **keywords}
            is_hint_trusted = given.get("is_causal", False) and not given.get("need_weights", True)
            if given.get("key_padding_mask") is None and (given.get("attn_mask") is None or is_hint_trusted):
                return hand_over(OUTRUN, pytorch_multi_head, *arguments, **keywords)
        return multi_head_attention_forward(*arguments, **keywords)

    return ours


def _fused_layer(always: bool, theirs: Callable[[], Any], given: dict[str, Any]) -> Any:
    reason = NARROWED if not always and _is_narrowed() else _fast_path.reason_to_leave(**given)
    if not (reason or always) and given["mask"] is None and _is_outrun(given["query"]):
        reason = OUTRUN
    return hand_over(reason, theirs) if reason else _fast_path.multi_head_attention(**given)
