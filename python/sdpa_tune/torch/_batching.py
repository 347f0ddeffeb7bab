"""The operators under `vmap`: the mapped axis becomes one more axis before the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_tune.torch._operands import BACKWARD_INPUTS, INPUTS, KEPT, UPSTREAM, named
from sdpa_tune.torch._options import Options, asked_for, options_from
from sdpa_tune.torch._shapes import Sizes, axis_sizes, padded, shape_of


def forward(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], int]:
    options = options_from(arguments)
    samples = _Samples(info.batch_size, INPUTS, arguments, dims, options)
    results = torch.ops.sdpa_tune.attention(*samples.stacked(repeated=["q"]), *options)
    shapes = [shape_of(name, samples.sizes) for name in (*asked_for(options), "stats")]
    return samples.unpadded(results, shapes), 0


def backward(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Any, ...], ...]:
    options, wanted = options_from(arguments), arguments[len(BACKWARD_INPUTS)]
    samples = _Samples(info.batch_size, BACKWARD_INPUTS, arguments, dims, options)
    names = [INPUTS[place] for place in wanted]
    # Each sample has its own gradient of an input that all of them share.
    tensors = samples.stacked(repeated=[*UPSTREAM, *KEPT, *names])
    grads = torch.ops.sdpa_tune.attention_backward(*tensors, wanted, *options)
    shaped = samples.unpadded(grads, [samples.shape(name) for name in names])
    fillers = grads[len(names) :]
    return (*shaped, *fillers), (0,) * len(shaped) + (None,) * len(fillers)


class _Samples:
    """An operator's tensors, and the axis that each is mapped over, if any."""

    def __init__(
        self,
        count: int,
        names: tuple[str, ...],
        arguments: Sequence[Any],
        dims: Sequence[Any],
        options: Options,
    ) -> None:
        self._count, self._names = count, names
        self._tensors = named(names, tuple(arguments))
        self._dims: dict[str, int | None] = dict(zip(names, dims, strict=False))
        q, k, v = (self.shape(name) for name in "qkv")
        self.sizes = axis_sizes(q, k, v, options)
        # The mapped axis must come before a batch and heads.
        self._padded_sizes: Sizes = axis_sizes(padded(q, 4), k, v, options)

    def shape(self, name: str) -> tuple[int, ...]:
        """In one sample."""
        return tuple(size for axis, size in enumerate(self._tensors[name].shape) if axis != self._dims[name])

    def stacked(self, repeated: Sequence[str]) -> list[Tensor | None]:
        """Each sample gets a seed, and so a run, of its own. `randomness="same"` asks for equal ones."""
        stacked = {}
        for name in self._tensors:
            if name == "mask_summary":
                continue
            tensor = self._leading(name, len(shape_of(name, self._padded_sizes)))
            stacked[name] = (
                tensor.expand(self._count, *tensor.shape[1:]) if name in (*repeated, "seed") else tensor
            )
        if "mask_summary" in self._tensors:
            if "mask" not in self._tensors:
                # Its bytes stand for rows and keys.
                rank = len(shape_of("mask", self._padded_sizes)) - 1
                stacked["mask_summary"] = self._leading("mask_summary", rank).contiguous()
            elif self._dims["mask"] is None and self._dims["mask_summary"] is None:
                stacked["mask_summary"] = self._tensors["mask_summary"]
        return [stacked.get(name) for name in self._names]

    def unpadded(self, results: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        return [it.view(self._count, *shape) for it, shape in zip(results, shapes, strict=False)]

    def _leading(self, name: str, rank: int) -> Tensor:
        """With the mapped axis, or one of size 1, before `rank` others."""
        tensor, dim = self._tensors[name], self._dims[name]
        moved = tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
        return moved.view(moved.shape[0], *padded(moved.shape[1:], rank))
