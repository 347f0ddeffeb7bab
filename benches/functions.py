"""Score and mask functions, beside PyTorch's compiled FlexAttention with the same arguments.

    python benches/functions.py [PART OF A NAME]...

The method is that of compare.py. Ours is the measure. The block mask is built beforehand for both.
"""

import sys
from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import cases
import peers
from results import FLEX, OURS
from sdpa_tune.torch import flex_attention
from workloads import Mask, Rule, Workload

Shape = tuple[int, int, int, int]
# FlexAttention's default.
BLOCK = 128


class Variant(NamedTuple):
    score_mod: Callable[..., Tensor] | None = None
    mask_mod: Rule | None = None
    # The batch entries and heads that the block mask tells apart.
    mask_axes: tuple[int, int] = (1, 1)
    pytorchs_options: dict[str, Any] | None = None


def alibi(shape: Shape, device: str) -> Variant:
    heads = shape[1]
    slopes = torch.logspace(-8 / heads, -8, heads, base=2, device=device)
    return Variant(
        lambda score, entry, head, query, key: score + slopes[head] * (key - query),
        lambda entry, head, query, key: key <= query,
    )


def softcap_in_window(shape: Shape, device: str) -> Variant:
    window = Workload(shape, mask=Mask("window", shape[2] // 4))
    return Variant(lambda score, entry, head, query, key: 30 * (score / 30).tanh(), window.rule(device))


def relative_positions(shape: Shape, device: str) -> Variant:
    reach = 128
    table = torch.randn(shape[1], 2 * reach + 1, device=device)
    return Variant(
        lambda score, entry, head, query, key: (
            score + table[head, (key - query).clamp(-reach, reach) + reach]
        ),
        # More stages do not fit in Hopper's shared memory.
        pytorchs_options={"num_stages": 1},
    )


def prefix(shape: Shape, device: str) -> Variant:
    batch, _, length, _ = shape
    prefixes = torch.linspace(length // 40, length // 2, batch, device=device).int()
    return Variant(
        mask_mod=lambda entry, head, query, key: (key <= query) | (key < prefixes[entry]),
        mask_axes=(batch, 1),
    )


def documents(shape: Shape, device: str) -> Variant:
    return Variant(mask_mod=Workload(shape, mask=Mask("documents", 12)).rule(device))


def neighbourhoods(shape: Shape, device: str) -> Variant:
    """Of 13 by 13 in a square image, moved inwards at its edges."""
    side, radius = isqrt(shape[2]), 6

    def sees(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row, column = (it.clamp(radius, side - 1 - radius) for it in (query // side, query % side))
        return ((row - key // side).abs() <= radius) & ((column - key % side).abs() <= radius)

    return Variant(mask_mod=sees)


def every_fourth_key(shape: Shape, device: str) -> Variant:
    reach = shape[2] // 8

    def sees(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        distance = (query - key).abs()
        return (distance <= reach) & (distance % 4 == 0)

    return Variant(mask_mod=sees)


def block_diffusion(shape: Shape, device: str) -> Variant:
    """A noised sequence, then the clean one. A token sees its block of 32, and earlier clean blocks."""
    clean = shape[2] // 2

    def sees(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_earlier = key % clean // 32 < query % clean // 32
        return (query // 32 == key // 32) | (is_earlier & (key >= clean))

    return Variant(mask_mod=sees)


def random_blocks(shape: Shape, device: str) -> Variant:
    _, heads, length, _ = shape
    chosen = torch.rand(heads, length // BLOCK, length // BLOCK, device=device) < 0.1
    chosen.diagonal(dim1=1, dim2=2).fill_(True)
    return Variant(
        mask_mod=lambda entry, head, query, key: chosen[head, query // BLOCK, key // BLOCK],
        mask_axes=(1, heads),
    )


SHAPES: dict[Callable[[Shape, str], Variant], Shape] = {
    alibi: (4, 16, 4096, 128),
    softcap_in_window: (2, 16, 8192, 128),
    relative_positions: (8, 16, 2048, 64),
    prefix: (4, 16, 4096, 128),
    documents: (2, 16, 8192, 128),
    neighbourhoods: (2, 16, 9216, 64),
    every_fourth_key: (2, 16, 8192, 64),
    block_diffusion: (4, 16, 4096, 64),
    random_blocks: (1, 8, 12288, 128),
}


def contenders(
    make: Callable[[Shape, str], Variant], shape: Shape, device: str, length: int, trains: bool
) -> cases.Contenders:
    shape = (shape[0], shape[1], length, shape[3])
    variant = make(shape, device)
    *inputs, out_grad = Workload(shape, train=trains).tensors(device)
    blocks = None
    if variant.mask_mod:
        blocks = create_block_mask(variant.mask_mod, *variant.mask_axes, length, length, device)

    def step(function: Callable[..., Any], **options: object) -> list[Tensor]:
        out = function(*inputs, variant.score_mod, blocks, **options)
        return [out.detach(), *torch.autograd.grad(out, inputs, out_grad)] if trains else [out]

    return {
        OURS: partial(step, flex_attention),
        FLEX: partial(step, peers.pytorch_flex(), kernel_options=variant.pytorchs_options),
    }


CASES: cases.Cases = {
    make.__name__.replace("_", "-") + suffix: (partial(contenders, make, shape, trains=trains), shape[2])
    for trains, suffix in ((False, ""), (True, "-train"))
    for make, shape in SHAPES.items()
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES, are_rivals=True))
