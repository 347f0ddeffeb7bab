"""Calls that are refused before any launch."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune.torch import attention, scaled_dot_product_attention
from support import BF16, DEVICE, FP16, FP32, check, inputs, needs_gpu, normal

E4M3 = torch.float8_e4m3fn
SHAPE = (2, 4, 5, 8)


def zeros(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.zeros(shape or SHAPE, dtype=dtype)


def each(names: str, tensor: Tensor) -> dict[str, Any]:
    return dict.fromkeys(names.split(), tensor)


INVALID: dict[str, dict[str, Any]] = {
    "key is torch.float16": {"key": zeros(dtype=FP16)},
    "pass allow_lowp_kv": each("key value", zeros(dtype=E4M3)),
    "value is torch.bfloat16": {"key": zeros(dtype=E4M3), "allow_lowp_kv": True},
    "under a Q of fp32": each("key value", zeros(dtype=E4M3))
    | {"query": zeros(dtype=FP32), "allow_lowp_kv": True},
    "are for float8": {"k_scale": 2.0},
    "query is torch.int32": each("query key value", zeros(dtype=torch.int32)),
    "at least 2 dimensions": {"query": zeros(8)},
    "differ, 8 and 16": {"key": zeros(2, 4, 5, 16)},
    "differ, 5 and 6": {"value": zeros(2, 4, 6, 8)},
    r"\(2, 3, 2\) of dimension -4": {"key": zeros(3, 4, 5, 8)},
    "pass enable_gqa": each("key value", zeros(2, 2, 5, 8)),
    r"key is \(2, 3, 5, 8\).*must divide": {"key": zeros(2, 3, 5, 8), "enable_gqa": True},
    r"value is \(2, 0, 5, 8\).*must divide": {"value": zeros(2, 0, 5, 8), "enable_gqa": True},
    r"attn_mask is \(5, 6\)": {"attn_mask": zeros(5, 6)},
    r"attn_mask is \(1, 2, 4, 5, 5\)": {"attn_mask": zeros(1, 2, 4, 5, 5)},
    "attn_mask is torch.float16": {"attn_mask": zeros(5, 5, dtype=FP16)},
    "attn_mask is torch.uint8": {"attn_mask": zeros(5, 5, dtype=torch.uint8)},
    "value is a list": {"value": [1.0]},
    "scale is NaN": {"scale": torch.nan},
    "dropout_p is -0.1": {"dropout_p": -0.1},
    "dropout_p is 1.5": {"dropout_p": 1.5},
    "dropout_p is nan": {"dropout_p": torch.nan},
}
UNSUPPORTED: dict[str, dict[str, Any]] = {
    "float64": each("query key value", zeros(dtype=torch.float64)),
    "head dim above 1024": {"value": zeros(2, 4, 5, 1025)},
    "nested or sparse": {"key": zeros().to_sparse()},
    "which has no gradients": each("key value", zeros(dtype=E4M3))
    | {"query": zeros().requires_grad_(), "allow_lowp_kv": True},
}


def call(device: str, changes: dict[str, Any]) -> None:
    arguments = each("query key value", zeros()) | changes
    moved: dict[str, Any] = {
        name: it.to(device) if type(it) is Tensor else it for name, it in arguments.items()
    }
    is_extended = "allow_lowp_kv" in changes or "k_scale" in changes
    function: Callable[..., Tensor] = attention if is_extended else scaled_dot_product_attention
    function(**moved)


@pytest.mark.parametrize("words", INVALID)
def test_invalid(words: str) -> None:
    with pytest.raises(ValueError, match=words) as caught:
        call(DEVICE, INVALID[words])
    assert isinstance(caught.value, RuntimeError)
    assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_unsupported(words: str) -> None:
    with pytest.raises(UnsupportedError, match=words) as caught:
        call(DEVICE, UNSUPPORTED[words])
    assert not isinstance(caught.value, ValueError)


def test_devices() -> None:
    with pytest.raises(InvalidInputError, match="query is on c.* and value is on meta"):
        scaled_dot_product_attention(zeros().to(DEVICE), zeros().to(DEVICE), zeros().to("meta"))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"causal_corner": "lower", "is_causal": True}, "causal_corner is 'lower'"),
        ({"causal_corner": "bottom_right"}, "needs is_causal"),
        ({"chunk": 0}, "chunk is 0"),
        ({"window": 4}, "window is 4"),
        ({"window": (4, -1)}, r"window is \(4, -1\)"),
        ({"softcap": 0}, "softcap is 0"),
        ({"return_weights": True}, "return_weights is True"),
        ({"key_lengths": [1, 2]}, "key_lengths is a list"),
        ({"key_lengths": torch.ones(2, device=DEVICE)}, "key_lengths is torch.float32"),
        ({"key_lengths": torch.ones(3, device=DEVICE).int()}, r"key_lengths is \(3,\)"),
        ({"key_lengths": torch.ones(2, device="meta").int()}, "key_lengths is on meta"),
    ],
)
def test_invalid_extras(keywords: dict[str, Any], words: str) -> None:
    q = normal(*SHAPE)
    with pytest.raises(InvalidInputError, match=words):
        attention(q, q, q, **keywords)


def test_import_loads_neither_the_driver_nor_pytorch() -> None:
    script = """
import sys, sdpa_tune
assert "torch" not in sys.modules and "libcuda" not in open("/proc/self/maps").read()
import torch, sdpa_tune.torch
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_call_after_a_refusal_works() -> None:
    for words, changes in (INVALID | UNSUPPORTED).items():
        with pytest.raises((InvalidInputError, UnsupportedError), match=words):
            call(DEVICE, changes)
    q, k, v = inputs("short")
    with pytest.raises(InvalidInputError, match="attn_mask is on meta"):
        scaled_dot_product_attention(q, k, v, zeros(1, 1).to("meta"))
    with torch.no_grad():
        check(torch.nn.Parameter(q), k, v)


@needs_gpu
def test_out_of_memory_is_its_own_error() -> None:
    k = normal(1, 1, 128, 64)
    with pytest.raises(torch.OutOfMemoryError):
        scaled_dot_product_attention(normal(1, 1, 4096, 64).expand(1 << 15, 48, -1, -1), k, k)
    check(*inputs("short"))
