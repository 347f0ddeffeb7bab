"""Plain attention behind the interfaces that benches/ races, for machines that lack them."""

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from support import FP32, plain


def plain_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets_q: Tensor,
    offsets_k: Tensor,
    max_q: int = 0,
    max_k: int = 0,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    """`torch.nn.attention.varlen.varlen_attn`, which has no kernel for the CPU."""
    window = tuple(None if it < 0 else it for it in window_size)
    options = {"scale": scale, "window": window, "causal_corner": "bottom_right", "enable_gqa": True}
    parts = []
    for rows, keys in zip(pairwise(offsets_q.tolist()), pairwise(offsets_k.tolist()), strict=True):
        inputs = (q[slice(*rows)], k[slice(*keys)], v[slice(*keys)])
        parts.append(plain(FP32, *(it.transpose(0, 1) for it in inputs), **options).transpose(0, 1))
    return torch.cat(parts).to(q.dtype)


class Ragged:
    """The arguments that we pass have the names, places and defaults of FlashInfer 0.6.18."""

    def __init__(self, float_workspace_buffer: Tensor, *, backend: str = "auto") -> None:
        assert float_workspace_buffer.dtype == torch.uint8
        assert backend in ("auto", "fa2", "fa3")

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        *,
        causal: bool = False,
        window_left: int = -1,
        q_data_type: torch.dtype = torch.float16,
    ) -> None:
        assert qo_indptr.dtype == kv_indptr.dtype == torch.int32
        self.offsets, self.window = (qo_indptr, kv_indptr), (window_left, 0 if causal else -1)
        self.planned = (q_data_type, num_qo_heads, head_dim_qk, num_kv_heads, head_dim_vo or head_dim_qk)

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert (q.dtype, *q.shape[1:], *v.shape[1:]) == self.planned
        assert not q.requires_grad
        return plain_varlen(q, k, v, *self.offsets, window_size=self.window)


class Paged:
    def __init__(self, float_workspace_buffer: Tensor, *, backend: str = "auto") -> None:
        self.gathered = Ragged(float_workspace_buffer, backend=backend)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        **options: Any,
    ) -> None:
        assert {it.dtype for it in (paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)} == {
            torch.int32
        }
        self.slots, offsets = [], [0]
        for (first, end), filled in zip(
            pairwise(paged_kv_indptr), paged_kv_last_page_len.tolist(), strict=True
        ):
            pages = paged_kv_indices[first:end].tolist()
            slots = [page * page_size + place for page in pages for place in range(page_size)]
            self.slots += slots[: len(slots) - page_size + filled]
            offsets.append(len(self.slots))
        sizes = (num_qo_heads, num_kv_heads, head_dim_qk)
        self.gathered.plan(qo_indptr, qo_indptr.new_tensor(offsets), *sizes, **options)

    def run(self, q: Tensor, paged_kv_cache: tuple[Tensor, Tensor]) -> Tensor:
        return self.gathered.run(q, *(it.flatten(0, 1)[self.slots] for it in paged_kv_cache))


flashinfer = SimpleNamespace(
    BatchPrefillWithRaggedKVCacheWrapper=Ragged, BatchPrefillWithPagedKVCacheWrapper=Paged
)
