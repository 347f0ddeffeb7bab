"""Packed batches, beside PyTorch's varlen attention, and FlashAttention-3 and FlashInfer if present.

    python benches/packed.py [PART OF A NAME]...

The method is that of compare.py. Ours is the measure of the others.
"""

import sys
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import cases
import peers
from results import FLASH_3, OURS
from sdpa_tune import flash_attn_3
from workloads import offsets_of, spread_lengths


class Batch(NamedTuple):
    sequences: int
    shortest: int
    longest: int
    heads: tuple[int, int] = (32, 8)
    head_dim: int = 128
    # Keys before and after the diagonal; -1 is all.
    window: tuple[int, int] = (-1, 0)
    # The length of one more sequence.
    outlier: int = 0


BATCHES = {
    "documents": Batch(24, 100, 2500),
    "one-long": Batch(30, 100, 2000, outlier=14000),
    "many-short": Batch(200, 20, 250),
    "passages": Batch(160, 60, 512, (12, 12), 64, (-1, -1)),
    "sentences": Batch(1000, 8, 90, (12, 12), 64, (-1, -1)),
    "window-128": Batch(8, 500, 6000, (64, 8), 64, (127, 0)),
}


def contenders(batch: Batch, device: str, sequences: int, trains: bool) -> cases.Contenders:
    lengths = spread_lengths(sequences, batch.shortest, batch.longest) + [batch.outlier] * bool(batch.outlier)
    offsets, longest = offsets_of(lengths, device), max(lengths)
    heads, heads_kv = batch.heads
    *inputs, out_grad = (
        torch.randn(sum(lengths), count, batch.head_dim, dtype=torch.bfloat16, device=device)
        for count in (heads, heads_kv, heads_kv, heads)
    )
    inputs = [it.requires_grad_(trains) for it in inputs]

    def step(function: peers.Attention, *packing: object, **options: object) -> list[Tensor]:
        out = function(*inputs, *packing, **options)
        return [out.detach(), *torch.autograd.grad(out, inputs, out_grad)] if trains else [out]

    functions = {OURS: flash_attn_3.flash_attn_varlen_func, "PyTorch": peers.pytorch_varlen()}
    if flash := peers.module_of(FLASH_3):
        functions[FLASH_3] = flash.flash_attn_varlen_func
    found: cases.Contenders = {
        who: partial(step, function, offsets, offsets, longest, longest, window_size=batch.window)
        for who, function in functions.items()
    }
    if not trains:
        before, after = batch.window
        plan = (offsets, offsets, heads, heads_kv, batch.head_dim)
        options = {"causal": after == 0, "window_left": before, "q_data_type": out_grad.dtype}
        found |= {
            who: partial(step, run) for who, run in peers.flashinfer_packed(device, *plan, **options).items()
        }
    return found


CASES: cases.Cases = {
    name + suffix: (partial(contenders, batch, trains=trains), batch.sequences)
    for trains, suffix in ((False, ""), (True, "-train"))
    for name, batch in BATCHES.items()
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES, are_rivals=True))
