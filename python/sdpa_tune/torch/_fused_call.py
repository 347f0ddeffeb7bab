"""A call whose backward pass is a call of its own, which is given an output and a log-sum-exp.

Those may be of more keys than the call has, as when a ring has merged them.
"""

from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_tune.torch import _calls, _family, _invariance, _packed, _stats
from sdpa_tune.torch._internals import is_deterministic
from sdpa_tune.torch._operands import INPUTS, BackwardInputs, Inputs
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._planning import plan_backward, plan_forward

_TRAINED = tuple(INPUTS.index(name) for name in ("q", "k", "v"))


class Declined(Exception):
    """The call is PyTorch's to compute, for the reason in the message."""


class Packing(NamedTuple):
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    max_len_q: int | None
    max_len_k: int | None
    key_lengths: Tensor | None = None


class FusedCall:
    """Tensors are (batch, rows, heads, dim), or with offsets (tokens, heads, dim).

    The log-sum-exp is (batch, heads, rows) or (heads, tokens). `keywords` are those of `Options`.
    """

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        bias: Tensor | None = None,
        **keywords: Any,
    ) -> None:
        query_offsets, key_offsets, max_len_q, max_len_k, key_lengths = packing
        if 0 in (query.numel(), key.numel(), value.numel()):
            raise Declined("a tensor of a fused operator is empty")
        if query_offsets is not None and key_offsets is not None and bias is None:
            keywords |= {
                "sequences": _packed.count_sequences(query, key, value, query_offsets, key_offsets),
                "max_len_q": max_len_q,
                # Beside used lengths, it need not bound what the offsets span.
                "max_len_k": max_len_k if key_lengths is None else None,
            }
        elif not (query_offsets is key_offsets is key_lengths is None and query.dim() == key.dim() == 4):
            raise Declined("a fused operator's tensors are neither a plain batch nor a packed one")
        self._options = Options(
            enable_gqa=True, family=_family.forced, invariant=_invariance.is_on, **keywords
        )
        self._inputs = Inputs(
            *map(_swapped, (query, key, value)),
            bias,
            query_offsets=query_offsets,
            key_offsets=key_offsets,
            key_lengths=key_lengths,
        )

    def forward(self, *, with_lse: bool = True) -> tuple[Tensor, ...]:
        """The output, and if asked the log-sum-exp, which is `-inf` where a row sees no key."""
        call = _calls.planned(plan_forward, self._inputs, self._options._replace(lse=with_lse), False)
        out, *others = call.run(self._inputs)
        _stats.served += 1
        return _swapped(out), *others

    def backward(self, out_grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """Either infinity in `lse` marks a row that sees no key."""
        stats = lse.new_empty((*lse.shape, 2))
        maxima, sums = stats.unbind(-1)
        torch.nan_to_num(lse, nan, -inf, -inf, out=maxima)
        torch.ne(maxima, -inf, out=sums)
        if out.dtype == torch.float32:
            # A sum of exactly 1 would say that one key has all the weight, which a rounded `lse` cannot tell.
            sums.mul_(1 - 2**-24)
        tensors = BackwardInputs(
            out_grad=_swapped(out_grad), out=_swapped(out), stats=stats, **self._inputs._asdict()
        )
        call = _calls.planned(plan_backward, tensors, self._options, _TRAINED, is_deterministic())
        return tuple(map(_swapped, call.run(tensors)))


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.transpose(-3, -2)
