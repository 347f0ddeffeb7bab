"""What uneven lengths and a loose bound cost a decoding step, beside as many keys spread evenly.

    python benches/caches.py [PART OF A NAME]...

The method is that of compare.py. Each call divides its own work, with no schedule made beforehand.
"""

import sys
from functools import partial

import torch
from torch import Tensor

import cases
from sdpa_tune.torch import attention, attention_with_cache

HEADS, HEADS_KV, DIM, PAGE = 16, 2, 128, 16
# Of all sequences but one, in which it is as many times longer as there are sequences and a quarter.
SHORT = 512
LOOSENESS = 40


def contenders(device: str, sequences: int, is_paged: bool) -> cases.Contenders:
    uneven = [SHORT * sequences * 5 // 4] + [SHORT] * (sequences - 1)
    even = [sum(uneven) // sequences] * sequences
    room = max(LOOSENESS * even[0], uneven[0])
    pages = -(-room // PAGE)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    query, (keys, values) = (
        normal(sequences, 1, HEADS, DIM),
        normal(2, sequences, pages * PAGE, HEADS_KV, DIM),
    )
    table = torch.arange(sequences * pages, dtype=torch.int32, device=device).view(sequences, pages)

    def step(lengths: Tensor, bound: int) -> list[Tensor]:
        if is_paged:
            caches = [it.view(-1, PAGE, HEADS_KV, DIM) for it in (keys, values)]
            return [
                attention_with_cache(
                    query, caches[0], caches[1], lengths, page_table=table[:, : -(-bound // PAGE)]
                )
            ]
        q, k, v = (it.transpose(1, 2) for it in (query, keys[:, :bound], values[:, :bound]))
        return [attention(q, k, v, key_lengths=lengths, enable_gqa=True)]

    batches = {"even": (even, even[0]), "loose bound": (even, room), "one long": (uneven, uneven[0])}
    return {
        name: partial(step, torch.tensor(lengths, dtype=torch.int32, device=device), bound)
        for name, (lengths, bound) in batches.items()
    }


CASES: cases.Cases = {
    "pages": (partial(contenders, is_paged=True), 64),
    "key-lengths": (partial(contenders, is_paged=False), 64),
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
