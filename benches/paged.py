"""Steps and prompts on a paged cache, beside FlashAttention-3 and FlashInfer where they can be imported.

    python benches/paged.py [PART OF A NAME]...

The method is that of compare.py. Ours is the measure of the others. Pages lie in random order, and each
contender makes its schedule beforehand, as the layers of a model would share one.
"""

import sys
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import cases
import peers
from results import FLASH_3, OURS
from sdpa_tune import flash_attn_3
from workloads import offsets_of, spread_lengths

HEADS, HEADS_KV, DIM = 32, 8, 128


class Batch(NamedTuple):
    sequences: int
    # Of the keys that a sequence has before its queries.
    fewest: int
    most: int
    queries: int = 1
    page: int = 16
    # The length of a new prompt beside them.
    prompt: int = 0


BATCHES = {
    "steps-1": Batch(1, 32768, 32768),
    "steps-4": Batch(4, 500, 2000),
    "steps-64": Batch(64, 200, 8000),
    "steps-64-page-256": Batch(64, 200, 8000, page=256),
    "steps-256-short": Batch(256, 30, 1000),
    "speculative-32": Batch(32, 1000, 8000, queries=4),
    "chunks-8": Batch(8, 1000, 8000, queries=512),
    "prompt-among-steps": Batch(63, 200, 8000, prompt=2048),
}


def contenders(batch: Batch, device: str, sequences: int) -> cases.Contenders:
    prompts = [batch.prompt] * bool(batch.prompt)
    queries = [batch.queries] * sequences + prompts
    keys = [it + batch.queries for it in spread_lengths(sequences, batch.fewest, batch.most)] + prompts
    pages = [-(-it // batch.page) for it in keys]
    offsets, lengths = offsets_of(queries, device), offsets_of(keys, device).diff()
    order = torch.randperm(sum(pages), dtype=torch.int32, device=device)
    table = pad_sequence(list(order.split(pages)), batch_first=True)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    query = normal(sum(queries), HEADS, DIM)
    caches = tuple(normal(sum(pages), batch.page, HEADS_KV, DIM) for _ in range(2))
    # A single query sees all its keys anyway.
    causal = max(queries) > 1
    shared = {"cache_seqlens": lengths, "cu_seqlens_q": offsets, "causal": causal}

    @cache
    def schedule(interface: ModuleType) -> Any:
        sizes = (len(keys), max(queries), max(pages) * batch.page, HEADS, HEADS_KV, DIM)
        return interface.get_scheduler_metadata(*sizes, page_size=batch.page, **shared)

    def through(interface: ModuleType) -> list[Tensor]:
        given = {"page_table": table, "max_seqlen_q": max(queries), "scheduler_metadata": schedule(interface)}
        return [interface.flash_attn_with_kvcache(query, *caches, **given, **shared)]

    def through_flashinfer(run: peers.Attention) -> list[Tensor]:
        return [run(query, caches)]

    interfaces = {OURS: flash_attn_3, FLASH_3: peers.module_of(FLASH_3)}
    found: cases.Contenders = {who: partial(through, it) for who, it in interfaces.items() if it}
    keys_in_last_page = (lengths - 1) % batch.page + 1
    plan = (offsets, offsets_of(pages, device), order, keys_in_last_page, HEADS, HEADS_KV, DIM, batch.page)
    runs = peers.flashinfer_paged(device, *plan, causal=causal, q_data_type=query.dtype)
    return found | {who: partial(through_flashinfer, run) for who, run in runs.items()}


CASES: cases.Cases = {name: (partial(contenders, batch), batch.sequences) for name, batch in BATCHES.items()}

if __name__ == "__main__":
    sys.exit(cases.main(CASES, are_rivals=True))
