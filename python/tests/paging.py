"""Paged caches, and plain attention on each of their sequences alone."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from packing import ints, offsets
from support import BF16, DEVICE, assert_near, normal, plain


class Batch:
    """Packed queries, and each sequence's keys both alone and in pages. All else in the cache is NaN."""

    def __init__(
        self,
        queries: Sequence[int] = (19, 1, 0, 3),
        keys: Sequence[int] = (30, 290, 5, 3),
        page: int = 16,
        heads: tuple[int, int] = (4, 2),
        dims: tuple[int, int] = (64, 64),
        dtype: torch.dtype = BF16,
    ) -> None:
        self.queries, self.offsets, self.lengths = queries, offsets(queries), ints(keys)
        self.q = normal(sum(queries), heads[0], dims[0], dtype=dtype)
        self.keys, self.values = ([normal(it, heads[1], dim, dtype=dtype) for it in keys] for dim in dims)
        # With room to append.
        counts = [(it + max(queries)) // page + 1 for it in keys]
        self.table = torch.full((len(keys), max(counts)), -1, dtype=torch.int32, device=DEVICE)
        for row, own in zip(self.table, torch.randperm(sum(counts)).split(counts), strict=True):
            row[: len(own)] = own
        self.page, self.pages = page, sum(counts)
        self.k, self.v = self.paged(self.keys), self.paged(self.values)

    def paged(self, rows: Sequence[Tensor]) -> Tensor:
        cache = rows[0].new_full((self.pages, self.page, *rows[0].shape[1:]), torch.nan)
        for pages, own in zip(self.table.long(), rows, strict=True):
            at = torch.arange(len(own), device=DEVICE)
            cache[pages[at // self.page], at % self.page] = own
        return cache

    def arguments(self) -> dict[str, Any]:
        return {
            "query": self.q,
            "key_cache": self.k,
            "value_cache": self.v,
            "key_lengths": self.lengths,
            "page_table": self.table,
            "query_offsets": self.offsets,
        }

    def split(self, rows: Tensor) -> list[Tensor]:
        return [rows[start:end] for start, end in pairwise([0, *accumulate(self.queries)])]

    def plain(self, dtype: torch.dtype, **options: Any) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""
        options |= {"enable_gqa": True, "causal_corner": "bottom_right", "return_lse": True}
        alone = zip(self.split(self.q), self.keys, self.values, strict=True)
        outs, lses = zip(
            *(plain(dtype, *(it.transpose(0, 1) for it in one), **options) for one in alone), strict=True
        )
        return torch.cat(outs, 1).transpose(0, 1), torch.cat(lses, 1)

    def assert_right(self, out: Tensor, **options: Any) -> None:
        exact, rounded = (self.plain(it, **options)[0] for it in (torch.float64, self.q.dtype))
        assert_near(out.reshape(exact.shape), exact, rounded)

    def append(self, keys: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """To the sequences alone."""
        self.keys, self.values = (
            [torch.cat(it) for it in zip(old, new, strict=True)]
            for old, new in ((self.keys, keys), (self.values, values))
        )

    def assert_cache_holds_them(self) -> None:
        for cache, rows in ((self.k, self.keys), (self.v, self.values)):
            torch.testing.assert_close(cache, self.paged(rows), rtol=0, atol=0, equal_nan=True)


def turned(rows: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """(rows, heads, dim), by complex multiplication with each row's (pairs,)."""
    pairs = cos.shape[-1]
    head = rows[..., : 2 * pairs].double()
    parts = (head[..., ::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
    product = torch.complex(*parts) * torch.complex(cos.double(), sin.double())[:, None]
    head = torch.stack([product.real, product.imag], -1 if interleaved else -2).flatten(-2)
    return torch.cat([head.float().to(rows.dtype), rows[..., 2 * pairs :]], -1)
