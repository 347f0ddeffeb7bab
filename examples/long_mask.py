"""A mask that is all True on 50,345 tokens, beside PyTorch's back ends. It needs about 16 GiB."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_tune.torch import scaled_dot_product_attention

BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def measure(name: str, call: Callable[[], Tensor]) -> Tensor:
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    out = call()
    end.record()
    end.synchronize()
    memory = (torch.cuda.max_memory_allocated() - before) / 2**30
    print(f"{name:20} {start.elapsed_time(end):7.1f} ms {memory:6.2f} GiB")
    return out


def main(length: int = 50_345) -> dict[str, Tensor]:
    q, k, v = (torch.randn(1, 16, length, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device="cuda")
    outs = {
        "sdpa-tune": measure("sdpa-tune", partial(scaled_dot_product_attention, q, k, v, mask)),
        "no mask": measure("PyTorch, no mask", partial(F.scaled_dot_product_attention, q, k, v)),
    }
    for back_end in BACK_ENDS:
        try:
            with sdpa_kernel(back_end), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outs[back_end.name] = measure(
                    back_end.name, partial(F.scaled_dot_product_attention, q, k, v, mask)
                )
        except RuntimeError as refusal:
            print(f"{back_end.name:20} {str(refusal).partition('.')[0]}")
    return outs


if __name__ == "__main__":
    main()
