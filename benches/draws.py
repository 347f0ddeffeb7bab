"""What `survey.py` times: workloads drawn at random."""

import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import TypeVar

import torch

from workloads import CHANNELS_FIRST, FP16, FP32, HEADS_INSIDE_ROWS, Layout, Mask, Workload

Choice = TypeVar("Choice")

# Each choice with its weight.
GROUPS = {"forward": 7, "training": 8, "decoding": 3, "long-cache": 2}
DTYPES = {torch.bfloat16: 6, FP16: 3, FP32: 1}
USUAL_HEAD_DIMS = {32: 1, 64: 6, 128: 6, 256: 1}
HEADS_IN_A_GROUP = {1: 10, 2: 2, 3: 1, 4: 3, 7: 1, 8: 2, 16: 1}
LAYOUTS: dict[Layout, int] = {HEADS_INSIDE_ROWS: 6, "contiguous": 3, CHANNELS_FIRST: 1}

MOST_HEADS = 64
# In multiply-adds of QKᵀ.
LEAST_WORK, MOST_WORK = 1 << 20, 1 << 38
# Of Q and K together.
MOST_ELEMENTS = 1 << 28
# The second is for a line where they are in memory: as a bias, or in PyTorch's math back end.
MOST_SCORES, MOST_STORED_SCORES = 1 << 31, 1 << 28


def draw(seed: int) -> Iterator[tuple[str, str, Workload]]:
    """Endless lines, each with its group and name, and none twice."""
    random, seen = Random(seed), set[tuple[str, str]]()
    while True:
        group = _pick(random, GROUPS)
        kind = _kind(random, group)
        # Only sizes are drawn again, so that the limits make no kind rarer than its weight.
        while not _fits(workload := _sized(random, group, kind)):
            pass
        if (key := (group, name_of(workload))) not in seen:
            seen.add(key)
            yield *key, workload


def flash_takes(workload: Workload) -> bool:
    """Whether PyTorch's flash back end serves a drawn workload. Those are causal only if they are square."""
    return workload.dtype != FP32 and workload.mask is None and workload.layout != CHANNELS_FIRST


def name_of(workload: Workload) -> str:
    """In the notation of the tuner's tables."""
    (batch, heads, len_q, dim), (_, heads_kv, len_k, _), *_ = workload.shapes()
    mask = workload.mask
    parts = [
        {torch.bfloat16: "bf16", FP16: "fp16", FP32: "fp32"}[workload.dtype],
        f"b{batch}",
        f"h{heads}" + f"/{heads_kv}" * (heads_kv != heads),
        f"s{len_q}" + f"x{len_k}" * (len_k != len_q),
        f"d{dim}",
        "causal" * workload.causal,
        _spelling(mask) if mask else "",
        "dropout" * bool(workload.dropout),
        workload.layout * (workload.layout != HEADS_INSIDE_ROWS),
        "summed" * workload.summed,
    ]
    return " ".join(filter(None, parts))


def _spelling(mask: Mask) -> str:
    tensor = "-tensor" * (mask.pattern in ("causal", "window"))
    return mask.pattern + tensor + f":{mask.size}" * bool(mask.size) + ":min" * (mask.fill is not None)


def _kind(random: Random, group: str) -> Workload:
    """All but the batch, heads and lengths."""
    dtype = _pick(random, DTYPES)
    dim = _pick(random, USUAL_HEAD_DIMS) if random.random() < 0.6 else _odd_head_dim(random)
    kind = Workload((1, 1, 1, dim), dtype=dtype, layout=_pick(random, LAYOUTS))
    if group in ("decoding", "long-cache"):
        layout = HEADS_INSIDE_ROWS if kind.layout == CHANNELS_FIRST else kind.layout
        return replace(kind, layout=layout, mask=_pick(random, {None: 2, Mask("padding"): 1}))
    masks = {
        None: 14,
        Mask("padding"): 2,
        Mask("bias"): 1,
        Mask("causal", fill=torch.finfo(dtype).min): 1,
        Mask("window", _spread(random, 8, 1024)): 1,
        Mask("documents", _spread(random, 2, 16)): 1,
    }
    mask, train = _pick(random, masks), group == "training"
    return replace(
        kind,
        mask=mask,
        causal=mask is None and random.random() < 0.4,
        train=train,
        dropout=0.1 if train and random.random() < 0.2 else 0.0,
        summed=train and random.random() < 0.15,
    )


def _odd_head_dim(random: Random) -> int:
    """Mostly a multiple of 8. Any other leaves the rows unaligned."""
    return 8 * random.randint(1, 32) if random.random() < 0.8 else random.randint(9, 160)


def _sized(random: Random, group: str, kind: Workload) -> Workload:
    batch, heads_kv = _spread(random, 1, 1024), _spread(random, 1, 32)
    len_q = len_k = _spread(random, 8, 16384)
    if group == "decoding":
        len_q, len_k = _pick(random, {1: 9, 2: 1, 4: 1, 7: 1}), _spread(random, 128, 131072)
    elif group == "long-cache":
        batch, len_q, len_k = _spread(random, 1, 4), _spread(random, 16, 1024), _spread(random, 8192, 131072)
    elif not kind.causal and kind.mask in (None, Mask("padding"), Mask("bias")) and random.random() < 0.3:
        len_k = _spread(random, 8, 16384)
    heads = heads_kv * _pick(random, HEADS_IN_A_GROUP)
    query = (batch, heads, len_q, kind.query[3])
    return replace(kind, query=query, len_k=len_k, heads_kv=0 if heads == heads_kv else heads_kv)


def _fits(workload: Workload) -> bool:
    (batch, heads, len_q, dim), (_, heads_kv, len_k, _), *_ = workload.shapes()
    efficient_takes = heads == heads_kv and dim % 8 == 0 and workload.layout != CHANNELS_FIRST
    is_fused = efficient_takes or flash_takes(workload)
    scores = batch * heads * len_q * len_k
    # The math back end repeats K and V for each head of a group.
    elements = batch * (heads * len_q + (heads_kv if is_fused else heads) * len_k) * dim
    return (
        heads <= MOST_HEADS
        and (workload.mask is None or workload.mask.size < len_k)
        and LEAST_WORK <= scores * dim <= MOST_WORK
        and elements <= MOST_ELEMENTS
        and scores <= (MOST_SCORES if is_fused and workload.mask != Mask("bias") else MOST_STORED_SCORES)
    )


def _pick(random: Random, weights: dict[Choice, int]) -> Choice:
    return random.choices(list(weights), list(weights.values()))[0]


def _spread(random: Random, least: int, most: int) -> int:
    """Even on a logarithmic scale."""
    return round(least * math.pow(most / least, random.random()))
