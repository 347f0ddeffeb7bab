"""Nobody loses accuracy by switching to us, whatever the scores are like."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_tune.torch import attention, kernel_family, scaled_dot_product_attention
from support import BF16, DEVICE, FP16, FP32, needs_gpu, normal

pytestmark = needs_gpu

LENGTH, DIM = 2048, 128
KERNELS = [(BF16, "hopper"), (FP16, "hopper"), (BF16, "portable"), (FP32, "hopper-fp32"), (FP32, "portable")]
every_kernel = pytest.mark.parametrize(("dtype", "family"), KERNELS, ids=str)


@pytest.fixture(autouse=True)
def _served(request):
    family = request.node.callspec.params.get("family")
    if family in ("hopper", "hopper-fp32") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")


def spread(factor):
    return [factor * normal(1, 2, LENGTH, DIM, dtype=FP32) for _ in range(3)]


def matched(factor):
    """Each query is a multiple of some key."""
    _, k, v = spread(1)
    return [factor * k[:, :, torch.randperm(LENGTH)], k, v]


def led(score, key=0):
    q, k, v = spread(1)
    q[..., 0], k[..., 0] = DIM**0.5, 0
    k[:, :, key, 0] = score
    return [q, k, v]


SCORES = {
    "normal": (lambda: spread(1), False),
    "three-times-normal": (lambda: spread(3), True),
    "matched": (lambda: matched(1.5), False),
    "closely-matched": (lambda: matched(2.2), False),
    "sink-of-12": (lambda: led(12), True),
    "sink-of-20": (lambda: led(20), True),
    "sink-of-30": (lambda: led(30), True),
    "middle-key-of-20": (lambda: led(20, 1000), False),
}


def errors(attend, tensors, upstream, **options):
    """The RMS errors of the output and the three gradients."""

    def results(attend, dtype):
        leaves = [it.detach().to(dtype).requires_grad_() for it in tensors]
        out = attend(*leaves, **options)
        return out, *torch.autograd.grad(out, leaves, upstream.to(dtype))

    pairs = zip(
        results(attend, tensors[0].dtype), results(F.scaled_dot_product_attention, torch.float64), strict=True
    )
    return torch.stack([(got - exact).square().mean().sqrt() for got, exact in pairs])


def pytorchs(q, *others, **options):
    if q.dtype == FP32:
        return F.scaled_dot_product_attention(q, *others, **options)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, *others, **options)


def assert_as_accurate(tensors, **options):
    upstream = normal(*tensors[0].shape, dtype=tensors[0].dtype)
    ours, theirs = (
        errors(it, tensors, upstream, **options) for it in (scaled_dot_product_attention, pytorchs)
    )
    ratios = (ours / theirs).tolist()
    assert (ours <= (2.5 if upstream.dtype == FP32 else 1.5) * theirs).all(), f"out, dQ, dK, dV: {ratios}"


@every_kernel
@pytest.mark.parametrize("scores", SCORES)
def test_errors_are_about_those_of_pytorch(dtype, family, scores):
    make, is_causal = SCORES[scores]
    # Under a sink, dK's error is that of one row a head, so a few draws make one sample.
    tensors = [torch.cat(draws, 1).to(dtype) for draws in zip(*(make() for _ in range(4)), strict=True)]
    with kernel_family(family):
        assert_as_accurate(tensors, is_causal=is_causal)


@pytest.mark.parametrize("dim", [3, 8, 512])
@pytest.mark.parametrize("batch", [(2000,), (500, 4)], ids=["unfused", "fused"])
def test_fp32_on_a_few_keys_with_large_values(batch, dim):
    """PyTorch takes three dimensions through its unfused operators, which are its most accurate."""
    assert_as_accurate([torch.empty(*batch, rows, dim, device=DEVICE).uniform_(-9, 9) for rows in (3, 6, 6)])


@every_kernel
@pytest.mark.parametrize("key", [0, 1000, LENGTH - 1])
def test_a_key_that_outweighs_the_rest_gives_its_value(dtype, family, key):
    q, k, v = (it.to(dtype) for it in led(34 if dtype == FP32 else 21, key))
    v[:, :, key] += v[:, :, key].sign() / 4
    with kernel_family(family):
        out = scaled_dot_product_attention(q, k, v)
    assert torch.equal(out, v[:, :, key, None].expand_as(out))


@every_kernel
def test_later_tokens_leave_earlier_rows_their_bits(dtype, family):
    first, second = ([it.to(dtype) for it in spread(factor)] for factor in (3, 30))
    kept = 1001
    for old, new in zip(first, second, strict=True):
        new[:, :, :kept] = old[:, :, :kept]
    with kernel_family(family):
        outs = [scaled_dot_product_attention(*it, is_causal=True)[:, :, :kept] for it in (first, second)]
    assert torch.equal(*outs)


@pytest.mark.parametrize("family", ["hopper-fp32"])
@pytest.mark.parametrize("dim", [16, 72, 128])
def test_fp32_scores_have_the_same_bits_in_every_family(family, dim):
    """Backward may take another family than forward, and must find the scores that forward had."""
    tensors = [3 * normal(64, 8, rows, dim, dtype=FP32) for rows in (3, 200, 200)]
    found = []
    for name in (family, "portable", "decode"):
        with kernel_family(name):
            found.append(attention(*tensors, return_max_scores=True)[1])
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])


@pytest.mark.parametrize(
    ("len_q", "heads_v", "dim", "dim_v"),
    [(200, 2, 64, 64), (40, 4, 64, 64), (200, 4, 64, 256), (200, 4, 32, 512)],
    ids=["backward-on-warps", "forward-on-warps", "wide-v", "very-wide-v"],
)
def test_fp32_backward_finds_the_weight_of_a_dominant_key(len_q, heads_v, dim, dim_v):
    k, v = normal(1, 4, 600, dim, dtype=FP32), normal(1, heads_v, 600, dim_v, dtype=FP32).requires_grad_()
    k = F.normalize(k, dim=-1) * dim**0.5
    q = 30 * k[:, :, :len_q] + normal(1, 4, len_q, dim, dtype=FP32)
    out = scaled_dot_product_attention(q, k, v, enable_gqa=True)
    upstream = normal(*out.shape, dtype=FP32)
    (found,) = torch.autograd.grad(out, v, upstream)
    expected = upstream.unflatten(1, (heads_v, -1)).sum(2)
    torch.testing.assert_close(found[:, :, :len_q], expected, rtol=0, atol=9e-6)
