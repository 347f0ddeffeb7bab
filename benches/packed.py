"""Packed batches, beside PyTorch's varlen attention, and FlashAttention-3 where that can be imported.

    python benches/packed.py [PART OF A NAME]...

The method is that of compare.py. Ours is the measure of the others.
"""

import importlib
import importlib.util
import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import exp, log
from typing import Any, NamedTuple

import torch
from torch import Tensor

import features
from sdpa_tune import flash_attn_3

Varlen = Callable[..., Tensor]


class Batch(NamedTuple):
    # How many sequences there are, with lengths that are even on a logarithmic scale between two others.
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


def functions() -> dict[str, Varlen]:
    varlen = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    # Its operator has always taken grouped heads, but later releases must be told so.
    grouped = {"enable_gqa": True} if "enable_gqa" in (varlen.__kwdefaults__ or {}) else {}
    found: dict[str, Varlen] = {
        "sdpa-tune": flash_attn_3.flash_attn_varlen_func,
        "PyTorch": partial(varlen, **grouped),
    }
    if importlib.util.find_spec("flash_attn_interface"):
        found["FlashAttention-3"] = importlib.import_module("flash_attn_interface").flash_attn_varlen_func
    return found


def contenders(batch: Batch, device: str, sequences: int, trains: bool) -> features.Contenders:
    draw = random.Random(0)
    lengths = [round(exp(draw.uniform(log(batch.shortest), log(batch.longest)))) for _ in range(sequences)]
    lengths += [batch.outlier] * bool(batch.outlier)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    heads, heads_kv = batch.heads
    *inputs, out_grad = (
        torch.randn(sum(lengths), count, batch.head_dim, dtype=torch.bfloat16, device=device)
        for count in (heads, heads_kv, heads_kv, heads)
    )
    arguments: list[Any] = [it.requires_grad_(trains) for it in inputs]
    arguments += [offsets, offsets, max(lengths), max(lengths)]

    def step(function: Varlen) -> list[Tensor]:
        out = function(*arguments, window_size=batch.window)
        return list(torch.autograd.grad(out, inputs, out_grad)) if trains else [out]

    return {name: partial(step, function) for name, function in functions().items()}


CASES: features.Cases = {
    name + suffix: (partial(contenders, batch, trains=trains), batch.sequences)
    for trains, suffix in ((False, ""), (True, "-train"))
    for name, batch in BATCHES.items()
}

if __name__ == "__main__":
    features.main(CASES)
