"""What single features cost: each is timed beside the call without it, or else beside PyTorch.

    python benches/features.py [PART OF A NAME]...

The method is that of compare.py. The first contender of a case is the measure of the others.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import cases
import peers
from cases import Cases, Contenders
from results import FLASH_3
from sdpa_tune import flash_attn_3
from sdpa_tune.torch import attention, prepare_mask
from timing import Call
from workloads import Mask, Workload


def all_true(device: str, length: int) -> Contenders:
    workload = Workload((1, 16, length, 128), mask=Mask("all-true"))
    inputs, mask = workload.tensors(device)[:3], workload.mask_tensor(device)
    assert mask is not None
    masks = {"no mask": None, "mask": mask, "prepared mask": prepare_mask(mask)}
    return {name: _forward(attention, *inputs, attn_mask=it) for name, it in masks.items()}


def static_cache(device: str, length: int) -> Contenders:
    inputs = Workload((1, 32, 1, 128), len_k=length, heads_kv=8).tensors(device)[:3]
    keys = torch.arange(length, device=device).view(1, 1, 1, -1)
    masks = {"all visible": keys < length, "2% visible": keys < length // 50}
    return {name: _forward(attention, *inputs, attn_mask=it, enable_gqa=True) for name, it in masks.items()}


def fp8_cache(device: str, length: int) -> Contenders:
    q, k, v, _ = Workload((32, 32, 1, 128), len_k=length, heads_kv=8).tensors(device)
    return {
        name: _forward(attention, q, k.to(dtype), v.to(dtype), enable_gqa=True, allow_lowp_kv=True)
        for name, dtype in {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}.items()
    }


def fp8_products(device: str, length: int, head_dim: int, causal: bool) -> Contenders:
    """On 16k tokens or 8 rows, whichever is less. FlashAttention-3 races too if it can be imported."""
    workload = Workload((min(16384 // length, 8), 2048 // head_dim, length, head_dim))
    inputs = [it.transpose(1, 2) for it in workload.tensors(device)[:3]]
    rounded = [it.to(torch.float8_e4m3fn) for it in inputs]
    found = {
        "fp8": _forward(flash_attn_3.flash_attn_func, *rounded, causal=causal),
        "bf16": _forward(flash_attn_3.flash_attn_func, *inputs, causal=causal),
    }
    if flash := peers.module_of(FLASH_3):
        found[FLASH_3] = _forward(flash.flash_attn_func, *rounded, causal=causal)
    return found


def deterministic(device: str, length: int, causal: bool) -> Contenders:
    """Backward alone, on 16k tokens or 16 rows, whichever is less."""
    q, k, v, out_grad = Workload((min(16384 // length, 16), 16, length, 128), train=True).tensors(device)
    out = attention(q, k, v, is_causal=causal)

    def backward(repeatable: bool) -> list[Tensor]:
        torch.use_deterministic_algorithms(repeatable)
        try:
            return list(torch.autograd.grad(out, (q, k, v), out_grad, retain_graph=True))
        finally:
            torch.use_deterministic_algorithms(False)

    return {"usual": partial(backward, False), "deterministic": partial(backward, True)}


def trained_bias(device: str, length: int) -> Contenders:
    """Forward and backward, with the lowest number above the diagonal."""
    *inputs, out_grad = Workload((8, 16, length, 64), train=True).tensors(device)
    bias = torch.randn(1, 16, length, length, dtype=out_grad.dtype, device=device)
    bias.masked_fill_(torch.ones_like(bias, dtype=torch.bool).triu(1), torch.finfo(bias.dtype).min)
    inputs.append(bias.requires_grad_())

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        return list(torch.autograd.grad(function(*inputs), inputs, out_grad))

    return {"PyTorch": partial(step, F.scaled_dot_product_attention), "sdpa-tune": partial(step, attention)}


def wide_head(device: str, length: int, dtype: torch.dtype) -> Contenders:
    inputs = Workload((1, 1, length, 512), dtype=dtype).tensors(device)[:3]
    return {
        "PyTorch": _forward(F.scaled_dot_product_attention, *inputs),
        "sdpa-tune": _forward(attention, *inputs),
    }


def _forward(function: Callable[..., Tensor], *inputs: Tensor, **options: object) -> Call:
    return lambda: [function(*inputs, **options)]


CASES: Cases = {
    "all-true-50345": (all_true, 50345),
    "static-cache-32k": (static_cache, 32768),
    "fp8-b32-4k": (fp8_cache, 4096),
    **{
        f"fp8-d{dim}-s{length >> 10}k{suffix}": (partial(fp8_products, head_dim=dim, causal=causal), length)
        for dim in (128, 256)
        for causal, suffix in ((False, ""), (True, "-causal"))
        for length in (2048, 16384)
    },
    **{
        f"deterministic-s{length >> 10}k{suffix}": (partial(deterministic, causal=causal), length)
        for causal, suffix in ((False, ""), (True, "-causal"))
        for length in (1024, 4096, 16384)
    },
    "trained-bias-2k": (trained_bias, 2048),
    "d512-bf16": (partial(wide_head, dtype=torch.bfloat16), 16384),
    "d512-fp32": (partial(wide_head, dtype=torch.float32), 16384),
}


if __name__ == "__main__":
    sys.exit(cases.main(CASES))
