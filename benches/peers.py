"""Other libraries' attention. FlashAttention-3 and FlashInfer race wherever they can be imported.

What the layers of a model would share, a plan or a schedule, is made in a contender's first call. So it is
not timed, and a library that refuses it fails alone.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from results import FLASH_3, FLASHINFER, FLASHINFER_BACK_ENDS, cause_of
from workloads import CHANNELS_FIRST, Workload

Attention = Callable[..., Tensor]

MODULES = {FLASH_3: "flash_attn_interface", FLASHINFER: "flashinfer"}
# Of keys and of values.
FLASHINFER_HEAD_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))
FLASHINFER_WORKSPACE_BYTES = 512 << 20


@cache
def _imported(library: str) -> ModuleType | Exception:
    try:
        return importlib.import_module(MODULES[library])
    # A build for another PyTorch or CUDA raises more than ImportError.
    except Exception as cause:
        return cause


def module_of(library: str) -> ModuleType | None:
    found = _imported(library)
    return None if isinstance(found, Exception) else found


def absences() -> list[str]:
    """A sentence for each library that cannot race."""
    return [
        f"{library} is absent ({cause_of(found)})."
        for library in MODULES
        if isinstance(found := _imported(library), Exception)
    ]


def pytorch_varlen() -> Attention:
    varlen = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # Its operator has always taken grouped heads, but later releases must be told so.
    return partial(varlen, enable_gqa=True) if "enable_gqa" in (varlen.__kwdefaults__ or {}) else varlen


def pytorch_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    # Past its limit of recompilations, the compiler would run the slow, unfused form.
    torch.compiler.reset()
    return torch.compile(flex_attention, dynamic=False)


def flashinfer(wrapper: str, device: str, *plan: Any, **options: Any) -> dict[str, Attention]:
    """The `run` of a wrapper that has this plan, on each back end: neither is always the faster."""
    if (library := module_of(FLASHINFER)) is None:
        return {}

    @cache
    def planned(back_end: str) -> Any:
        workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        made = getattr(library, wrapper)(workspace, backend=back_end)
        made.plan(*plan, **options)
        return made

    def run(back_end: str, *inputs: Any) -> Any:
        return planned(back_end).run(*inputs)

    return {who: partial(run, back_end) for who, back_end in FLASHINFER_BACK_ENDS.items()}


flashinfer_packed = partial(flashinfer, "BatchPrefillWithRaggedKVCacheWrapper")
flashinfer_paged = partial(flashinfer, "BatchPrefillWithPagedKVCacheWrapper")


def serving(workload: Workload, device: str) -> dict[str, Attention]:
    """Those that serve it, as functions of Q, K and V with PyTorch's axes."""
    (batch, heads, len_q, dim), _, (_, heads_kv, len_k, dim_v), _ = workload.shapes()
    is_plain = workload.mask is None and not workload.dropout and workload.layout != CHANNELS_FIRST
    # Their causality starts from the bottom right, and PyTorch's from the top left.
    if not is_plain or workload.dtype.itemsize != 2 or (workload.causal and len_q != len_k):
        return {}
    found: dict[str, Attention] = {}
    if flash := module_of(FLASH_3):
        # With 0 it may split the keys, which decoding needs.
        found[FLASH_3] = partial(
            flash.flash_attn_func, causal=workload.causal, num_splits=int(workload.train)
        )
    if not workload.train and (dim, dim_v) in FLASHINFER_HEAD_DIMS:
        entries = torch.arange(batch + 1, dtype=torch.int32, device=device)
        plan = (entries * len_q, entries * len_k, heads, heads_kv, dim, dim_v)
        runs = flashinfer_packed(device, *plan, causal=workload.causal, q_data_type=workload.dtype)
        found |= {who: partial(_packed, run) for who, run in runs.items()}
    return {who: partial(_heads_inside_rows, function) for who, function in found.items()}


def _heads_inside_rows(function: Attention, *inputs: Tensor) -> Tensor:
    return function(*(it.transpose(1, 2) for it in inputs)).transpose(1, 2)


def _packed(function: Attention, *inputs: Tensor) -> Tensor:
    return function(*(it.flatten(0, 1) for it in inputs)).view(*inputs[0].shape[:-1], -1)
