"""Stands in for the GPU, so that all above the extension module runs without one.

It is handed what the kernels are, a problem and addresses, and computes in float64 on that very memory.
It holds the package to the kernels' terms: what is missing, misaligned or overlapping is an error.
"""

import ctypes
import hashlib
from collections.abc import Sequence
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import guards

from sdpa_tune import InvalidInputError, UnsupportedError, _native
from sdpa_tune._problem import (
    K_GRAD,
    KEY_LENGTHS,
    LSE,
    MASK,
    MASK_GRAD,
    OUT,
    OUT_GRAD,
    Q_GRAD,
    SEED,
    STATS,
    V_GRAD,
    WEIGHTS,
    Description,
    K,
    Q,
    V,
)
from sdpa_tune.torch import _devices

DIGEST_BYTES = 16
# Key 8 j + 2 lane + e of a cell is bit 16 lane + 2 j + e of its row's word.
KEY_OF_BIT = [8 * j + 2 * lane + e for lane in range(4) for j in range(8) for e in range(2)]
real_obstacle = _devices.obstacle


def install() -> None:
    empty = guards._empty_strided_cpu  # type: ignore[attr-defined]
    replacements = {
        "obstacle": lambda device: None if device.type == "cpu" else real_obstacle(device),
        "current_stream": lambda device: 0,
        "access": lambda device: _devices.Access(device, lambda: device, lambda device: 0, empty, empty),
        "plan": Plan,
        "plan_mask_scan": MaskScan,
    }
    vars(_devices).update(replacements)


def at(address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    assert address != 0, "a tensor is missing"
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def dtype_named(name: str | None) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, (name or "bool").removeprefix("torch."))
    return dtype


def distinct_shape(problem: Description) -> list[int]:
    sizes = (*problem.q_shape[:3], problem.len_k)
    return [size if stride else 1 for size, stride in zip(sizes, problem.layouts[MASK][0], strict=True)]


def summary_of(problem: Description, address: int) -> bytes:
    """Of each matrix that is not broadcast: a boolean one's bits as the scan has them, or else a digest."""
    mask = at(address, dtype_named(problem.mask_dtype), distinct_shape(problem), problem.layouts[MASK][0])
    if mask.dtype == torch.bool:
        return b"".join(bits_of(matrix) for matrix in mask.flatten(0, 1))
    return b"".join(hashlib.md5(repr(matrix.tolist()).encode()).digest() for matrix in mask.flatten(0, 1))


def boolean_layout(rows: int, keys: int) -> tuple[int, int, int]:
    """A matrix's cells along a row, the rows that each has room for, and its bytes."""
    cells, room = ceil(keys / 64), rows if rows <= 64 else 4 * ceil(rows / 4)
    return cells, room, 16 * ceil((8 * cells * room + cells * ceil(rows / 64)) / 16)


def bits_of(matrix: Tensor) -> bytes:
    cells, room, size = boolean_layout(*matrix.shape)
    whole = np.zeros((room, cells * 64), bool)
    whole[: matrix.shape[0], : matrix.shape[1]] = matrix.tolist()
    words = whole.reshape(room, cells, 64).swapaxes(0, 1)[..., KEY_OF_BIT]
    return np.packbits(words, bitorder="little").tobytes().ljust(size, b"\xff")


def mask_in_summary(problem: Description, address: int) -> Tensor:
    batch, heads, rows, keys = distinct_shape(problem)
    cells, room, size = boolean_layout(rows, keys)
    matrices = np.frombuffer(ctypes.string_at(address, batch * heads * size), np.uint8).reshape(-1, size)
    words = np.unpackbits(matrices[:, : 8 * cells * room], bitorder="little").reshape(-1, cells, room, 64)
    whole = words[..., np.argsort(KEY_OF_BIT)].swapaxes(1, 2).reshape(batch, heads, room, cells * 64)
    return torch.tensor(whole[:, :, :rows, :keys], dtype=torch.bool)


class MaskScan:
    def __init__(self, device: int, problem: Description) -> None:
        _native.Problem(problem)
        self.problem = problem
        batch, heads, rows, keys = distinct_shape(problem)
        is_boolean = problem.mask_dtype == "torch.bool"
        self.summary_bytes = batch * heads * (boolean_layout(rows, keys)[2] if is_boolean else DIGEST_BYTES)

    def run(self, stream: int, mask: int, summary: int) -> None:
        ctypes.memmove(summary, summary_of(self.problem, mask), self.summary_bytes)


