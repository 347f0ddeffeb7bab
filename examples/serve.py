"""Serves a small model by continuous batching, compares its tokens with eager attention's, and times it.

python examples/serve.py [MODEL]
"""

import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from sdpa_tune.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By default the cache fills the GPU, and the library warms its graphs up on one sequence of that length.
CACHE = {"num_blocks": 1024, "max_batch_tokens": 2048}
TOPICS = ("the sea", "a lighthouse keeper", "why the sky is blue", "baking bread", "prime numbers")


def serve(
    model: Any, back_end: str, prompts: list[list[int]], new_tokens: int, **settings: Any
) -> list[list[int]]:
    """Greedily, so that back ends can be compared."""
    model.set_attn_implementation(back_end)
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(**settings),
        progress_bar=False,
    )
    failures = {it.error for it in results.values()} - {None}
    if failures or len(results) < len(prompts):
        raise RuntimeError(f"{back_end} served {len(results)} of {len(prompts)} requests: {failures}")
    by_prompt = {tuple(it.prompt_ids): it.generated_tokens for it in results.values()}
    return [by_prompt[tuple(it)] for it in prompts]


def main(name: str, requests: int = 200, new_tokens: int = 128) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.cuda()
    texts = [
        f"Request {it}. " + f"Tell me about {TOPICS[it % 5]}. " * (1 + it % 37) for it in range(requests)
    ]
    prompts = tokenizer(texts)["input_ids"]

    # In 16 bits, rounding would decide between tokens that are nearly as likely.
    ours, eager = (serve(model, it, prompts[:16], 32, **CACHE) for it in (register(), "paged|eager"))
    print(f"{sum(a == b for a, b in zip(ours, eager, strict=True))} of 16 answers are eager's")
    print(repr(texts[0]), "->", repr(tokenizer.decode(ours[0])))

    model.bfloat16()
    for back_end in ("sdpa", register()):
        # The first run compiles what it needs.
        serve(model, back_end, prompts, new_tokens, **CACHE)
        start = time.perf_counter()
        tokens = sum(map(len, serve(model, back_end, prompts, new_tokens, **CACHE)))
        print(f"{back_end}: {tokens / (time.perf_counter() - start):.0f} tokens a second")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
