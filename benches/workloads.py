"""What `compare.py` times, and the tensors of each. Also the lengths of the other programs' batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from math import exp, log
from random import Random
from typing import Literal

import torch
from torch import Tensor

# Whether a key is visible, from indices of batch, head, query and key. FlexAttention takes this form.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Pattern = Literal["all-true", "window", "causal", "padding", "documents", "random", "bias"]
Layout = Literal["heads-inside-rows", "contiguous", "channels-first"]
# As a projection leaves them, and as a convolution does.
HEADS_INSIDE_ROWS: Layout = "heads-inside-rows"
CHANNELS_FIRST: Layout = "channels-first"
# The axes of batch, heads, length and head dim, from the outermost in memory.
_ORDERS = {HEADS_INSIDE_ROWS: (0, 2, 1, 3), "contiguous": (0, 1, 2, 3), CHANNELS_FIRST: (0, 1, 3, 2)}


@dataclass(frozen=True)
class Mask:
    pattern: Pattern
    # The width of a window, or the number of documents.
    size: int = 0
    # What a mask of floats has at hidden keys. None makes it boolean.
    fill: float | None = None


@dataclass(frozen=True)
class Workload:
    # Batch, heads, length and head dim.
    query: tuple[int, int, int, int]
    # These three are the query's unless given.
    len_k: int = 0
    heads_kv: int = 0
    head_dim_v: int = 0
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    mask: Mask | None = None
    dropout: float = 0.0
    # The backward pass is timed together with the forward one.
    train: bool = False
    # The loss is the output's sum, whose gradient has strides of 0.
    summed: bool = False
    layout: Layout = HEADS_INSIDE_ROWS

    def shapes(self) -> list[tuple[int, int, int, int]]:
        """Of Q, K, V and the output."""
        batch, heads, len_q, dim = self.query
        cache, dim_v = (batch, self.heads_kv or heads, self.len_k or len_q), self.head_dim_v or dim
        return [self.query, (*cache, dim), (*cache, dim_v), (batch, heads, len_q, dim_v)]

    def tensors(self, device: str) -> list[Tensor]:
        """Q, K, V and the output's gradient."""
        *inputs, grad = (
            torch.empty_permuted(it, _ORDERS[self.layout], dtype=self.dtype, device=device).normal_()
            for it in self.shapes()
        )
        return [*(it.requires_grad_(self.train) for it in inputs), grad]

    def flops(self) -> float:
        """Causality halves the count, and a mask tensor leaves it whole. Backward is 2.5 times forward."""
        (batch, heads, len_q, dim), _, (_, _, len_k, dim_v), _ = self.shapes()
        scores = batch * heads * len_q * len_k / (2 if self.causal else 1)
        return scores * (dim + dim_v) * (7 if self.train else 2)

    def rule(self, device: str) -> Rule | None:
        batch, _, len_k, _ = self.shapes()[1]
        match self.mask:
            case Mask("window", width):
                return lambda entry, head, query, key: (key <= query) & (key > query - width)
            case Mask("causal"):
                return lambda entry, head, query, key: key <= query
            case Mask("padding"):
                real = torch.linspace(len_k // 4, len_k, batch, device=device).long()
                return lambda entry, head, query, key: key < real[entry]
            case Mask("documents", count):
                # Each is longer than the one before.
                number = (count * (torch.arange(len_k, device=device) / len_k) ** (2 / 3)).long()
                return lambda entry, head, query, key: (key <= query) & (number[key] == number[query])
        return None

    def mask_tensor(self, device: str) -> Tensor | None:
        if self.mask is None:
            return None
        (batch, heads, len_q, _), (_, _, len_k, _), *_ = self.shapes()
        if self.mask.pattern == "bias":
            return torch.randn(1, heads, len_q, len_k, dtype=self.dtype, device=device)
        if rule := self.rule(device):
            axes = [torch.arange(size, device=device) for size in (batch, 1, len_q, len_k)]
            seen = rule(*(it.view(-1, *[1] * (3 - axis)) for axis, it in enumerate(axes)))
            seen = seen.view((1,) * (4 - seen.dim()) + seen.shape)
        else:
            seen = torch.ones(1, 1, len_q, len_k, dtype=torch.bool, device=device)
            if self.mask.pattern == "random":
                seen.bernoulli_(0.5)
        if self.mask.fill is None:
            return seen
        return torch.zeros_like(seen, dtype=self.dtype).masked_fill_(~seen, self.mask.fill)


def spread_lengths(count: int, shortest: int, longest: int) -> list[int]:
    """Even on a logarithmic scale, and the same in every run."""
    draw = Random(0)
    return [round(exp(draw.uniform(log(shortest), log(longest)))) for _ in range(count)]


def offsets_of(lengths: list[int], device: str) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _sweep(dims: list[int], lengths: list[int], train: bool) -> Iterator[tuple[str, Workload]]:
    """16,384 tokens at a hidden size of 2,048, as papers on attention report."""
    for dim, causal, length in product(dims, (False, True), lengths):
        name = f"d{dim}-s{length >> 10}k" + ("-causal" if causal else "")
        yield name, Workload((16384 // length, 2048 // dim, length, dim), causal=causal, train=train)


def _grouped(shape: tuple[int, int, int, int], heads_kv: int) -> Workload:
    return Workload(shape, heads_kv=heads_kv, causal=True, train=True)


FP16, FP32 = torch.float16, torch.float32
_LENGTHS = [1024, 4096, 16384]
_DOCUMENTS = Workload((2, 16, 8192, 128), mask=Mask("documents", 12))
_SINGLE = Workload((4, 16, 2048, 64), dtype=FP32)
_BAND = Workload((256, 8, 64, 16), mask=Mask("window", 8, -torch.inf))

GROUPS: dict[str, dict[str, Workload]] = {
    "dense": dict(_sweep([64, 128, 256], _LENGTHS, train=False)),
    "train": {
        **dict(_sweep([64, 128], _LENGTHS, train=True)),
        **dict(_sweep([256], [4096], train=True)),
        "gqa-8k-causal": Workload((2, 32, 8192, 128), heads_kv=8, causal=True, train=True),
        "dropout-1k-causal": Workload((16, 12, 1024, 64), causal=True, dropout=0.1, train=True),
    },
    "grouped": {
        "32on8-2k": _grouped((4, 32, 2048, 128), 8),
        "28on4-3k": _grouped((2, 28, 3072, 128), 4),
        "16on2-1k": _grouped((8, 16, 1024, 128), 2),
        "8on1-16k": _grouped((1, 8, 16384, 128), 1),
        "64on8-4k-d64": _grouped((2, 64, 4096, 64), 8),
        "8on4-4k-d256": _grouped((2, 8, 4096, 256), 4),
    },
    "models": {
        "gqa-prefill-8k": Workload((1, 32, 8192, 128), heads_kv=8, causal=True),
        "gqa-prefill-1500": Workload((1, 32, 1500, 128), heads_kv=8, causal=True),
        "latent-192-128": Workload((1, 128, 4096, 192), head_dim_v=128, causal=True),
        "image-dit-4608": Workload((1, 24, 4608, 128)),
        "vit-197": Workload((128, 12, 197, 64)),
        "vision-d72": Workload((32, 16, 729, 72)),
        "unet-d40": Workload((4, 8, 4096, 40), dtype=FP16),
        "cross-77": Workload((8, 10, 4096, 64), len_k=77, dtype=FP16),
        "speech-1500": Workload((8, 20, 1500, 64), dtype=FP16),
    },
    "masks": {
        "all-true-50345": Workload((1, 16, 50345, 128), mask=Mask("all-true")),
        "window-1024": Workload((2, 16, 8192, 128), mask=Mask("window", 1024)),
        "causal-finfo-min": Workload(
            (4, 16, 4096, 128), mask=Mask("causal", fill=torch.finfo(torch.bfloat16).min)
        ),
        "padding": Workload((32, 16, 1024, 64), mask=Mask("padding")),
        "documents": _DOCUMENTS,
        "bias": Workload((8, 16, 2048, 64), mask=Mask("bias")),
        "random": Workload((4, 16, 4096, 128), mask=Mask("random")),
        "documents-train": replace(_DOCUMENTS, train=True),
    },
    "decode": {
        "b1-32k": Workload((1, 32, 1, 128), len_k=32768, heads_kv=8),
        "b32-4k": Workload((32, 32, 1, 128), len_k=4096, heads_kv=8),
        "b8-8k-q4": Workload((8, 32, 4, 128), len_k=8192, heads_kv=8),
        "b16-4k-padding": Workload((16, 32, 1, 128), len_k=4096, heads_kv=8, mask=Mask("padding")),
    },
    "fp32": {
        "d64-2k": _SINGLE,
        "d128-2k-causal": Workload((4, 16, 2048, 128), dtype=FP32, causal=True),
        "d64-2k-train": replace(_SINGLE, train=True),
    },
    "small": {
        "window-d16": _BAND,
        "window-d16-train": replace(_BAND, train=True),
        "cross-20x10": Workload((32, 8, 20, 64), len_k=10, dtype=FP32, mask=Mask("causal", fill=-torch.inf)),
        "tiny-8x8": Workload((1, 1, 8, 8), dtype=FP32, mask=Mask("window", 4)),
    },
}
