"""Query, key and value in float8, and 16-bit ones that may be rounded to it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from sdpa_tune import InvalidInputError, UnsupportedError, flash_attn_3
from sdpa_tune.torch import (
    _calls,
    _devices,
    _planning,
    attention,
    kernel_family,
    patch,
    scaled_dot_product_attention,
)
from support import BF16, DEVICE, FP32, needs_gpu, normal, plain

E4M3 = torch.float8_e4m3fn


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.fixture
def call():
    """As FlashAttention has them: Q, K and V, their descales, and the exact causal output."""
    tensors = [normal(2, 160, heads, 64, dtype=FP32).to(E4M3) for heads in (4, 2, 2)]
    descales = [0.5 + torch.rand(2, 2, device=DEVICE) for _ in tensors]
    real = [
        it.double().transpose(1, 2) * scale.repeat_interleave(it.shape[2] // 2, 1)[..., None, None]
        for it, scale in zip(tensors, descales, strict=True)
    ]
    exact = plain(torch.float64, *real, is_causal=True, enable_gqa=True).transpose(1, 2)
    return tensors, dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)), exact


@pytest.mark.parametrize("family", [None, "decode"])
@pytest.mark.parametrize("form", ["dense", "packed", "paged", "compiled"])
def test_flash_attention_takes_it_with_its_descales(call, form, family):
    (q, k, v), descales, exact = call
    offsets, table = ints(0, 160, 320), ints(*range(20)).view(2, 10)
    attend = {
        "dense": lambda **it: flash_attn_3.flash_attn_func(q, k, v, **it),
        "packed": lambda **it: flash_attn_3.flash_attn_varlen_func(
            *(rows.flatten(0, 1) for rows in (q, k, v)), offsets, offsets, 160, 160, **it
        ),
        "paged": lambda **it: flash_attn_3.flash_attn_with_kvcache(
            q, k.view(20, 16, 2, 64), v.view(20, 16, 2, 64), page_table=table, **it
        ),
    }
    attend["compiled"] = torch.compile(attend["dense"], backend="aot_eager", fullgraph=True)
    with kernel_family(family):
        out = attend[form](causal=True, **descales)
    assert out.dtype == BF16
    assert error(out.view(exact.shape), exact) < (0.004 if family else 0.03)


def test_attention_takes_numbers_and_a_mask():
    q, k, v = (normal(1, 2, 140, 64, dtype=FP32).to(E4M3) for _ in range(3))
    bias = normal(140, 140, dtype=BF16)
    out = attention(q, k, v, bias, q_scale=0.5, k_scale=3.0, v_scale=2.0)
    assert error(out, plain(torch.float64, 0.5 * q.double(), 3 * k.double(), 2 * v.double(), bias)) < 0.03


@pytest.mark.parametrize("keys", [4096, pytest.param(131072, marks=needs_gpu)])
def test_long_flat_rows_keep_their_sums(keys):
    q, k, v = (normal(1, 1, rows, 64, dtype=FP32) for rows in (129, keys, keys))
    q, k, v = (0.2 * q).to(E4M3), k.to(E4M3), (1 + v).to(E4M3)
    with kernel_family("hopper"):
        assert error(attention(q, k, v), plain(torch.float64, q, k, v)) < 0.02


def test_refusals():
    wide = normal(1, 2, 8, 64, dtype=BF16)
    narrow = wide.to(E4M3)
    with pytest.raises(InvalidInputError, match="q_scale is for"):
        attention(wide, narrow, narrow, allow_lowp_kv=True, q_scale=2.0)
    with pytest.raises(InvalidInputError, match="key is torch.float8_e5m2"):
        attention(narrow, *[wide.to(torch.float8_e5m2)] * 2)
    with pytest.raises(InvalidInputError, match="key is torch.bfloat16"):
        attention(narrow, wide, wide)
    with pytest.raises(InvalidInputError, match=r"sdpa_tune\.torch\.attention"):
        scaled_dot_product_attention(narrow, narrow, narrow)
    with pytest.raises(UnsupportedError, match="no gradients"):
        attention(narrow.clone().requires_grad_(), narrow, narrow)


def test_rounding_is_allowed_only_when_asked_and_never_under_gradients(monkeypatch):
    allowed, runs = [], _planning._runs
    monkeypatch.setattr(
        _planning, "_runs", lambda keys, *others: allowed.append("allow_fp8" in keys) or runs(keys, *others)
    )
    q, k, v = (normal(1, 2, 77, 64, dtype=BF16) for _ in range(3))
    usual = attention(q, k, v)
    # So small a call is faster as it is.
    assert error(attention(q, k, v, allow_fp8=True), usual.double()) < 0.004
    attention(q.clone().requires_grad_(), k, v, allow_fp8=True)
    assert allowed == [False, True, False]
    for allow_fp8 in (True, False):
        with patch(allow_fp8=allow_fp8):
            F.scaled_dot_product_attention(q, k, v, is_causal=True)
        assert allowed[-1] == allow_fp8


@pytest.fixture
def rounded(monkeypatch, tmp_path):
    """Inputs whose record says to round them, with causality too."""
    record = """[[record]]
    problem = { batch = 1, heads = 2, len_q = 130, len_k = 300, head_dim = 64, allow_fp8 = true%s }
    config = { family = "hopper", block_q = 128, block_k = 64, quantise = true }
    time_us = 1.0
    measured_on = { gpu = "Made up", arch = "sm_90", sm_count = 132, nvrtc = "13.0", templates = "0" }
    """
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 rounds")
    (path := tmp_path / "records.toml").write_text("format = 1\n" + record % "" + record % ", causal = true")
    monkeypatch.setenv("SDPA_TUNE_DB", str(path))
    monkeypatch.setattr(_devices, "_runtimes", {})
    _calls.forget()
    yield [normal(1, 2, rows, 64, dtype=BF16) for rows in (130, 300, 300)]
    _calls.forget()


def test_an_infinity_spoils_only_what_it_reaches(rounded):
    q, k, v = rounded
    exact = plain(torch.float64, q, k, v)
    q[0, 0, 0, 3] = v[0, 1, 5, 0] = torch.inf
    out = attention(q, k, v, allow_fp8=True)
    assert 0.02 < error(out[..., 1:, 1:], exact[..., 1:, 1:]) < 0.07
    assert out[0, 0, 0].isnan().all()
    assert out[0, 1, :, 0].isnan().all()


def test_keys_that_no_query_sees_keep_a_call_from_rounding(rounded):
    q, k, v = rounded
    k[..., 200:, :] = 1e4
    for hiding in ({"is_causal": True}, {"attn_mask": (torch.arange(300, device=DEVICE) < 200)[None]}):
        assert (
            error(attention(q, k, v, allow_fp8=True, **hiding), attention(q, k, v, **hiding).double()) < 0.005
        )


def test_gradients_under_vmap_keep_a_call_from_rounding(rounded):
    q, k, v = rounded
    exact, attend = plain(torch.float64, q, k, v), torch.vmap(lambda *it: attention(*it, allow_fp8=True))
    assert error(attend(q, k, v), exact) > 0.02
    assert error(attend(q.requires_grad_(), k, v).detach(), exact) < 0.005


def test_compiled_code_stops_rounding_with_its_patch(rounded):
    exact = plain(torch.float64, *rounded)
    compiled = torch.compile(lambda: F.scaled_dot_product_attention(*rounded), backend="aot_eager")
    for allow_fp8 in (True, False):
        with patch(allow_fp8=allow_fp8):
            assert (error(compiled(), exact) > 0.02) == allow_fp8


@needs_gpu
def test_a_long_call_is_rounded_on_hopper():
    q, k, v = (normal(1, 16, 16384, 128, dtype=BF16) for _ in range(3))
    exact, exact_lse = attention(q, k + 3, v, return_lse=True)
    out, lse = attention(q, k + 3, v, allow_fp8=True, return_lse=True)
    assert (0.02 if torch.cuda.get_device_capability() == (9, 0) else -1) < error(out, exact.double()) < 0.07
    assert (lse - exact_lse).abs().max() < 0.05


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/fp8.md").read_text()
    names = {}
    exec(page.split("```python")[1].split("```")[0].replace('"cuda"', repr(str(DEVICE))), names)
    assert error(names["out"], plain(torch.float64, *names["wide"], is_causal=True)) < 0.07
