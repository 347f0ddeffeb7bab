"""Attention and its derivatives in PyTorch's own operators, for the derivatives that no kernel gives.

It computes in float32 and stores the scores, so its memory is quadratic. Autograd can differentiate all
of it further, in either mode. In the notation, `x_grad` is the loss's gradient by `x`, and `x_dot` is how
`x` changes as Q, K, V and the mask move in a given direction.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from sdpa_tune._problem import OUT
from sdpa_tune.torch import _summary
from sdpa_tune.torch._options import Inputs, Options, Results, Tensors
from sdpa_tune.torch._planning import forward_outputs

# The smallest that the kernels do not pad.
PROBE_DIM = 16


def forward(inputs: Inputs, options: Options) -> Results:
    with _attention(inputs, options) as it:
        scores = it.visible_scores
        top = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else scores.sum(-1, keepdim=True)
        # Beside a top of -3e38, one number would lose the logarithm of the sum.
        total = (scores - top).exp().sum(-1, keepdim=True)
        top = top.masked_fill(it.is_empty, -torch.inf)
        lse = (top + total.log()).masked_fill(it.is_empty, -torch.inf).squeeze(-1)
        stats = torch.cat([top, total.masked_fill(it.is_empty, 0)], -1).detach()
        out = _laid_out((it.weights @ it.v).to(inputs[0].dtype), it.out_strides)
        return out, stats, lse if options.lse else None, it.as_returned(it.weights)


def backward(inputs: Inputs, upstream: Tensors, options: Options) -> Tensors:
    """The gradients of Q, K, V and a bias, from those of the output, the log-sum-exp and the weights."""
    with _attention(inputs, options) as it:
        out_grad, _, centered = it.pull_back(upstream)
        scores_grad = it.soft * centered
        products_grad = scores_grad * it.slope * it.scale
        return it.to_inputs(
            products_grad @ it.k, products_grad.mT @ it.q, it.weights.mT @ out_grad, scores_grad
        )


def double_backward(inputs: Inputs, upstream: Tensors, direction: Tensors, options: Options) -> Tensors:
    """The gradients of `backward`'s four inputs and three upstream ones. `direction` has its results'.

    The Hessian is symmetric, so the first four are how `backward`'s results change in that direction. The
    others are how `forward`'s do.
    """
    with _attention(inputs, options) as it:
        q_dot, k_dot, v_dot = it.to_heads(*direction[:3])  # type: ignore[arg-type]
        scaled_dot = (q_dot @ it.k.mT + it.q @ k_dot.mT) * it.scale
        scores_dot = scaled_dot * it.slope
        if direction[3] is not None:
            scores_dot = scores_dot + direction[3]
        lse_dot = _row_sums(it.soft * scores_dot)
        soft_dot = it.soft * (scores_dot - lse_dot)
        weights_dot = soft_dot * it.gains
        out_dot = weights_dot @ it.v + it.weights @ v_dot

        out_grad, soft_grad, centered = it.pull_back(upstream)
        soft_grad_dot = out_grad @ v_dot.mT * it.gains
        centered_dot = soft_grad_dot - _row_sums(soft_dot * soft_grad + it.soft * soft_grad_dot)
        scores_grad, scores_grad_dot = it.soft * centered, soft_dot * centered + it.soft * centered_dot
        products_grad = scores_grad * it.slope * it.scale
        products_grad_dot = (scores_grad_dot * it.slope + scores_grad * it.curvature * scaled_dot) * it.scale
        of_inputs = it.to_inputs(
            products_grad_dot @ it.k + products_grad @ k_dot,
            products_grad_dot.mT @ it.q + products_grad.mT @ q_dot,
            weights_dot.mT @ out_grad,
            scores_grad_dot,
        )
        of_upstream = (out_dot.to(inputs[0].dtype), lse_dot.squeeze(-1), it.as_returned(weights_dot))
        return *of_inputs, *(
            None if at is None else grad for at, grad in zip(upstream, of_upstream, strict=True)
        )


class _Attention:
    """The steps up to the weights, with a matrix for each of the output's."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        query, key, value, mask, summary, key_lengths, seed = self._inputs = inputs
        self._options = options
        shape, self.out_strides = forward_outputs(inputs, options, with_stats=False)[OUT]
        self._leading, len_q, len_k = shape[:-2], query.shape[-2], key.shape[-2]
        self._keys = torch.arange(len_k, device=query.device)
        self._lengths = None
        if key_lengths is not None:
            self._lengths = key_lengths.clamp(0, len_k)[(..., *[None] * min(len(shape), 3))]
        self.q, self.k, self.v = self.to_heads(query, key, value)
        self.scale = max(query.shape[-1], 1) ** -0.5 if options.scale is None else options.scale

        scores = self.q @ self.k.mT * self.scale
        # The softcap's first and second derivatives.
        self.slope: Tensor | float = 1.0
        self.curvature: Tensor | float = 0.0
        if options.softcap is not None:
            squashed = torch.tanh(scores / options.softcap)
            scores, self.slope = options.softcap * squashed, 1 - squashed * squashed
            self.curvature = -2 / options.softcap * squashed * self.slope
        if mask is None and summary is not None:
            mask = _summary.boolean_mask(summary, len_q, len_k)
        if mask is not None:
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        for seen in self._rules(len_q, len_k):
            scores = scores.where(seen, -torch.inf)

        self.is_empty = scores.isneginf().all(-1, keepdim=True)
        # No derivative of an empty row's softmax would be finite.
        self.visible_scores = scores.masked_fill(self.is_empty, 0)
        self.soft = self.visible_scores.softmax(-1).masked_fill(self.is_empty, 0)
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

    def to_inputs(self, *grads: Tensor) -> Tensors:
        """The reverse of `to_heads`, and likewise for the scores and a bias."""
        summed: list[Tensor | None] = []
        for place, (tensor, grad) in enumerate(zip(self._inputs[:4], grads, strict=True)):
            if tensor is None or not tensor.is_floating_point():
                summed.append(None)
                continue
            if place in (1, 2) and self._is_grouped(tensor):
                groups = (tensor.shape[-3], grad.shape[-3] // tensor.shape[-3])
                grad = grad.reshape(*grad.shape[:-3], *groups, *grad.shape[-2:]).sum(-3)
            summed.append(grad.sum_to_size(tensor.shape).to(tensor.dtype))
        return tuple(summed)

    def as_returned(self, weights: Tensor) -> Tensor | None:
        if self._options.weights is None:
            return None
        return (weights.sum(-3) / self._averaged_heads() if self._averaged_heads() else weights).to(
            self._inputs[0].dtype
        )

    def pull_back(self, upstream: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the output and of the softmax, and what `soft` times is that of the scores."""
        out_grad, lse_grad, returned_grad = upstream
        assert out_grad is not None
        out_grad = out_grad.float()
        weights_grad = out_grad @ self.v.mT
        if returned_grad is not None:
            heads = self._averaged_heads()
            weights_grad = weights_grad + (
                returned_grad.float().unsqueeze(-3) / heads if heads else returned_grad
            )
        soft_grad = weights_grad * self.gains
        centered = soft_grad - _row_sums(self.soft * soft_grad)
        return out_grad, soft_grad, centered if lse_grad is None else centered + lse_grad.unsqueeze(-1)

    def _averaged_heads(self) -> int:
        """0 if the returned weights have every axis."""
        return max(self._leading[-1], 1) if self._options.weights == "averaged" and self._leading else 0

    def _is_grouped(self, tensor: Tensor) -> bool:
        return tensor.dim() > 2 and tensor.shape[-3] not in (1, self._leading[-1])

    def _rules(self, len_q: int, len_k: int) -> Iterator[Tensor]:
        """Which keys each rule leaves to each query."""
        options, keys, lengths = self._options, self._keys, self._lengths
        if lengths is not None:
            yield keys < lengths
        if options.causal is None and options.keys_before is None:
            return
        diagonal = torch.arange(len_q, device=keys.device)[:, None]
        if options.causal == "bottom_right":
            diagonal = diagonal + ((len_k if lengths is None else lengths) - len_q)
        yield keys <= diagonal + (0 if options.causal else options.keys_after or 0)
        if options.keys_before is not None:
            yield keys >= diagonal - options.keys_before

    def _dropout_gains(self, seed: Tensor, len_q: int, len_k: int) -> Tensor:
        """What a kernel keeps depends on the seed and the place alone. So equal scores show it."""
        rate = self._options.dropout
        q, k = (
            torch.zeros(*self._leading, length, PROBE_DIM, dtype=torch.bfloat16, device=seed.device)
            for length in (len_q, len_k)
        )
        probe = Options(dropout=rate, family="portable", weights="per_head")
        weights: Tensor = torch.ops.sdpa_tune.attention(q, k, k, None, None, None, seed, *probe)[3]
        return (weights != 0).float() * (1 / (1 - rate) if rate < 1 else 0.0)


@contextmanager
def _attention(inputs: Inputs, options: Options) -> Iterator[_Attention]:
    # Were autocast only turned off, `torch.func` would turn it on again for each operator.
    device = inputs[0].device.type
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, torch.float32)
    try:
        yield _Attention(inputs, options)
    finally:
        torch.set_autocast_dtype(device, before)


def _row_sums(matrices: Tensor) -> Tensor:
    return matrices.sum(-1, keepdim=True)


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])
