"""What `attention` adds to PyTorch's arguments, forward and backward."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune.torch import attention, patch
from support import (
    DEVICE,
    FP32,
    assert_right,
    assert_same,
    check_training,
    every_regime,
    inputs,
    needs_gpu,
    normal,
    plain,
    small,
)

reference = partial(plain, FP32)


def trained(regime):
    return [it.requires_grad_() for it in inputs(regime)]


@every_regime
@pytest.mark.parametrize(
    ("window", "corner"), [((None, 3), "top_left"), ((7, None), "bottom_right"), ((7, 3), "bottom_right")]
)
def test_a_window_may_be_open_or_from_the_bottom_right(regime, window, corner):
    check_training(*trained(regime), window=window, causal_corner=corner)


def test_a_window_that_is_open_before_and_closed_after_is_causality():
    assert torch.equal(
        attention(*(tensors := small()), window=(None, 0)), attention(*tensors, is_causal=True)
    )


@every_regime
@pytest.mark.parametrize("is_causal", [False, True])
def test_chunks(regime, is_causal):
    check_training(*trained(regime), chunk=12, is_causal=is_causal, causal_corner="bottom_right")


def test_each_chunk_is_attention_of_its_own():
    tensors = small(len_q=12, len_k=12)
    apart = [attention(*[it[:, :, start : start + 4] for it in tensors]) for start in (0, 4, 8)]
    assert_same(attention(*tensors, chunk=4), torch.cat(apart, 2))


def with_sinks(call, **options):
    return lambda q, k, v, sinks, *mask: call(q, k, v, *mask, sinks=sinks, **options)


def results_and_gradients(call, tensors):
    results = call(*tensors)
    loss = sum(it.float().sin().sum() for it in results)
    return results, torch.autograd.grad(loss, [it for it in tensors if it.requires_grad])


@every_regime
def test_sinks(regime):
    q, k, v = trained(regime)
    check_training(q, k, v, sinks=3 + normal(q.shape[1]), is_causal=True, return_lse=True)


@pytest.mark.parametrize("len_k", [14, 3, 0])
@pytest.mark.parametrize("dtype", [FP32, torch.float64], ids=str)
def test_sinks_have_a_gradient_even_where_rows_see_no_key(len_k, dtype):
    tensors = [*small(len_k=len_k), normal(3, dtype=dtype).requires_grad_()]
    options = {"is_causal": True, "causal_corner": "bottom_right", "return_lse": True}
    ours, theirs = (
        results_and_gradients(with_sinks(it, **options), tensors) for it in (attention, reference)
    )
    assert_same(ours, theirs)
    assert ours[1][3].dtype == dtype


def test_sinks_alone_may_need_a_gradient_at_any_rank():
    q, k, v = (normal(3, 2, 4, 3, length, 16, dtype=FP32).transpose(0, 1) for length in (9, 14, 14))
    tensors = [q, k, v, normal(6, dtype=FP32)[::2].requires_grad_()]
    assert_same(
        *(results_and_gradients(with_sinks(it, return_lse=True), tensors) for it in (attention, reference))
    )


def test_sinks_under_compile_vmap_and_higher_derivatives(compiler):
    tensors = (*small(), normal(3, dtype=FP32).requires_grad_())
    ours, theirs = (with_sinks(it, return_lse=True) for it in (attention, reference))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(results_and_gradients(compiled, tensors), results_and_gradients(theirs, tensors))
    many = (*tensors[:3], normal(4, 3, dtype=FP32).requires_grad_())
    assert_same(
        *(results_and_gradients(torch.vmap(it, (None, None, None, 0)), many) for it in (ours, theirs))
    )
    tangents = tuple(torch.randn_like(it) for it in tensors)
    assert_same(*(torch.func.jvp(it, tensors, tangents) for it in (ours, theirs)))

    def second(call):
        grads = torch.autograd.grad(sum(it.sin().sum() for it in call(*tensors)), tensors, create_graph=True)
        return torch.autograd.grad(sum(it.sin().sum() for it in grads), tensors)

    assert_same(second(ours), second(theirs))


def test_sinks_of_another_shape_are_refused():
    with pytest.raises(InvalidInputError, match=r"sinks is \(4,\)"):
        attention(*small(), sinks=normal(4))


@every_regime
@pytest.mark.parametrize("for_each_entry", [False, True])
def test_alibi(regime, for_each_entry):
    q, k, v = trained(regime)
    slopes = torch.rand(q.shape[1 - for_each_entry : 2], device=q.device) / 4
    check_training(q, k, v, alibi_slopes=slopes, causal_corner="bottom_right")


def test_slopes_that_need_a_gradient_are_refused():
    with pytest.raises(UnsupportedError, match="alibi_slopes"):
        attention(*small(), alibi_slopes=normal(3).requires_grad_())


@every_regime
def test_the_largest_visible_score_of_each_head(regime):
    q, k, v = trained(regime)
    out, most = attention(q, k, v, is_causal=True, return_max_scores=True)
    scores = q.double() @ k.double().mT / 8
    assert_same(most, scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).amax((-2, -1)))
    assert (most.dtype, most.requires_grad) == (FP32, False)
    grads = [torch.autograd.grad(it.sum(), v) for it in (out, attention(q, k, v, is_causal=True))]
    torch.testing.assert_close(*grads, atol=0.05, rtol=0.02)


@pytest.mark.parametrize(("len_q", "len_k"), [(0, 14), (9, 0)])
def test_the_largest_of_no_scores_is_minus_infinity(len_q, len_k):
    _, most = attention(*small(len_q=len_q, len_k=len_k), return_max_scores=True)
    assert most.tolist() == [[-torch.inf] * 3] * 2


def test_the_largest_scores_under_compile_and_forward_mode(compiler):
    tensors = small()
    call = partial(attention, return_lse=True, return_max_scores=True)
    expected = call(*tensors)
    assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(*tensors), expected)
    assert_same(torch.func.jvp(call, tensors, tensors)[0], expected)


def in_fp8(regime):
    """With half as many heads in K and V."""
    q, k, v = inputs(regime)
    return q, k[:, ::2].to(torch.float8_e4m3fn), v[:, ::2].to(torch.float8_e4m3fn)


@every_regime
@pytest.mark.parametrize("axes", [2, 1, 0])
def test_fp8_scales_for_each_entry_and_head(regime, axes):
    q, k, v = in_fp8(regime)
    k_scale, v_scale = (0.5 + torch.rand(k.shape[2 - axes : 2], device=q.device) for _ in range(2))
    out = attention(q, k, v, enable_gqa=True, allow_lowp_kv=True, k_scale=k_scale, v_scale=v_scale)
    scaled = [it.double() * scale[..., None, None] for it, scale in ((k, k_scale), (v, v_scale))]
    assert_right(out, q, *scaled, enable_gqa=True)


def test_heads_that_share_their_keys_may_differ_in_scale():
    q, k, v = in_fp8("decode")
    k, v, scale = k[:, :1].expand_as(k), v[:, :1].expand_as(v), torch.tensor([0.5, 2.0], device=q.device)
    out = attention(q, k, v, enable_gqa=True, allow_lowp_kv=True, k_scale=0.3, v_scale=scale)
    assert_right(out, q, 0.3 * k.double(), v.double() * scale[:, None, None], enable_gqa=True)


@needs_gpu
def test_a_graph_reads_fp8_scales_in_each_replay():
    (q, k, v), scale, graph = in_fp8("decode"), torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, k, v, enable_gqa=True, allow_lowp_kv=True, k_scale=scale, v_scale=scale)
    scale.fill_(0.25)
    graph.replay()
    assert_right(out, q, k.double() / 4, v.double() / 4, enable_gqa=True)


def test_a_tensor_of_scales_needs_fp8():
    with pytest.raises(InvalidInputError, match="are for float8"):
        attention(*small(), k_scale=normal(3))


def test_frozen_sinks_may_change_before_backward() -> None:
    (q, k, v), sinks = small(), normal(3, dtype=FP32)
    expected = torch.autograd.grad(attention(q, k, v, sinks=sinks).sum(), q)[0]
    out = attention(q, k, v, sinks=sinks)
    sinks.add_(3)
    assert torch.equal(torch.autograd.grad(out.sum(), q)[0], expected)


def test_numbers_of_other_types_are_taken_for_their_value() -> None:
    q, k, v = small()
    assert torch.equal(attention(q, k, v, dropout_p=1e-50), attention(q, k, v))
    assert torch.equal(attention(q, k, v, window=(3, False)), attention(q, k, v, window=(3, 0)))
    bias = causal_lower_right(q.shape[-2], k.shape[-2])
    with patch():
        found = F.scaled_dot_product_attention(q, k, v, bias, scale=torch.tensor(0.25))
    assert torch.equal(found, attention(q, k, v, bias, scale=0.25))


def test_forward_mode_refuses_scales_of_wide_keys() -> None:
    q, k, v = (it.detach() for it in small())
    scale = torch.full((3,), 2.0, device=DEVICE)
    with pytest.raises(InvalidInputError, match="are for float8"):
        torch.func.jvp(lambda q: attention(q, k, v, k_scale=scale), (q,), (q,))
