"""Streams, threads, graphs and the cache of plans."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor

from sdpa_tune.torch import _calls, _devices, scaled_dot_product_attention
from support import (
    DEVICE,
    assert_right,
    check,
    every_regime,
    inputs,
    needs_gpu,
)

pytestmark = needs_gpu


def run_script(body: str, **variables: str) -> str:
    """What a new process prints."""
    start = "import os, torch, sdpa_tune\nfrom sdpa_tune.torch import scaled_dot_product_attention as sdpa\n"
    start += f"ones = lambda: torch.ones(2, 4, 45, 64, dtype=torch.bfloat16, device={DEVICE!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", start + body], env=os.environ | variables, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_a_side_stream_orders_the_call() -> None:
    q, k, v = inputs("long")
    late = torch.full_like(q, torch.nan)
    check(q, k, v)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        # Leaves a block in this stream's pool, as a new allocation could itself wait.
        scaled_dot_product_attention(late, k, v)
        torch.cuda._sleep(2_000_000_000)
        out = scaled_dot_product_attention(late.copy_(q), k, v)
        assert torch.cuda.current_stream() == side
        assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert_right(out, q, k, v)


@every_regime
def test_threads_on_their_own_streams(regime: str) -> None:
    def repeat(tensors: list[Tensor]) -> list[Tensor]:
        q, k, v = tensors
        with torch.cuda.stream(torch.cuda.Stream()):
            return [scaled_dot_product_attention(q, k, v, is_causal=True) for _ in range(10)]

    calls = [inputs(regime) for _ in range(8)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    for tensors, outs in zip(calls, results, strict=True):
        assert_right(outs[0], *tensors, is_causal=True)
        assert all(torch.equal(out, outs[0]) for out in outs)


def test_the_first_call_of_a_new_thread() -> None:
    q, k, v = inputs("long")
    # With a block in PyTorch's allocator, nothing but our call needs a context on that thread.
    scaled_dot_product_attention(q, k, v).fill_(torch.nan)
    with ThreadPoolExecutor(1) as pool:
        assert_right(pool.submit(scaled_dot_product_attention, q, k, v).result(), q, k, v)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device() -> None:
    check(*(tensor.to("cuda:1") for tensor in inputs("long")))
    assert torch.cuda.current_device() == 0


@every_regime
@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_a_replay_sees_new_contents(regime: str, cold: bool, masked: bool) -> None:
    q, k, v = inputs(regime)
    mask = torch.zeros(q.shape[-2], k.shape[-2], dtype=torch.bool, device=DEVICE) if masked else None
    call = partial(scaled_dot_product_attention, q, k, v, mask, is_causal=not masked)
    call()
    if cold:
        _calls.forget()
        _devices._runtimes.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    # The graph must not depend on our plan staying alive.
    _calls.forget()
    for _ in range(2):
        for tensor in (q, k, v):
            tensor.normal_()
        if mask is not None:
            mask.bernoulli_()
        out.fill_(torch.nan)
        graph.replay()
        assert_right(out, q, k, v, mask, is_causal=not masked)


def test_import_then_fork() -> None:
    body = """
import sdpa_tune.flash_attn, sdpa_tune.flash_attn_3
if os.fork() == 0:
    print(sdpa(ones(), ones(), ones()).float().mean().item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert float(run_script(body)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("variable", ["SDPA_TUNE_NVRTC", "SDPA_TUNE_DB", "SDPA_TUNE_BUNDLE"])
def test_a_bad_file_is_an_ordinary_error(variable: str, tmp_path: Path) -> None:
    (path := tmp_path / "damaged").write_text("neither a library, nor TOML, nor an archive")
    body = "try:\n  sdpa(ones(), ones(), ones())\nexcept sdpa_tune.Error as error:\n  print(error)"
    assert str(path) in run_script(body, **{variable: str(path)})
