"""What `run --record` writes. The Rust tests have the file's locking and its growth."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import tomllib
import torch
from torch import Tensor

import flex
from sdpa_tune import Error
from sdpa_tune.torch import _calls, _planning, _recorder, attention, flex_attention
from support import BF16, DEVICE, FP32, needs_gpu, normal, small

PLAIN = {"dtype": "fp32", "batch": 2, "heads": 3, "len_q": 9, "len_k": 14, "head_dim": 16}


@pytest.fixture
def suite(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setattr(_planning, "observers", [])
    monkeypatch.setattr(_calls, "_planned", {})
    monkeypatch.setattr(_calls, "_recent", {})
    _recorder.record_to(path := tmp_path / "shapes.toml")
    return path


def problems(path: Path) -> Any:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))["problem"]


def command(suite: Path, *arguments: str) -> Any:
    """What `sdpa-tune` prints, with a database beside the suite."""
    (database := suite.with_name("records.toml")).touch()
    environment = os.environ | {"SDPA_TUNE_DB": str(database)}
    line = [sys.executable, "-m", "sdpa_tune", *arguments, "--json"]
    return json.loads(subprocess.check_output(line, env=environment))


def tune(suite: Path, *arguments: str) -> Any:
    return command(suite, "--suite", str(suite), "--out", str(suite.with_name("out")), *arguments)


def test_the_tuner_reads_what_is_recorded(suite: Path) -> None:
    q, k, v = small()
    for _ in range(2):
        attention(q, k, v, dropout_p=0.1, is_causal=True).backward(torch.ones_like(q))
    attention(q, k, v, window=(3, 1), softcap=1.0, key_lengths=torch.tensor([3, 4], device=DEVICE))
    with torch.no_grad():
        cache = normal(2, 1, 100, 16).to(torch.float8_e4m3fn)
        options: dict[str, Any] = {"is_causal": True, "causal_corner": "bottom_right", "allow_lowp_kv": True}
        attention(q[:, :, :1].to(BF16), cache, cache, **options)
    assert problems(suite) == [
        PLAIN | {"causal": True, "dropout": True},
        PLAIN | {"causal": True, "dropout": True, "backward": True},
        PLAIN | {"mask": "window:3:1+key-lengths", "softcap": True},
        PLAIN
        | {"dtype": "bf16", "kv_dtype": "e4m3", "heads_kv": 1, "len_q": 1, "len_k": 128}
        | {"causal": "bottom-right"},
    ]
    # Every problem is read and dispatched. An absent GPU and a shard keep the rest to one compile.
    absent = "sm_86" if DEVICE == "cuda" and torch.cuda.get_device_capability() == (8, 0) else "sm_80"
    assert len(tune(suite, "--gpu", absent, "--shard", "1/4")["shapes"]) == 1


@needs_gpu
def test_a_recorded_shape_is_tuned_and_then_found(suite: Path) -> None:
    attention(*small())
    problem = [f"--{key.replace('_', '-')}={value}" for key, value in PLAIN.items()]
    tune(suite, "--config", command(suite, "explain", *problem)["config"])
    assert command(suite, "explain", *problem)["exact"]


# What every process below starts with.
ON_THIS_GPU = f"""
import sys
if {DEVICE == "cpu"}:
    sys.path.append({str(Path(__file__).parent)!r})
    import simulator
    simulator.install()
"""
TRAINING = f"""{ON_THIS_GPU}
import torch
from sdpa_tune.torch import attention

torch.manual_seed(0)
q, k, v = (torch.randn(2, 3, 20, 16, device={DEVICE!r}).bfloat16().requires_grad_() for _ in range(3))
bias = torch.randn(3, 20, 20, device={DEVICE!r}, requires_grad=True)
out, weights = attention(q, k, v, bias, return_weights="averaged")
(out.sum() + weights.square().sum()).backward()
attention(q, k[:, :, :0], v[:, :, :0], is_causal=True).sum().backward()
attention(q[:, :, :0], k, v).sum().backward()
print(bias.grad.abs().sum().item())
"""
# The mask's leading dimensions are out of order, and the sinks give each of the first a run of its own.
PERMUTED_MASK = f"""{ON_THIS_GPU}
import torch
from sdpa_tune.torch import attention

