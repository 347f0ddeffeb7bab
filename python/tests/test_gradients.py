"""Autograd: layouts, broadcasting, what flows into backward, and what must not be silently missing."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune.torch import (
    attention,
    flex_attention,
    kernel_family,
    prepare_mask,
    scaled_dot_product_attention,
)
from support import (
    BF16,
    DEVICE,
    FP32,
    assert_same,
    check_training,
    embedded,
    every_regime,
    inputs,
    normal,
    plain,
    small,
    stored_as,
)


def leaf(*shape: int) -> Tensor:
    return normal(*shape, dtype=FP32).requires_grad_()


@every_regime
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_gradients_are_laid_out_like_their_inputs(regime: str, order: tuple[int, ...]) -> None:
    tensors = [stored_as(it, order).requires_grad_() for it in inputs(regime)]
    grads = check_training(*tensors, call=scaled_dot_product_attention)
    assert [it.stride() for it in grads] == [it.stride() for it in tensors]


def test_the_gradients_of_a_fused_projection_are_dense() -> None:
    tensors = leaf(2, 9, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind()
    assert all(grad.transpose(1, 2).is_contiguous() for grad in check_training(*tensors))


UPSTREAM: dict[str, Callable[[Tensor], Tensor]] = {
    "another order": lambda grad: stored_as(grad, (2, 0, 1, 3)),
    "padded rows": lambda grad: embedded(grad, (1024, 256, 24, 1)),
    "misaligned": lambda grad: embedded(grad, grad.stride(), 1),
    "from a sum": lambda grad: grad[0, 0, 0, 0].expand_as(grad),
    "lazily negated": lambda grad: torch._neg_view(grad),
    "zeros with no memory, as from sgn": lambda grad: torch._efficientzerotensor(grad.shape, device=DEVICE),
}


@pytest.mark.parametrize("layout", UPSTREAM)
def test_the_output_gradient_in_any_layout(layout: str) -> None:
    check_training(*small(), upstream=[UPSTREAM[layout](normal(2, 3, 9, 16, dtype=FP32))])


@pytest.mark.parametrize(
    "batches",
    [
        ((), (), ()),
        ((), (2, 3), (3,)),
        ((2, 1), (1, 3), (1, 1)),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 3, 4), (2, 3, 1), (2, 3, 1)),
        ((2, 1, 2, 3), (3, 1, 3), (2, 3, 2, 1)),
    ],
    ids=str,
)
def test_gradients_are_summed_to_shape(batches: tuple[tuple[int, ...], ...]) -> None:
    check_training(*(leaf(*batch, length, 16) for batch, length in zip(batches, (9, 14, 14), strict=True)))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_expanded_input_has_a_gradient_of_its_full_size(axis: int) -> None:
    q, k, v = small()
    k, v = (it.detach().narrow(axis, 0, 1).expand_as(it).requires_grad_() for it in (k, v))
    assert all(grad.is_contiguous() for grad in check_training(q, k, v))


def test_grouped_heads() -> None:
    check_training(leaf(2, 6, 9, 16), leaf(2, 2, 14, 16), leaf(2, 3, 14, 16), enable_gqa=True)


@pytest.mark.parametrize("shape", [(2, 3, 9, 14), (3, 9, 14), (2, 1, 1, 14), (9, 14)], ids=str)
@pytest.mark.parametrize("alone", [False, True])
def test_the_gradient_of_a_mask(shape: tuple[int, ...], alone: bool) -> None:
    check_training(*(it.requires_grad_(not alone) for it in small()), leaf(*shape))


def test_runs_that_share_a_mask_add_up_its_gradient() -> None:
    check_training(*(leaf(2, 3, 2, length, 16) for length in (9, 14, 14)), leaf(3, 1, 9, 14))


@pytest.mark.parametrize(("dim", "dim_v"), [(512, 512), (64, 256)])
@pytest.mark.parametrize("bias", ["normal", "cancelling", "alibi", "function"])
def test_a_dominant_key_keeps_its_weight_in_wide_fp32_under_a_bias(bias: str, dim: int, dim_v: int) -> None:
    score, queries = 100, 20
    k, v = F.normalize(normal(1, 2, 40, dim, dtype=FP32), dim=-1) * dim**0.5, leaf(1, 2, 40, dim_v)
    q = score * dim**-0.5 * k[:, :, :queries]
    if bias == "function":
        out = flex_attention(q, k, v, lambda it, entry, head, query, key: 16 * it - score)
    elif bias == "alibi":
        out = attention(q, k, v, alibi_slopes=torch.tensor([0.1, 0.01], device=DEVICE))
    else:
        mask = normal(queries, 40, dtype=FP32) - score * (bias == "cancelling")
        out, weights = attention(q, k, v, mask, return_weights="per_head")
        torch.testing.assert_close(weights.amax(-1), weights.new_ones(1, 2, queries), rtol=0, atol=2e-7)
    upstream = normal(*out.shape, dtype=FP32)
    (grad,) = torch.autograd.grad(out, v, upstream)
    torch.testing.assert_close(grad[:, :, :queries], upstream, rtol=0, atol=2e-6)


def with_sole_keys(dim: int = 16, dim_v: int = 16) -> list[Tensor]:
    """Each query gives one key a score of 3000, and so all its weight."""
    k = F.normalize(normal(2, 3, 14, dim, dtype=FP32), dim=-1) * dim**0.5
    q = 3000 * dim**-0.5 * k[:, :, :9]
    return [q.requires_grad_(), k.requires_grad_(), leaf(2, 3, 14, dim_v)]


@pytest.mark.parametrize(("dim", "dim_v"), [(16, 16), (64, 256), (512, 512)])
def test_a_row_with_one_key_adds_nothing_to_dq_or_dk_in_fp32(dim: int, dim_v: int) -> None:
    q_grad, k_grad, _ = check_training(*with_sole_keys(dim, dim_v))
    assert not q_grad.any()
    assert not k_grad.any()


@pytest.mark.parametrize("extra", ["mask", "softcap", "dropout", "table"])
def test_a_row_with_one_key_has_no_score_gradient_whatever_the_options(extra: str) -> None:
    q, k, v = with_sole_keys()
    bias = leaf(9, 14)
    if extra == "table":
        out = flex_attention(q, k, v, lambda it, entry, head, query, key: it + bias[query, key])
    else:
        options = {"mask": {"attn_mask": bias}, "softcap": {"softcap": 1e4}, "dropout": {"dropout_p": 0.3}}
        out = attention(q, k, v, **options[extra])
    wanted = (q, k, bias) if extra in ("mask", "table") else (q, k)
    grads = torch.autograd.grad(out, wanted, normal(*out.shape, dtype=FP32))
    assert [it.count_nonzero().item() for it in grads] == [0] * len(wanted)


def test_a_row_with_one_key_passes_on_a_nan_and_the_gradient_of_its_lse() -> None:
    q, k, v = with_sole_keys()
    check_training(q, k, v, return_lse=True)
    upstream = normal(*q.shape, dtype=FP32)
    upstream[0, 0, 4, 0] = torch.nan
    (k_grad,) = torch.autograd.grad(attention(q, k, v), k, upstream)
    assert k_grad[0, 0, 4].isnan().all()


@pytest.mark.parametrize(
    "cause", ["a value of zero", "a loss on the other weight", "a small loss on the lse"]
)
def test_a_key_with_all_the_weight_keeps_a_gradient_that_is_no_rounding_error(cause: str) -> None:
    """The other key's weight, 2e-9, is lost in the row's sum."""
    q, k, v = torch.zeros(1, 1, 1, 16), torch.zeros(1, 1, 2, 16), torch.ones(1, 1, 2, 16)
    q[..., 0], k[0, 0, 0, 0], v[0, 0, 0] = 4, 20, cause != "a value of zero"

    def of_first_key(call: Callable[..., Any], dtype: torch.dtype) -> Tensor:
        tensors = [it.to(DEVICE, dtype).clone().requires_grad_() for it in (q, k, v)]
        out, lse, weights = call(*tensors, return_lse=True, return_weights="per_head")
        loss = out.sum()
        if cause == "a loss on the other weight":
            loss = loss + weights[..., 1].log().sum()
        if cause == "a small loss on the lse":
            loss = loss + 2**-17 * lse.sum()
        return torch.autograd.grad(loss, tensors[1])[0][0, 0, 0].float()

    exact = of_first_key(partial(plain, torch.float64), torch.float64)
    torch.testing.assert_close(of_first_key(attention, FP32), exact, rtol=1e-3, atol=0)


def test_keys_that_a_large_bias_brings_near_the_max_keep_their_weights() -> None:
    """At -1e6 a rounding is 1/16, so these scores are exact, and one rounding apart."""
    q = torch.zeros(1, 2, 20, 512, device=DEVICE, requires_grad=True)
    k, v = leaf(1, 2, 40, 512), leaf(1, 2, 40, 512)
    mask = (-1e6 - torch.arange(40, device=DEVICE) / 16).repeat(20, 1)
    check_training(q, k, v, mask, return_weights="per_head")


def test_an_empty_row_has_no_gradient() -> None:
    mask = normal(9, 14, dtype=FP32)
    mask[4] = -torch.inf
    assert not check_training(*small(), mask)[0][:, :, 4].any()


@pytest.mark.parametrize("empty", ["batch", "heads", "len_q", "len_k", "dim_v"])
def test_empty_sizes_have_zero_gradients(empty: str) -> None:
    batch, heads, len_q, len_k, dim_v = (
        {"batch": 2, "heads": 3, "len_q": 5, "len_k": 7, "dim_v": 16} | {empty: 0}
    ).values()
    tensors: Any = [leaf(batch, heads, *shape) for shape in [(len_q, 16), (len_k, 16), (len_k, dim_v)]]
    tensors.append(leaf(len_q, len_k))
    grads = torch.autograd.grad(attention(*tensors).sum(), tensors)
    assert all(torch.equal(grad, torch.zeros_like(it)) for grad, it in zip(grads, tensors, strict=True))


def test_no_heads_give_weights_of_zero() -> None:
    torch.full((2, 9, 14), torch.nan, device=DEVICE)
    q, k, v = (it[:, :0] for it in small())
    _, weights = attention(q, k, v, return_weights="averaged")
    assert torch.equal(weights, torch.zeros(2, 9, 14, device=DEVICE))


def test_key_lengths_past_32_bits_hide_nothing() -> None:
    tensors, lengths = small(), torch.tensor([1 << 32, (1 << 63) - 1], device=DEVICE)
    assert_same(attention(*tensors, key_lengths=lengths), plain(FP32, *tensors))


def test_a_square_causal_bias_keeps_its_corner_under_key_lengths() -> None:
    tensors, lengths = small(len_k=9), torch.tensor([9, 5], device=DEVICE)
    expected = plain(FP32, *tensors, is_causal=True, causal_corner="bottom_right", key_lengths=lengths)
    assert_same(attention(*tensors, causal_lower_right(9, 9), key_lengths=lengths), expected)


def test_no_keys_give_an_lse_of_minus_infinity() -> None:
    out, lse, weights = attention(*small(len_k=0), return_lse=True, return_weights="averaged")
    assert not out.any()
    assert lse.isneginf().all()
    assert weights.shape == (2, 9, 0)


EXTRAS: dict[str, dict[str, Any]] = {
    "window": {"window": (3, 1)},
    "cache": {
        "is_causal": True,
        "causal_corner": "bottom_right",
        "key_lengths": torch.tensor([14, 5], device=DEVICE),
    },
    "softcap": {"softcap": 1.5, "scale": 0.7},
    "lse": {"return_lse": True},
    "weights": {"return_weights": "per_head"},
    "both": {"return_lse": True, "return_weights": "averaged"},
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_what_attention_adds(extra: str) -> None:
    check_training(*small(), **EXTRAS[extra])


@pytest.mark.parametrize("used", [0, 1, 2])
def test_a_loss_of_one_result_among_three(used: int) -> None:
    tensors = small()
    ours, theirs = attention(*tensors, **EXTRAS["both"]), plain(FP32, *tensors, **EXTRAS["both"])
    assert_same(*(torch.autograd.grad(it[used].square().sum(), tensors[:2]) for it in (ours, theirs)))


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_a_windowed_model_trains_with_no_copy_and_no_warning(dropout_p: float, launched: list[Any]) -> None:
    batch = 256 if DEVICE == "cuda" else 2
    leaves = [normal(batch, 64, 8, 16).requires_grad_() for _ in range(3)]
    band = torch.ones(64, 64, dtype=BF16, device=DEVICE).tril().triu(-7).log()
    head, labels = (
        torch.nn.Linear(128, 10, device=DEVICE, dtype=BF16),
        torch.randint(10, (batch * 64,), device=DEVICE),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        q, k, v = (it.transpose(1, 2) for it in leaves)
        out = scaled_dot_product_attention(q, k, v, band, dropout_p)
        arrived: list[Tensor] = []
        out.register_hook(arrived.append)
        F.cross_entropy(head(out.transpose(1, 2).view(-1, 128)), labels).backward()
    grads = [it.grad for it in leaves if it.grad is not None]
    assert all(it.isfinite().all() and it.any() for it in grads)
    # The kernels read and wrote these very tensors.
    addresses = [it.data_ptr() for it in (q, k, v, out, *arrived, *grads)]
    names = ["q", "k", "v", "out", "out_grad", "q_grad", "k_grad", "v_grad"]
    assert [launched[1][name] for name in names] == addresses
    # But for a mask that PyTorch would not save, as under dropout on the CPU.
    assert (launched[1]["mask"] == band.data_ptr()) == (DEVICE == "cuda" or not dropout_p)

    with torch.random.fork_rng():
        kept = attention(q, k, v, band, dropout_p, return_weights="per_head")[1] != 0 if dropout_p else 1

    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **_: Any) -> Tensor:
        return scaled_dot_product_attention(q, k, v, mask, dropout_p)

    check_training(q, k, v, band, call=call, gains=kept / (1 - dropout_p))


def test_deterministic_algorithms_give_the_same_bits(planned: list[Any]) -> None:
    tensors: Any = [it.requires_grad_() for it in inputs("long")]
    out = attention(*tensors)
    upstream = torch.randn_like(out)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (torch.autograd.grad(out, tensors, upstream, retain_graph=True) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(*pair) for grads in others for pair in zip(grads, first, strict=True))
    torch.autograd.grad(out, tensors, upstream)
    assert ["deterministic" in call for call, _ in planned if "backward" in call] == [True, False]


@pytest.mark.parametrize("hook", ["offload", "restride"])
def test_backward_reads_the_saved_tensors_afresh(hook: str) -> None:
    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        moved = torch.autograd.graph.saved_tensors_hooks(
            lambda it: stored_as(it, range(it.dim())[::-1]), lambda it: it
        )
        with torch.autograd.graph.save_on_cpu(pin_memory=True) if hook == "offload" else moved:
            return attention(q, k, v, prepare_mask(mask))

    mask = (torch.rand(2, 1, 1, 14, device=DEVICE) < 0.7).expand(2, 3, 9, 14)
    check_training(
        *(stored_as(it.detach(), (0, 2, 1, 3)).requires_grad_() for it in small()), mask, call=call
    )


def test_a_mask_from_inference_mode() -> None:
    with torch.inference_mode():
        mask = torch.rand(9, 14, device=DEVICE) < 0.7
    tensors = small()
    assert_same(
        *(
            torch.autograd.grad(it.sum(), tensors)
            for it in (attention(*tensors, mask), plain(FP32, *tensors, mask))
        )
    )


def test_a_mask_from_inference_mode_is_saved_unexpanded() -> None:
    with torch.inference_mode():
        mask = (torch.rand(2, 1, 1, 14, device=DEVICE) < 0.7).expand(2, 3, 9, 14)
    out = attention(*small(), mask)
    (saved,) = (it for it in out.grad_fn.saved_tensors if it is not None and it.dtype == torch.bool)  # type: ignore[union-attr]
    assert torch.equal(saved, mask)
    assert saved.untyped_storage().nbytes() == 2 * 14


def test_a_forced_family_holds_for_backward_too(planned: list[Any]) -> None:
    tensors = small()
    with kernel_family("portable"):
        out = attention(*tensors)
    out.backward(torch.ones_like(out))
    attention(*tensors)
    assert [family for _, family in planned] == ["portable", "portable", None]
    with kernel_family("hopper"), pytest.raises(UnsupportedError, match="hopper"):
        scaled_dot_product_attention(*tensors)
    with kernel_family("hoper"), pytest.raises(InvalidInputError, match="unknown kernel family"):
        attention(*tensors)


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
def test_a_forced_family_takes_the_gradient_of_a_sum() -> None:
    with kernel_family("hopper"):
        tensors: Any = [it.requires_grad_() for it in inputs("short")]
        check_training(*tensors, upstream=[normal().expand_as(tensors[0])])
