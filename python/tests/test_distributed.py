"""Two ranks on one machine, joined by gloo. Their tensors are the CPU's, which the simulator serves."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fused
import simulator
from sdpa_tune import UnsupportedError
from sdpa_tune.torch import Stats, attention, patch, scaled_dot_product_attention, stats
from support import BF16, FP32, assert_same, plain

RANKS = 2


def sharded(*tensors: Tensor, dim: int = 2) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel

    mesh = init_device_mesh("cpu", (RANKS,))
    return context_parallel(mesh, buffers=list(tensors), buffer_seq_dims=[dim] * len(tensors))


def context_parallel_sees_every_ranks_keys() -> None:
    def by_name(*tensors: Any) -> Tensor:
        return F.scaled_dot_product_attention(*tensors)

    compiled = torch.compile(scaled_dot_product_attention, backend="eager")
    # PyTorch has no ring for the CPU's fused kernel, which does not take a head dim of V's own.
    q, k, v, upstream = (torch.randn(2, 3, 8, dim) for dim in (16, 16, 32, 32))
    whole: Any = [it.clone().requires_grad_() for it in (q, k, v)]
    out = plain(FP32, *whole)
    expected = [out.detach(), *torch.autograd.grad(out, whole, upstream)]
    compiled(*whole)
    calls: list[Callable[..., Tensor]] = [scaled_dot_product_attention, by_name, compiled]
    for call in calls:
        for patched in (False, True):
            with patch() if patched else nullcontext(), sharded(q, k, v, upstream, *expected):
                stats(reset=True)
                shards = [it.clone().requires_grad_() for it in (q, k, v)]
                out = call(*shards)
                assert_same([out, *torch.autograd.grad(out, shards, upstream)], expected)
                assert stats().served == 0
    stats(reset=True)
    scaled_dot_product_attention(q, k, v)
    assert stats() == Stats(1, {})


def the_steps_of_a_causal_ring_are_served() -> None:
    def by_name(*tensors: Tensor, is_causal: bool) -> Tensor:
        return F.scaled_dot_product_attention(*tensors, is_causal=is_causal)

    q, k, v, upstream = (torch.randn(2, 2, 16, 16).to(BF16) for _ in range(4))
    whole: Any = [it.float().requires_grad_() for it in (q, k, v)]
    out = plain(FP32, *whole, is_causal=True)
    expected = [out.detach(), *torch.autograd.grad(out, whole, upstream.float())]
    calls: list[Callable[..., Tensor]] = [scaled_dot_product_attention, by_name]
    for call in calls:
        with fused.on_cpu(), patch(), sharded(q, k, v, upstream, *expected):
            stats(reset=True)
            shards = [it.clone().requires_grad_() for it in (q, k, v)]
            out = call(*shards, is_causal=True)
            found = [it.float() for it in (out, *torch.autograd.grad(out, shards, upstream))]
            torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)
            assert stats() == Stats(RANKS, {})


def context_parallel_takes_a_module_as_pytorch_does() -> None:
    heads, x = nn.MultiheadAttention(32, 2, batch_first=True, dropout=1e-9), torch.randn(2, 8, 32)
    expected = heads(x, x, x, need_weights=False)[0].detach()
    with patch(), sharded(x, expected, dim=1):
        assert_same(heads(x, x, x, need_weights=False)[0], expected)


def context_parallel_refuses_what_its_ring_cannot_do() -> None:
    q = torch.randn(2, 3, 8, 16)
    with sharded(q):
        with pytest.raises(UnsupportedError, match="context_parallel.*only this rank's keys"):
            attention(q, q, q, softcap=2.0)
        with pytest.raises(UnsupportedError, match="context_parallel.*is_causal alone"):
            scaled_dot_product_attention(q, q, q, torch.ones(4, 4), is_causal=True)


def context_parallel_reaches_the_transformers_back_end() -> None:
    from transformers import AttentionInterface

    import sdpa_tune.transformers

    attend = AttentionInterface()[sdpa_tune.transformers.register()]
    q, k, v = (torch.randn(2, 3, 8, dim) for dim in (16, 16, 32))
    expected = plain(FP32, q, k, v)
    with sharded(q, k, v, expected):
        assert_same(attend(nn.Identity(), q, k, v, None, is_causal=False)[0].transpose(1, 2), expected)
        with pytest.raises(UnsupportedError, match="context_parallel"):
            attend(nn.Identity(), q, k, v, None, is_causal=False, softcap=2.0)


class Masked(nn.Module):
    mask: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("mask", torch.ones(8, 8, dtype=torch.bool).tril())

    def forward(self, x: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(self.linear(x), x, x, self.mask)


def data_parallel_rewrites_a_mask_between_two_forwards() -> None:
    def gradients() -> Any:
        model.zero_grad()
        (model(x) * model(-x)).sum().backward()
        return [it.grad.clone() for it in model.parameters() if it.grad is not None]

    model, x = nn.parallel.DistributedDataParallel(Masked()), torch.randn(2, 3, 8, 16)
    expected = gradients()
    with patch():
        stats(reset=True)
        assert_same(gradients(), expected)
    assert stats() == Stats(2, {})


CHECKS = [
    context_parallel_sees_every_ranks_keys,
    the_steps_of_a_causal_ring_are_served,
    context_parallel_takes_a_module_as_pytorch_does,
    context_parallel_refuses_what_its_ring_cannot_do,
    data_parallel_rewrites_a_mask_between_two_forwards,
    *([context_parallel_reaches_the_transformers_back_end] if find_spec("transformers") else []),
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory: pytest.TempPathFactory) -> list[str]:
    """What each rank prints. They take seconds to start, so one pair runs every check."""
    folder = tmp_path_factory.mktemp("ranks")
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "SDPA_TUNE_STRICT": "0"}
    logs, ranks = [folder / f"{rank}.log" for rank in range(RANKS)], []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            command = [sys.executable, __file__, str(rank), str(folder / "store")]
            ranks.append(subprocess.Popen(command, env=variables, stdout=file, stderr=file))
    try:
        for process in ranks:
            process.wait(240)
    finally:
        for process in ranks:
            process.kill()
    return [log.read_text() for log in logs]


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("check", [it.__name__ for it in CHECKS])
def test_on_two_ranks(check: str, reports: list[str]) -> None:
    for report in reports:
        assert f"passed: {check}" in report, report


def run_rank(rank: int, store: Path) -> None:
    simulator.install()
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=100), RANKS, rank)
    for check in CHECKS:
        torch.manual_seed(0)
        check()
        print(f"passed: {check.__name__}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
