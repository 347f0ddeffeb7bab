"""Runs every contender on one workload: checks their results against each other, then times them."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import peers
import timing
from results import DEFAULT, FLEX, LIBRARIES, OURS, WRONG, Line, cause_of
from sdpa_tune.torch import scaled_dot_product_attention
from timing import Call
from workloads import Workload

BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PYTORCH = (DEFAULT, *BACK_ENDS)
# A back end of PyTorch this far behind its fastest is timed once. In the race it would let the GPU cool.
FAR_BEHIND = 1.4
# Long calls get fewer rounds, down to this many, so that each contender takes about a second.
FEWEST_ROUNDS = 4


def prepare() -> None:
    """Sets up a process, and its thread, for `measure` on a GPU."""
    # A call that went to PyTorch must not pass for ours.
    os.environ["SDPA_TUNE_STRICT"] = "1"
    # PyTorch explains at length each time that a back end declines.
    warnings.simplefilter("ignore", UserWarning)
    # No graph can be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())


def run_ours(workload: Workload, device: str) -> None:
    _calls(workload, workload.tensors(device), opponents=())[OURS]()


def compile_kernels(workloads: Iterable[Workload], device: str, threads: int = 8) -> None:
    """Ours, side by side. One by one they would take longer than the comparison."""

    def first_call(workload: Workload) -> None:
        # Autograd's own thread would take the backward passes in turn. `measure` reports any failure.
        with torch.autograd.set_multithreading_enabled(False), suppress(RuntimeError):
            run_ours(workload, device)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(first_call, workloads))


def measure(
    group: str, name: str, workload: Workload, device: str, rounds: int, opponents: Collection[str] = PYTORCH
) -> Line:
    line = Line(group, name, workload.flops())
    tensors = workload.tensors(device)
    calls = _calls(workload, tensors, opponents)
    results = attempt(calls, lambda call: call(), line.failures)
    # Each contender drops other weights.
    if not workload.dropout:
        line.failures |= dict.fromkeys(outliers(results), WRONG)
    del results
    graphs = attempt(calls, timing.Replay, line.failures)

    line.device_us = {who: graph.round() for who, graph in graphs.items()}
    if (fastest := line.fastest_of_pytorch) is None:
        return line
    pace = line.device_us[fastest]
    racing = [who for who, us in line.device_us.items() if who not in PYTORCH or us < FAR_BEHIND * pace]
    count = min(rounds, max(int(1e6 / pace), FEWEST_ROUNDS))
    line.device_us |= timing.race({who: graphs[who].round for who in racing}, count)
    if group == "small":
        line.eager_us = {who: timing.eager_us(calls[who]) for who in (OURS, DEFAULT) if who in graphs}

    # A graph that had missed some of our work would be fast, and would keep its old results.
    if OURS in graphs and not workload.dropout:
        for tensor in tensors:
            tensor.detach().normal_()
        graphs[OURS].round()
        if not _agree(graphs[OURS].results, calls[fastest]()):
            line.failures[OURS] = "its result is wrong on a replay with new inputs"
            del line.device_us[OURS]
    return line


def outliers(results: Mapping[str, list[Tensor]]) -> list[str]:
    """Those that differ from the result which most agree with. A tie goes to the first."""
    allies = [[who for who in results if _agree(results[who], other)] for other in results.values()]
    majority = max(allies, key=len, default=[])
    return [who for who in results if who not in majority]


def _agree(one: list[Tensor], other: list[Tensor]) -> bool:
    tolerance = 1e-4 if one[0].dtype == torch.float32 else 0.02
    pairs = ((a.float(), b.float()) for a, b in zip(one, other, strict=True))
    return all(torch.dist(a, b) <= tolerance * b.norm() for a, b in pairs)


def attempt(
    calls: Mapping[str, Call], action: Callable[[Call], Any], failures: dict[str, str]
) -> dict[str, Any]:
    """What `action` makes of each call that has not failed yet."""
    made = {}
    for who, call in calls.items():
        if who not in failures:
            try:
                made[who] = action(call)
            except Exception as cause:
                failures[who] = cause_of(cause)
    return made


def _calls(workload: Workload, tensors: list[Tensor], opponents: Collection[str]) -> dict[str, Call]:
    *inputs, out_grad = tensors
    device = out_grad.device.type
    options: dict[str, Any] = {
        "attn_mask": workload.mask_tensor(device),
        "dropout_p": workload.dropout,
        "is_causal": workload.causal,
        "enable_gqa": workload.heads_kv != 0,
    }
    pytorch = partial(F.scaled_dot_product_attention, **options)
    functions: dict[str, Callable[..., Any]] = {DEFAULT: pytorch}
    functions |= {name: partial(_held_to, back_end, pytorch) for name, back_end in BACK_ENDS.items()}
    functions[OURS] = partial(scaled_dot_product_attention, **options)
    if any(who in opponents for who in LIBRARIES):
        functions |= peers.serving(workload, device)
    if FLEX in opponents and (rule := workload.rule(device)):
        from torch.nn.attention.flex_attention import create_block_mask

        batch, _, len_q, _ = workload.query
        blocks = create_block_mask(rule, batch, None, len_q, inputs[1].shape[2], device)
        functions[FLEX] = partial(peers.pytorch_flex(), block_mask=blocks)

    def call(function: Callable[..., Tensor]) -> list[Tensor]:
        out = function(*inputs)
        if not workload.train:
            return [out]
        loss, upstream = (out.sum(), None) if workload.summed else (out, out_grad)
        return [out.detach(), *torch.autograd.grad(loss, inputs, upstream)]

    return {who: partial(call, function) for who, function in functions.items() if who in (OURS, *opponents)}


def _held_to(back_end: SDPBackend, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with sdpa_kernel(back_end):
        return function(*inputs)