torch.manual_seed(0)
q, k, v = (torch.randn(2, 3, 2, rows, 16, device={DEVICE!r}).requires_grad_() for rows in (5, 1030, 1030))
mask = (torch.randn(3, 2, 2, 5, 1030, device={DEVICE!r}) > 0).transpose(0, 1)
for given in (None, mask):
    attention(q, k, v, given, sinks=q.new_zeros(2), dropout_p=0.1).sum().backward()
print(k.grad.abs().sum().item())
"""
SERVING = f"""{ON_THIS_GPU}
import torch
from sdpa_tune.torch import attention_with_cache, make_schedule, merge_attention

torch.manual_seed(0)
k, v = torch.randn(9, 2, 16, 2, 64, device={DEVICE!r}).bfloat16().unbind(1)
table = torch.arange(9, device={DEVICE!r}).view(3, 3)
for starts, keys in (([0, 20, 21, 22], [0, 5, 9]), ([0, 1, 2, 3], [20, 6, 10])):
    offsets, lengths = (torch.tensor(it, device={DEVICE!r}) for it in (starts, keys))
    q = torch.randn(starts[-1], 4, 64, device={DEVICE!r}).bfloat16()
    out, lse = attention_with_cache(
        q, k, v, lengths, page_table=table, query_offsets=offsets, is_causal=True, return_lse=True,
        new_key=q[:, :2], new_value=q[:, 2:], new_offsets=offsets,
        schedule=make_schedule(lengths, 4, 2, len(q), query_offsets=offsets),
    )
