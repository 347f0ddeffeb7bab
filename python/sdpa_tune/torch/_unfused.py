"""Attention and its derivatives in PyTorch's own operators, for the derivatives that no kernel gives.

It computes in float32 and stores the scores, so its memory is quadratic. Autograd can differentiate all
of it further, in either mode. In the notation, `x_grad` is the loss's gradient by `x`, and `x_dot` is how
`x` changes as the inputs move in a given direction. Each function returns its tensors by their names in
the table, and may return more than its caller asked for.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _checks, _summary
from sdpa_tune.torch._operands import BackwardInputs, Inputs
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._planning import forward_outputs

# The smallest that the kernels do not pad.
PROBE_DIM = 16


def forward(inputs: Inputs, options: Options) -> dict[str, Tensor]:
    with _attention(inputs, options) as it:
        scores = it.visible_scores
        top = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else scores.sum(-1, keepdim=True)
        # Beside a top of -3e38, one number would lose the logarithm of the sum.
        total = (scores - top).exp().sum(-1, keepdim=True)
        top = top.masked_fill(it.is_empty, -torch.inf)
        lse = (top + total.log()).masked_fill(it.is_empty, -torch.inf).squeeze(-1)
        stats = torch.cat([top, total.masked_fill(it.is_empty, 0)], -1).detach()
        out = _laid_out((it.weights @ it.v).to(inputs.q.dtype), it.out_strides)
        visible = it.scores.detach().flatten(-2)
        most = F.pad(visible.masked_fill(visible.isnan(), -torch.inf), (0, 1), value=-torch.inf).amax(-1)
        return {
            "out": out,
            "stats": stats,
            "lse": lse,
            "max_scores": most,
            **it.as_returned("weights", it.weights),
        }


def backward(inputs: Inputs, upstream: BackwardInputs, options: Options) -> dict[str, Tensor]:
    """The gradients of the inputs, from those of the results."""
    with _attention(inputs, options) as it:
        out_grad, soft_grad, center = it.pull_back(upstream)
        scores_grad = it.soft * (soft_grad + center)
        products_grad = scores_grad * it.slope * it.scale
        return it.to_inputs(
            q=products_grad @ it.k,
            k=products_grad.mT @ it.q,
            v=it.weights.mT @ out_grad,
            mask=scores_grad,
            sinks=(it.sink_share * center).sum((-2, -1)),
        )


def double_backward(
    inputs: Inputs, upstream: BackwardInputs, direction: Inputs, options: Options
) -> dict[str, Tensor]:
    """The gradients of `backward`'s inputs and upstream gradients. `direction` has those of its results.

    The Hessian is symmetric, so the inputs' are how `backward`'s results change in that direction. The
    others are how `forward`'s do.
    """
    with _attention(inputs, options) as it:
        q_dot, k_dot, v_dot = it.to_heads(direction.q, direction.k, direction.v)
        scaled_dot = (q_dot @ it.k.mT + it.q @ k_dot.mT) * it.scale
        scores_dot = scaled_dot * it.slope
        if direction.mask is not None:
            scores_dot = scores_dot + direction.mask
        sink_dot = 0 if direction.sinks is None else _per_head(direction.sinks)
        lse_dot = _row_sums(it.soft * scores_dot) + it.sink_share * sink_dot
        soft_dot = it.soft * (scores_dot - lse_dot)
        weights_dot = soft_dot * it.gains
        out_dot = weights_dot @ it.v + it.weights @ v_dot

        out_grad, soft_grad, center = it.pull_back(upstream)
        soft_grad_dot = out_grad @ v_dot.mT * it.gains
        center_dot = -_row_sums(soft_dot * soft_grad + it.soft * soft_grad_dot)
        centered, centered_dot = soft_grad + center, soft_grad_dot + center_dot
        scores_grad, scores_grad_dot = it.soft * centered, soft_dot * centered + it.soft * centered_dot
        products_grad = scores_grad * it.slope * it.scale
        products_grad_dot = (scores_grad_dot * it.slope + scores_grad * it.curvature * scaled_dot) * it.scale
        of_inputs = it.to_inputs(
            q=products_grad_dot @ it.k + products_grad @ k_dot,
            k=products_grad_dot.mT @ it.q + products_grad.mT @ q_dot,
            v=weights_dot.mT @ out_grad,
            mask=scores_grad_dot,
            sinks=(it.sink_share * ((sink_dot - lse_dot) * center + center_dot)).sum((-2, -1)),
        )
        of_upstream = {"out_grad": out_dot.to(inputs.q.dtype), "lse_grad": lse_dot.squeeze(-1)}
        return of_inputs | of_upstream | it.as_returned("weights_grad", weights_dot)


class _Attention:
    """The steps up to the weights, with a matrix for each of the output's."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        if options.sequences is not None:
            raise UnsupportedError(
                "a packed batch has only first derivatives, in reverse mode; for others, pad it and give "
                "key_lengths"
            )
        self._inputs, self._options = inputs, options
        query, key, mask, seed = inputs.q, inputs.k, inputs.mask, inputs.seed
        sizes = _checks.check_call(inputs, options)
        shape, self.out_strides, _ = forward_outputs(inputs, options, sizes, with_stats=False)["out"]
        self._leading, len_q, len_k = shape[:-2], query.shape[-2], key.shape[-2]
        self._keys = torch.arange(len_k, device=query.device)
        self._lengths = None
        if inputs.key_lengths is not None:
            self._lengths = inputs.key_lengths.clamp(0, len_k)[(..., *[None] * min(len(shape), 3))]
        self.q, self.k, self.v = self.to_heads(query, key, inputs.v)
        self.scale = max(query.shape[-1], 1) ** -0.5 if options.scale is None else options.scale

        diagonal = torch.arange(len_q, device=query.device)[:, None]
        if (options.causal or options.diagonal) == "bottom_right":
            diagonal = diagonal + ((len_k if self._lengths is None else self._lengths) - len_q)

        scores = self.q @ self.k.mT * self.scale
        # The softcap's first and second derivatives.
        self.slope: Tensor | float = 1.0
        self.curvature: Tensor | float = 0.0
        if options.softcap is not None:
            squashed = torch.tanh(scores / options.softcap)
            scores, self.slope = options.softcap * squashed, 1 - squashed * squashed
            self.curvature = -2 / options.softcap * squashed * self.slope
        if inputs.alibi_slopes is not None:
            scores = scores - _per_head(inputs.alibi_slopes) * (self._keys - diagonal).abs()
        if mask is None and inputs.mask_summary is not None:
            mask = _summary.boolean_mask(inputs.mask_summary, len_q, len_k)
        if mask is not None:
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        for seen in self._rules(diagonal):
            scores = scores.where(seen, -torch.inf)
        self.scores = scores
        if inputs.sinks is not None:
            scores = torch.cat([scores, _per_head(inputs.sinks).expand(*scores.shape[:-1], 1)], -1)

        self.is_empty = scores.isneginf().all(-1, keepdim=True)
        # No derivative of an empty row's softmax would be finite.
        self.visible_scores = scores.masked_fill(self.is_empty, 0)
        shares = self.visible_scores.softmax(-1).masked_fill(self.is_empty, 0)
        self.soft, self.sink_share = shares[..., :len_k], _row_sums(shares[..., len_k:])
        self.gains: Tensor | float = 1.0 if seed is None else self._dropout_gains(seed, len_q, len_k)
        self.weights = self.soft if seed is None else self.soft * self.gains

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        spread = [query.float().expand(*self._leading, *query.shape[-2:])]
        for tensor in (key.float(), value.float()):
            if self._is_grouped(tensor):
                tensor = tensor.repeat_interleave(self._leading[-1] // tensor.shape[-3], -3)
            # Keys and values past their length may be NaN.
            spread.append(
                tensor if self._lengths is None else tensor.where(self._keys[:, None] < self._lengths, 0)
            )
        return spread

    def to_inputs(self, **grads: Tensor) -> dict[str, Tensor]:
        """Each summed to its input's shape and cast to its dtype. It is the reverse of `to_heads`."""
        summed = {}
        for name, grad in grads.items():
            tensor = getattr(self._inputs, name)
            if tensor is None or not tensor.is_floating_point():
                continue
            if name in ("k", "v") and self._is_grouped(tensor):
                groups = (tensor.shape[-3], grad.shape[-3] // tensor.shape[-3])
                grad = grad.reshape(*grad.shape[:-3], *groups, *grad.shape[-2:]).sum(-3)
            summed[name] = grad.sum_to_size(tensor.shape).to(tensor.dtype)
        return summed

    def as_returned(self, name: str, weights: Tensor) -> dict[str, Tensor]:
        if self._options.weights is None:
            return {}
        heads = self._averaged_heads()
        return {name: (weights.sum(-3) / heads if heads else weights).to(self._inputs.q.dtype)}

    def pull_back(self, upstream: BackwardInputs) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the output and of the softmax, and what the softmax's derivative adds to that."""
        out_grad, lse_grad, returned_grad = (
            upstream.out_grad.float(),
            upstream.lse_grad,
            upstream.weights_grad,
        )
        weights_grad = out_grad @ self.v.mT
        if returned_grad is not None:
            heads = self._averaged_heads()
            weights_grad = weights_grad + (
                returned_grad.float().unsqueeze(-3) / heads if heads else returned_grad
            )
        soft_grad = weights_grad * self.gains
        center = -_row_sums(self.soft * soft_grad)
        return out_grad, soft_grad, center if lse_grad is None else center + lse_grad.unsqueeze(-1)

    def _averaged_heads(self) -> int:
        """0 if the returned weights have every axis."""
        return max(self._leading[-1], 1) if self._options.weights == "averaged" and self._leading else 0

    def _is_grouped(self, tensor: Tensor) -> bool:
        return tensor.dim() > 2 and tensor.shape[-3] not in (1, self._leading[-1])

    def _rules(self, diagonal: Tensor) -> Iterator[Tensor]:
        """Which keys each rule leaves to each query."""
        options, keys, lengths = self._options, self._keys, self._lengths
        if lengths is not None:
            yield keys < lengths
        if options.causal is not None:
            yield keys <= diagonal
        if options.window is not None:
            before, after = options.window
            yield (keys >= diagonal - before) & (keys <= diagonal + after)
        if options.chunk is not None:
            yield keys // options.chunk == diagonal // options.chunk

    def _dropout_gains(self, seed: Tensor, len_q: int, len_k: int) -> Tensor:
        """What a kernel keeps depends on the seed and the place alone. So equal scores show it."""
        rate = self._options.dropout
        q, k = (
            torch.zeros(*self._leading, length, PROBE_DIM, dtype=torch.bfloat16, device=seed.device)
            for length in (len_q, len_k)
        )
        probe = Options(dropout=rate, family="portable", weights="per_head")
        _, weights, _ = torch.ops.sdpa_tune.attention(*Inputs(q, k, k, seed=seed), *probe)
        gains: Tensor = (weights != 0).float() * (1 / (1 - rate) if rate < 1 else 0.0)
        return gains


@contextmanager
def _attention(inputs: Inputs, options: Options) -> Iterator[_Attention]:
    # Were autocast only turned off, `torch.func` would turn it on again for each operator.
    device = inputs.q.device.type
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, torch.float32)
    try:
        yield _Attention(inputs, options)
    finally:
        torch.set_autocast_dtype(device, before)


def _per_head(numbers: Tensor) -> Tensor:
    """So that they broadcast over each head's scores."""
    return numbers.float()[..., None, None]


def _row_sums(matrices: Tensor) -> Tensor:
    return matrices.sum(-1, keepdim=True)


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])
