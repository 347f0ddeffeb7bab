"""Selective checkpointing, with policies that name PyTorch's attention operators."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from sdpa_tune.torch import _back_ends, attention, patch, stats
from support import BF16, DEVICE, FP32, assert_same, needs_gpu, normal, small

aten = torch.ops.aten
FLASH, EFFICIENT, CUDNN = FUSED = [
    getattr(aten, f"_scaled_dot_product_{name}_attention").default for name in ("flash", "efficient", "cudnn")
]


def checkpointed(call: Callable[..., Tensor], policy: Any, **keywords: Any) -> Callable[..., Tensor]:
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda *it: checkpoint(call, *it, use_reentrant=False, context_fn=contexts, **keywords)


def step(call: Callable[..., Tensor], *tensors: Tensor) -> tuple[list[Tensor], int]:
    """The output and the gradients, and how often forward ran on our kernels."""
    torch.manual_seed(1)
    stats(reset=True)
    with patch():
        out = call(*tensors)
        grads = torch.autograd.grad(out.square().sum(), [it for it in tensors if it.requires_grad])
    return [out, *grads], stats().served


def check(call: Callable[..., Tensor], policy: Any, *tensors: Tensor, passes: int, **keywords: Any) -> None:
    got, served = step(checkpointed(call, policy, **keywords), *tensors)
    assert_same(got, step(call, *tensors)[0])
    assert served == passes


def dropping(*tensors: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*tensors, dropout_p=0.5)


# Each policy, and how often forward runs under it.
POLICIES: dict[str, tuple[Any, int]] = {
    "a list": (FUSED, 1),
    "a function": (lambda _, operator, *__, **___: operator in FUSED, 1),
    "another list": ([aten.mm.default], 2),
    "all but attention": (lambda _, operator, *__, **___: operator not in FUSED, 2),
}


@pytest.mark.parametrize("policy", POLICIES)
def test_the_policy_decides(policy: str) -> None:
    given, passes = POLICIES[policy]
    check(F.scaled_dot_product_attention, given, *small(), passes=passes)
    check(dropping, given, *small(), passes=passes)


@pytest.mark.parametrize("mask", ["boolean", "trained"])
def test_masks(mask: str) -> None:
    bias = normal(9, 14, dtype=FP32)
    given = bias > 0 if mask == "boolean" else bias.requires_grad_()
    check(F.scaled_dot_product_attention, FUSED, *small(), given, passes=1)


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_another_mode_may_watch_just_one_pass(watched: str) -> None:
    def watching(name: str) -> Any:
        return FlopCounterMode(display=False) if name == watched else nullcontext()

    tensors = small()
    want, _ = step(F.scaled_dot_product_attention, *tensors)
    stats(reset=True)
    with patch():
        with watching("forward"):
            out = checkpointed(F.scaled_dot_product_attention, FUSED)(*tensors)
        with watching("backward"):
            grads = torch.autograd.grad(out.square().sum(), tensors)
    assert_same([out, *grads], want)
    assert stats().served == 1


def test_kept_results_keep_their_seed() -> None:
    check(dropping, FUSED, *small(), passes=1, preserve_rng_state=False)


def test_later_draws_repeat() -> None:
    check(lambda *it: F.dropout(dropping(*it)).sin(), FUSED, *small(), passes=1)


def test_a_policy_that_keeps_nothing_allows_two_backward_passes() -> None:
    tensors = small()
    with patch():
        loss = checkpointed(dropping, [])(*tensors).sum()
        assert_same(*(torch.autograd.grad(loss, tensors, retain_graph=True) for _ in range(2)))


@pytest.mark.parametrize(("weights", "passes"), [(None, 1), ("per_head", 2)])
def test_our_function_is_kept_unless_it_returns_weights(weights: Any, passes: int) -> None:
    check(lambda *it: attention(*it, return_weights=weights)[0], FUSED, *small(), passes=passes)


def asked_about(*tensors: Tensor, **options: Any) -> list[tuple[Any, ...]]:
    seen = []

    def policy(_: Any, operator: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
        seen.append((operator, arguments, keywords))
        return CheckpointPolicy.PREFER_RECOMPUTE

    checkpointed(partial(F.scaled_dot_product_attention, **options), policy)(*tensors)
    return [it for it in seen if "attention" in str(it[0])]


@pytest.mark.parametrize(
    ("back_end", "operator", "others"),
    [
        (SDPBackend.FLASH_ATTENTION, FLASH, ()),
        (SDPBackend.EFFICIENT_ATTENTION, EFFICIENT, (None, True)),
        (SDPBackend.CUDNN_ATTENTION, CUDNN, (None, True)),
        (SDPBackend.MATH, EFFICIENT, (None, True)),
    ],
)
def test_the_policy_is_asked_once_in_pytorchs_terms(
    back_end: SDPBackend, operator: Any, others: tuple[Any, ...], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_back_ends, "of_call", lambda *_: back_end)
    tensors = small()
    with patch():
        asked = asked_about(*tensors, is_causal=True, scale=0.5)
    assert asked == [(operator, (*tensors, *others, 0.0, True), {"scale": 0.5})]


@needs_gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_it_is_the_operator_of_the_unpatched_program(dtype: torch.dtype, masked: bool) -> None:
    tensors = [*small(dtype), *[torch.rand(9, 14, device=DEVICE) < 0.7] * masked]
    expected = [it[0] for it in asked_about(*tensors)]
    with patch(always=True):
        assert [it[0] for it in asked_about(*tensors)] == expected


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("policy", "passes"), [(FUSED, 1), ([], 2)])
def test_compiled(policy: list[Any], passes: int) -> None:
    tensors = small()
    compiled = torch.compile(checkpointed(dropping, policy), backend="aot_eager", fullgraph=True)
    (out, _, _, value_grad), served = step(compiled, *tensors)
    # On a GPU the compiler draws from a generator of its own. The output is linear in V, so these agree
    # only if backward drops the weights that forward did.
    torch.testing.assert_close((value_grad * tensors[2]).sum(), 2 * out.square().sum(), rtol=1e-4, atol=0)
    assert not torch.allclose(out, F.scaled_dot_product_attention(*tensors), atol=0.1)
    assert served == passes