class Plan:
    # Under a config for more keys than this, the mask is scanned.
    most_keys_unscanned = 1024

    def __init__(self, device: int, problem: Description, family: str | None) -> None:
        _native.Problem(problem)
        if family not in (None, "hopper", "portable", "decode"):
            raise InvalidInputError(f"unknown kernel family `{family}`")
        has_gaps = problem.backward and problem.layouts[OUT_GRAD][0][-1] != 1
        if family == "hopper" and (problem.dtype == "torch.float32" or has_gaps):
            raise UnsupportedError("hopper needs contiguous rows of fp16 or bf16")
        self.problem = problem
        scans = problem.mask_dtype is not None and problem.len_k > self.most_keys_unscanned
        self.workspace_bytes = 32 + 16 * (scans and not problem.mask_prepared)
        is_boolean = problem.mask_prepared and problem.mask_dtype == "torch.bool"
        self.reads_only_bits = scans and is_boolean and problem.backward and not problem.weights

    def run(self, stream: int, addresses: tuple[int, ...], workspace: int, summary: tuple[int, int]) -> None:
        ctypes.memset(workspace, 0xFF, self.workspace_bytes)
        assert (summary[0] != 0) == self.problem.mask_prepared
        # A kernel is seen by no mode, transform or autocast.
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
        autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
        with torch._C._ForceDispatchKeyGuard(keys, autocast), torch.no_grad():
            tensors = self.tensors(addresses)
            if self.reads_only_bits:
                tensors[MASK] = mask_in_summary(self.problem, summary[0])
            elif self.problem.mask_prepared:
                expected = summary_of(self.problem, addresses[MASK])
                assert ctypes.string_at(*summary).startswith(expected), "the summary is of another mask"
            (self.backward if self.problem.backward else self.forward)(tensors)

    def tensors(self, addresses: tuple[int, ...]) -> dict[int, Tensor]:
        problem = self.problem
        batch, heads, len_q, dim = problem.q_shape
        dtype, mask_dtype = dtype_named(problem.dtype), dtype_named(problem.mask_dtype)
        kv_dtype = dtype_named(problem.lowp_kv[0]) if problem.lowp_kv else dtype
        k_shape = (batch, problem.heads_kv[0], problem.len_k, dim)
        v_shape = (batch, problem.heads_kv[1], problem.len_k, problem.head_dim_v)
        out_shape, scores = (batch, heads, len_q, problem.head_dim_v), (batch, heads, len_q, problem.len_k)
        weights = (batch, 1, *scores[2:]) if problem.weights == "averaged" else scores
        # The dtype and shape of each, and whether the problem has it.
        operands = {
            Q: (dtype, problem.q_shape, True),
            K: (kv_dtype, k_shape, True),
            V: (kv_dtype, v_shape, True),
            OUT: (dtype, out_shape, True),
            MASK: (mask_dtype, scores, problem.mask_dtype),
            WEIGHTS: (dtype, weights, problem.weights),
            OUT_GRAD: (dtype, out_shape, problem.backward),
            Q_GRAD: (dtype, problem.q_shape, problem.backward),
            K_GRAD: (dtype, k_shape, problem.backward),
            V_GRAD: (dtype, v_shape, problem.backward),
            MASK_GRAD: (mask_dtype, problem.mask_grad or (), problem.mask_grad),
            STATS: (torch.float32, (*scores[:3], 2), addresses[STATS] or problem.backward or problem.weights),
            LSE: (torch.float32, scores[:3], addresses[LSE]),
            KEY_LENGTHS: (torch.int32, (batch,), problem.key_lengths),
            SEED: (torch.int64, (2,), problem.dropout),
        }
        tensors = {}
        for operand, (own_dtype, shape, present) in operands.items():
            address = addresses[operand]
            if not present:
                assert address == 0, f"operand {operand} is given, and the problem has none"
                continue
            contiguous = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
            strides, start = problem.layouts[operand] if operand < STATS else (contiguous, 4)
            assert address % ((start | 16) & -(start | 16)) == 0, f"operand {operand} is misaligned"
            tensors[operand] = at(address, own_dtype, shape, strides)
        return tensors

    def scores(self, tensors: dict[int, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Q times the scale, K and V for each head, the scores, and the slope of the softcap."""
        problem = self.problem
        _, heads, len_q, dim = problem.q_shape
        _, k_scale, v_scale = problem.lowp_kv or ("", 1.0, 1.0)
        lengths = (
            tensors.get(KEY_LENGTHS, torch.tensor([problem.len_k])).clamp(0, problem.len_k).view(-1, 1, 1, 1)
        )
        keys = torch.arange(problem.len_k)
        k, v = (
            (tensors[it].double() * factor)
            .where(keys[:, None] < lengths, 0)
            .repeat_interleave(heads // count, 1)
            for it, factor, count in zip((K, V), (k_scale, v_scale), problem.heads_kv, strict=True)
        )
        scale = max(dim, 1) ** -0.5 if problem.scale is None else problem.scale
        q = tensors[Q].double()
        scores = scale * q @ k.mT
        slope = torch.full_like(scores, scale)
        if problem.softcap:
            scores = torch.tanh(scores / problem.softcap)
            scores, slope = problem.softcap * scores, slope * (1 - scores**2)
        if MASK in tensors:
            mask = tensors[MASK]
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        diagonal = torch.arange(len_q)[:, None] + (lengths - len_q) * (problem.causal == "bottom_right")
        before, after = problem.window or (1 << 32, 1 << 32)
        seen = (
            (keys < lengths)
            & (keys >= diagonal - before)
            & (keys <= diagonal + (0 if problem.causal else after))
        )
        return q, k, v, scores.where(seen, -torch.inf), slope

    def gains(self, tensors: dict[int, Tensor], shape: Sequence[int]) -> Tensor:
        """What dropout multiplies each weight by. It depends on the seed and on `batch * heads + head`."""
        if SEED not in tensors:
            return torch.ones(())
        generator = torch.Generator().manual_seed(hash(tuple(tensors[SEED].tolist())) % (1 << 32))
        rate = self.problem.dropout
        return (torch.rand(shape, generator=generator) >= rate).double() / (1 - rate if rate < 1 else 1)

    def forward(self, tensors: dict[int, Tensor]) -> None:
        _, _, v, scores, _ = self.scores(tensors)
        top = scores.amax(-1, keepdim=True)
        powers = (scores - top).exp().where(top != -torch.inf, 0)
        sums = powers.sum(-1, keepdim=True)
        weights = powers / sums.clamp(min=1) * self.gains(tensors, scores.shape)
        results = {
            OUT: weights @ v,
            STATS: torch.cat([top, sums], -1),
            LSE: (top + sums.log())[..., 0],
            WEIGHTS: weights.mean(1, keepdim=True) if self.problem.weights == "averaged" else weights,
        }
        for operand in results.keys() & tensors.keys():
            tensors[operand].copy_(results[operand])

    def backward(self, tensors: dict[int, Tensor]) -> None:
        q, k, v, scores, slope = self.scores(tensors)
        top, sums = tensors[STATS].double().split(1, -1)
        soft = ((scores - top).exp() / sums).where(sums != 0, 0)
        gains, out_grad = self.gains(tensors, scores.shape), tensors[OUT_GRAD].double()
        weights_grad = out_grad @ v.mT
        mean = (out_grad * tensors[OUT]).sum(-1, keepdim=True)
        if WEIGHTS in tensors:
            given = tensors[WEIGHTS].double() * tensors[WEIGHTS].shape[1] / scores.shape[1]
            weights_grad, mean = weights_grad + given, mean + (given * soft * gains).sum(-1, keepdim=True)
        if LSE in tensors:
            mean = mean - tensors[LSE][..., None]
        scores_grad = soft * (weights_grad * gains - mean)
        tensors[Q_GRAD].copy_(scores_grad * slope @ k)
        for operand, grad in ((K_GRAD, (scores_grad * slope).mT @ q), (V_GRAD, (soft * gains).mT @ out_grad)):
            tensors[operand].copy_(grad.unflatten(1, (tensors[operand].shape[1], -1)).sum(2))
        if MASK_GRAD in tensors:
            tensors[MASK_GRAD].copy_(scores_grad.sum_to_size(tensors[MASK_GRAD].shape))
