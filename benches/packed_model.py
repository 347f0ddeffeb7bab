"""A training step of a two-layer Qwen3 on a packed batch, under our back end and PyTorch's varlen attention.

    python benches/packed_model.py [--tokens 131072]

The layers attend as Qwen3-8B's do. It fails unless the results agree, and ours takes less time and at
most 5% more memory.
"""

import argparse
import random
import sys
import time
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen
from transformers import AttentionInterface, Qwen3Config, Qwen3ForCausalLM

import timing
from sdpa_tune.transformers import register

SIZES = {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SHORTEST, LONGEST = 256, 8192
ROUNDS = 5
MOST_MEMORY = 1.05
# Relative to a result's norm. Two right runs in bfloat16 differ by about 1%.
MOST_DIFFERENCE = 0.05


def by_varlen(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """It copies nothing: the operator takes grouped heads, though only later releases must be told so."""
    options = {"scale": given["scaling"], "window_size": (-1, 0)}
    if "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or {}):
        options["enable_gqa"] = True
    attend: Any = partial(varlen.varlen_attn, **options)
    lengths = (given[it] for it in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    return attend(*(it.squeeze(0).transpose(0, 1) for it in (query, key, value)), *lengths).unsqueeze(0), None


def packed_batch(tokens: int, device: str) -> dict[str, Any]:
    """As `DataCollatorWithFlattening` makes it."""
    draw, lengths = random.Random(0), list[int]()
    while left := tokens - sum(lengths):
        lengths.append(min(draw.randint(SHORTEST, LONGEST), left))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    ids = torch.randint(SIZES["vocab_size"], (1, tokens), device=device)
    positions = torch.cat([torch.arange(it) for it in lengths]).unsqueeze(0).to(device)
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(positions == 0, -100),
        "position_ids": positions,
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets.clone(),
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def step(model: Any, back_end: str, batch: dict[str, Any]) -> list[Tensor]:
    """A sample of the logits, and every gradient."""
    model.config._attn_implementation = back_end
    output = model(**batch, use_cache=False)
    loss, logits = output.loss, output.logits[:, ::61].detach().clone()
    del output
    return [logits, *torch.autograd.grad(loss, list(model.parameters()))]


def step_ms(call: timing.Call) -> float:
    """By the wall clock, as making the masks waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def compare(tokens: int, device: str) -> bool:
    torch.manual_seed(0)
    # With no mask function of its own, it is given no mask.
    AttentionInterface.register("varlen", by_varlen)
    with torch.device(device):
        model = Qwen3ForCausalLM(Qwen3Config(**SIZES, max_position_embeddings=LONGEST)).bfloat16()
    batch = packed_batch(tokens, device)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: "
        f"{tokens} tokens in {len(batch['cu_seq_lens_q']) - 1} documents",
        flush=True,
    )
    back_ends = {"sdpa-tune": register(), "PyTorch varlen": "varlen"}
    calls = {name: partial(step, model, it, batch) for name, it in back_ends.items()}
    results, peaks = {}, {}
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        results[name] = [it.cpu().float() for it in call()]
        peaks[name] = torch.cuda.max_memory_allocated()
    times = timing.race({name: partial(step_ms, call) for name, call in calls.items()}, ROUNDS)
    for name in calls:
        print(f"{name:16}{times[name]:9.1f} ms{peaks[name] / 2**30:9.2f} GiB")

    ours, theirs = calls
    pairs = zip(results[ours], results[theirs], strict=True)
    difference = torch.stack([(one - other).norm() / other.norm() for one, other in pairs]).max().item()
    time_ratio, memory_ratio = times[ours] / times[theirs], peaks[ours] / peaks[theirs]
    checks = {
        f"logits and gradients differ by at most {difference:.2%}": difference <= MOST_DIFFERENCE,
        f"{time_ratio:.3f} of the time": time_ratio < 1,
        f"{memory_ratio:.3f} of the memory": memory_ratio <= MOST_MEMORY,
    }
    for text, holds in checks.items():
        print("ok    " if holds else "FAILED", text)
    return all(checks.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=131072)
    sys.exit(not compare(parser.parse_args().tokens, "cuda"))