print(merge_attention([out, 2 * out], [lse.T, lse.T])[0].float().abs().sum().item())
"""


def record_and_deploy(program: str, tmp_path: Path, *options: str) -> None:
    """It must print the same number from a bundle of its recorded calls, and fail without one."""

    def python(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        line, environment = [sys.executable, *arguments], os.environ | variables
        return subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=environment)

    (tmp_path / "train.py").write_text(program)
    recorded = python("-m", "sdpa_tune", "run", "--record", "shapes.toml", "train.py")
    assert recorded.returncode == 0, recorded.stderr
    main = f"{ON_THIS_GPU}\nfrom sdpa_tune.__main__ import main\nsys.exit(main())"
    packed = python("-c", main, "bundle", "--suite", "shapes.toml", "--out", "mine.bundle", *options)
    assert packed.returncode == 0, packed.stderr

    deployed = {"SDPA_TUNE_ON_MISS": "fail", "SDPA_TUNE_CACHE": str(tmp_path / "empty")}
    assert "misses are set to fail" in python("train.py", **deployed).stderr
    again = python("train.py", SDPA_TUNE_BUNDLE="mine.bundle", **deployed)
    assert again.returncode == 0, again.stderr
    assert float(again.stdout) == pytest.approx(float(recorded.stdout), rel=1e-3)


def test_a_recorded_program_finds_every_kernel_in_its_bundle(tmp_path: Path) -> None:
    record_and_deploy(TRAINING, tmp_path)
    calls = [problem["call"] for problem in problems(tmp_path / "shapes.toml")]
    assert [(it["mask"], it["weights"], it.get("mask_grad")) for it in calls] == [
        ("fp32", "averaged", None),
        ("fp32", "averaged", [1, 3, 20, 20]),
    ]


def test_a_recorded_server_finds_every_kernel_in_its_bundle(tmp_path: Path) -> None:
    record_and_deploy(SERVING, tmp_path)
    assert {problem.get("call", problem)["page"] for problem in problems(tmp_path / "shapes.toml")} == {16}


def test_backward_from_a_bundle_sees_a_mask_of_any_order(tmp_path: Path) -> None:
    record_and_deploy(PERMUTED_MASK, tmp_path, "--sizes-only")


def ones() -> Tensor:
    return torch.ones(100, 100, dtype=torch.bool, device=DEVICE)


MASKS: dict[str, Callable[[], Tensor]] = {
    "all-true": ones,
    "causal-tensor": lambda: ones().tril(),
    "causal-tensor:min": lambda: ones().triu(1) * torch.finfo(FP32).min,
    "window-tensor:8:additive": lambda: ones().tril().triu(-7).float().log(),
    "padding": lambda: ones().tril()[40:42, None, None],
    "random": lambda: ones().bernoulli(0.5),
    "bias": lambda: normal(3, 100, 100, dtype=FP32),
}


@pytest.mark.parametrize("spelling", MASKS)
def test_a_mask_is_recorded_as_the_pattern_most_like_it(spelling: str, suite: Path) -> None:
    attention(*small(len_q=100, len_k=100), MASKS[spelling]())
    assert [problem["mask"] for problem in problems(suite)] == [spelling]


def test_only_a_float_mask_for_each_head_is_a_bias(suite: Path) -> None:
    attention(*small(len_q=100, len_k=100), normal(100, 100, dtype=FP32))
    attention(*small(len_q=100, len_k=100), ones().tril().float().log().repeat(3, 1, 1))
    assert [problem["mask"] for problem in problems(suite)] == ["random:additive", "bias"]


def test_a_growing_cache_is_bucketed(suite: Path) -> None:
    for length in range(30, 70):
        attention(*small(len_q=1, len_k=length))
    assert [problem["len_k"] for problem in problems(suite)] == [32, 64, 128]


def attend_packed(ends: Tensor, longest: int) -> None:
    q = normal(60, 2, 16, dtype=FP32)
    attention(q, q, q, query_offsets=ends, max_query_length=longest)


def offsets(*lengths: int) -> Tensor:
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0, dtype=torch.int32)


PACKINGS = {"equal": (15, 15, 15, 15), "spread": (8, 32, 4, 16), "one-long": (6, 32, 2, 20)}


@pytest.mark.parametrize("pattern", PACKINGS)
def test_a_packed_batch_is_recorded_as_the_pattern_most_like_it(pattern: str, suite: Path) -> None:
    attend_packed(offsets(*PACKINGS[pattern]), 32)
    sizes = {"batch": 4, "tokens": 60, "heads": 2, "len_q": 32, "head_dim": 16}
    assert problems(suite) == [sizes | {"dtype": "fp32", "lengths": pattern}]


@needs_gpu
def test_offsets_are_not_read_while_a_graph_is_captured(suite: Path) -> None:
    ends = offsets(*PACKINGS["equal"])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        attend_packed(ends, 32)
    assert [problem["lengths"] for problem in problems(suite)] == ["spread"]


def test_another_kind_of_file_is_left_alone(tmp_path: Path) -> None:
    (path := tmp_path / "precious").write_text("import torch")
    with pytest.raises(Error, match=f"cannot record to {path}"):
        _recorder.record_to(path)
    assert path.read_text() == "import torch"


def test_a_file_that_goes_bad_does_not_stop_the_program(suite: Path) -> None:
    suite.unlink()
    suite.mkdir()
    with pytest.warns(RuntimeWarning, match="cannot record"):
        attention(*small())


def test_functions_are_recorded_with_their_tables_and_block_mask(suite: Path) -> None:
    slopes = normal(2, dtype=FP32).requires_grad_()
    mask = flex.blocks(lambda b, h, i, j: j <= i)
    flex_attention(*flex.tensors(), lambda s, b, h, i, j: s + slopes[h] * j, mask).sum().backward()
    forward, backward = (it["call"] for it in problems(suite))
    assert (forward["score"], forward["keep"]) == ("score + table0[head] * key", "key <= query")
    assert (forward["tables"], forward["block_mask"], backward["table_grads"]) == (["fp32[2]"], [16, 16], [0])
    assert len(tune(suite, "--gpu", "sm_87", "--shard", "1/2")["shapes"]) == 1
