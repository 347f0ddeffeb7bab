"""Plain attention under a `score_mod` and a `mask_mod`, and the check of `flex_attention` against it."""

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as pytorch

from sdpa_tune.torch import flex_attention
from support import DEVICE, FP32, assert_near, normal

BATCH, HEADS = 2, 2


def tensors(len_q=40, len_k=None, dtype=FP32, heads_k=HEADS, dim=16):
    shapes = [(HEADS, len_q), *[(heads_k, len_k or len_q)] * 2]
    return [normal(BATCH, *shape, dim, dtype=dtype).requires_grad_() for shape in shapes]


def blocks(mask_mod, len_q=40, len_k=None, batch=BATCH, heads=HEADS, size=16):
    return pytorch.create_block_mask(mask_mod, batch, heads, len_q, len_k or len_q, DEVICE, size)


class Indexing(TransformGetItemToIndex):
    """PyTorch's own has no gradient for a whole row of a table."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if (
            function is torch.Tensor.__getitem__
            and arguments[0].requires_grad
            and type(arguments[1]) is tuple
        ):
            return torch.ops.aten.index(arguments[0], list(map(torch.as_tensor, arguments[1])))
        return super().__torch_function__(function, types, arguments, keywords)


def over_scores(function, scores, takes_scores):
    """PyTorch runs the function itself, on one score at a time."""
    for axis in (3, 2, 1, 0):
        function = torch.vmap(
            function, (0,) * takes_scores + tuple(0 if it == axis else None for it in range(4))
        )
    positions = [torch.arange(size, device=scores.device) for size in scores.shape]
    with Indexing():
        return function(*[scores] * takes_scores, *positions)


def plain(dtype, q, k, v, score_mod=None, block_mask=None, scale=None, enable_gqa=False):
    q, k, v = (it.to(dtype).repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod:
        scores = over_scores(score_mod, scores, True).to(dtype)
    if block_mask:
        scores = scores.masked_fill(~over_scores(block_mask.mask_mod, scores, False), -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    return scores.softmax(-1).masked_fill(empty, 0) @ v, scores.logsumexp(-1).masked_fill(
        empty[..., 0], -torch.inf
    )


def check(q, k, v, *functions, trained=(), call=flex_attention, **options):
    """Holds the output, the log-sum-exp and all gradients to the error rule."""
    wanted = [it for it in (q, k, v, *trained) if it.requires_grad]
    upstream = [normal(*q.shape[:3], v.shape[3], dtype=q.dtype), normal(*q.shape[:3], dtype=FP32)]

    def outcome(results):
        given = [it.to(result.dtype) for it, result in zip(upstream, results, strict=True)]
        grads = torch.autograd.grad(results, wanted, given, retain_graph=True) if wanted else ()
        return results[0], results[1].nan_to_num(torch.nan, torch.inf, -9), *grads

    got = outcome(call(q, k, v, *functions, return_lse=True, **options))
    exact, rounded = (outcome(plain(it, q, k, v, *functions, **options)) for it in (torch.float64, q.dtype))
    largest = max((it.abs().max().item() for it in exact[2:]), default=None)
    for place, (ours, right, theirs) in enumerate(zip(got, exact, rounded, strict=True)):
        print("checking", ("out", "lse", "q", "k", "v", *["table"] * len(trained))[place])
        assert_near(ours, right, theirs, largest if place > 1 else None)
