"""Calls inside a green context, which has only some of the GPU's SMs."""

import ctypes
import time
from contextlib import contextmanager

import pytest
import torch

from sdpa_tune.torch import scaled_dot_product_attention
from support import assert_right, inputs, needs_gpu, normal

pytestmark = needs_gpu

GREEN_SMS = 8


@contextmanager
def made_current(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def on_its_stream(green):
    if not hasattr(green, "Stream"):
        pytest.skip("this PyTorch has no streams of green contexts")
    return torch.cuda.stream(green.Stream())


@pytest.fixture(scope="module")
def green():
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    torch.zeros(1, device="cuda")
    context = green_contexts.GreenContext.create(num_sms=GREEN_SMS, device_id=0)
    # Never destroyed, as PyTorch's allocator keeps memory under its streams.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
    return context


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def least_seconds(q):
    times = []
    for _ in range(10):
        start = time.perf_counter()
        scaled_dot_product_attention(q, q, q)
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.mark.parametrize("enter", [made_current, on_its_stream])
def test_a_call_keeps_to_the_sms_of_a_green_context(green, enter):
    (q, k, v), large = inputs("long"), normal(4, 16, 4096, 64)
    on_all_sms = least_seconds(large)
    with enter(green):
        context = current_context()
        out = scaled_dot_product_attention(q, k, v)
        assert current_context() == context
        on_its_sms = least_seconds(large)
    assert_right(out, q, k, v)
    share = GREEN_SMS / torch.cuda.get_device_properties(0).multi_processor_count
    assert on_its_sms > on_all_sms / share / 4
