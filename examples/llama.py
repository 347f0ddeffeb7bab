"""A small random Llama from `transformers` on a left-padded batch: plain, patched, and on our back end.

A run on PyTorch's memory-efficient kernels shows how far rounding alone moves the results.
"""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

import sdpa_tune.transformers
from sdpa_tune.torch import Stats, patch, stats

VOCABULARY, LAYERS, DECODED = 512, 4, 4
# Each way's `attn_implementation`, and the context that it runs in.
WAYS: dict[str, tuple[str, Callable[[], AbstractContextManager[object]]]] = {
    "plain": ("sdpa", nullcontext),
    "efficient": ("sdpa", lambda: sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])),
    "patched": ("sdpa", patch),
    "back end": (sdpa_tune.transformers.register(), nullcontext),
}


class Run(NamedTuple):
    # The logits of the real tokens.
    prefill: Tensor
    decode: Tensor
    losses: Tensor
    step_ms: float
    calls: Stats

    def distances(self, other: "Run") -> tuple[float, float, float]:
        """The relative errors of the logits in prefill and decode, and the largest gap between the losses."""
        prefill = torch.dist(self.prefill, other.prefill) / other.prefill.norm()
        decode = torch.dist(self.decode, other.decode) / other.decode.norm()
        return prefill.item(), decode.item(), (self.losses - other.losses).abs().max().item()


def left_padded(batch: int, length: int, device: str) -> dict[str, Tensor]:
    """Rows that count upwards, the first with no padding and the last with the most."""
    places = torch.arange(length, device=device)
    real = places >= torch.linspace(0, 0.6 * length, batch, device=device).long()[:, None]
    tokens = (torch.randint(VOCABULARY, (batch, 1), device=device) + places) % VOCABULARY
    return {
        "input_ids": tokens * real,
        "attention_mask": real,
        "position_ids": (real.cumsum(1) - 1).clamp(min=0),
    }


@torch.no_grad()
def infer(model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    tokens, real, positions = inputs.values()
    cache, logits, start = None, [], 0
    for end in range(tokens.shape[1] - DECODED, tokens.shape[1] + 1):
        part = {"input_ids": tokens[:, start:end], "position_ids": positions[:, start:end]}
        with torch.autocast(tokens.device.type, torch.bfloat16):
            result = model(**part, attention_mask=real[:, :end], past_key_values=cache, use_cache=True)
        logits.append(result.logits[real[:, start:end]].float())
        cache, start = result.past_key_values, end
    return logits[0], torch.cat(logits[1:])


def train(model: Any, inputs: dict[str, Tensor], steps: int) -> tuple[Tensor, float]:
    # A row's first real token has nothing real to be predicted from.
    labels = inputs["input_ids"].masked_fill(inputs["position_ids"] == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast(labels.device.type, torch.bfloat16):
            loss = model(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # This waits for the whole step.
        losses.append(loss.item())
        times.append(1e3 * (time.perf_counter() - start))
    return torch.tensor(losses), statistics.median(times)


def report(way: str, runs: dict[str, Run]) -> None:
    run = runs[way]
    print(f"{way}: {run.step_ms:.1f} ms a training step (median of {len(run.losses)})\n  {run.calls}")
    print("  losses:", *(f"{loss:.3f}" for loss in run.losses))
    for other in list(runs)[:-1]:
        prefill, decode, losses = run.distances(runs[other])
        logits = f"logits off by {prefill:.2%} in prefill and {decode:.2%} in decode"
        print(f"  beside {other}: {logits}, losses by at most {losses:.4f}")
    print(flush=True)


def main(
    device: str = "cuda", heads: int = 16, batch: int = 4, length: int = 4096, steps: int = 50
) -> dict[str, Run]:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64 * heads,
        intermediate_size=176 * heads,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        max_position_embeddings=length,
    )
    torch.manual_seed(0)
    with torch.device(device):
        first = LlamaForCausalLM(config)
    inputs = left_padded(batch, length, device)
    print(f"{first.num_parameters():,} parameters under bf16 autocast, on {batch} rows of {length} tokens\n")
    runs = {}
    for way, (implementation, context) in WAYS.items():
        model = copy.deepcopy(first)
        model.set_attn_implementation(implementation)
        stats(reset=True)
        with context():
            runs[way] = Run(*infer(model.eval(), inputs), *train(model.train(), inputs, steps), stats())
        report(way, runs)
    return runs


if __name__ == "__main__":
    main()
