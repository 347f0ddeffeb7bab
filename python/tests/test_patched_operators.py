"""What `patch` serves through the fused operators: varlen attention, jagged tensors, DTensors and rings."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused
from sdpa_tune import UnsupportedError
from sdpa_tune.torch import Stats, _devices, _internals, patch, scaled_dot_product_attention, stats
from support import BF16, DEVICE, FP32, needs_gpu, normal, plain, stored_as

aten = torch.ops.aten
every_dtype = pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
DIM = 16 if DEVICE == "cpu" else 64
# Where each sequence starts. The third has more queries than keys.
QUERIES, KEYS = (
    ([0, 5, 6, 15], [0, 9, 12, 16]) if DEVICE == "cpu" else ([0, 150, 151, 460], [0, 290, 293, 500])
)
ROWS = 8 if DEVICE == "cpu" else 192
LOWER_RIGHT: dict[str, Any] = {"is_causal": True, "causal_corner": "bottom_right"}


@pytest.fixture(autouse=True)
def operators() -> Iterator[None]:
    with fused.on_cpu() if DEVICE == "cpu" else nullcontext():
        yield


def offsets(starts: Sequence[int]) -> Tensor:
    return torch.tensor(starts, dtype=torch.int32, device=DEVICE)


def packed(dtype: torch.dtype = BF16, keys: Sequence[int] = KEYS) -> list[Tensor]:
    return [normal(it[-1], 2, DIM, dtype=dtype).requires_grad_() for it in (QUERIES, keys, keys)]


def batched(dtype: torch.dtype = BF16, len_k: int = ROWS) -> list[Tensor]:
    return [normal(2, 2, rows, DIM, dtype=dtype).requires_grad_() for rows in (ROWS, len_k, len_k)]


def each_alone(
    q: Tensor, k: Tensor, v: Tensor, keys: Sequence[int] = KEYS, **options: Any
) -> tuple[Tensor, Tensor]:
    """The exact output and log-sum-exp of a packed batch."""
    q, k, v = (it.transpose(0, 1) for it in (q, k, v))
    parts = [
        plain(torch.float64, q[:, a:b], k[:, c:d], v[:, c:d], return_lse=True, **options)
        for (a, b), (c, d) in zip(pairwise(QUERIES), pairwise(keys), strict=True)
    ]
    out, lse = (torch.cat(it, 1) for it in zip(*parts, strict=True))
    return out.transpose(0, 1), lse


def trained(call: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    out = call(*tensors)
    return [out.detach(), *gradients(out, tensors)]


def gradients(out: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(out, tensors, upstream(out))


def upstream(out: Tensor) -> Tensor:
    """The same in every dtype and layout."""
    return torch.arange(out.numel(), device=DEVICE).view(out.shape).sin().to(BF16).to(out.dtype)


def assert_close(got: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype = BF16) -> None:
    tolerance = 0.03 if dtype == BF16 else 1e-3
    torch.testing.assert_close(list(got), list(expected), rtol=tolerance, atol=tolerance, check_dtype=False)


def check(
    call: Callable[..., Tensor], exact: Callable[..., Tensor], tensors: Sequence[Tensor], launched: list[Any]
) -> None:
    """Both passes are ours, and right. On a GPU they agree with PyTorch's, and either follows the other."""
    expected, dtype = trained(exact, tensors), tensors[0].dtype
    with patch(always=True):
        ours = trained(call, tensors)
    assert (stats(), ["out_grad" in it for it in launched]) == (Stats(1, {}), [False, True])
    assert_close(ours, expected, dtype)
    if DEVICE == "cuda":
        assert_close(ours, trained(call, tensors), dtype)
        with patch(always=True):
            out = call(*tensors)
        assert_close(gradients(out, tensors), expected[1:], dtype)
        out = call(*tensors)
        with patch(always=True):
            assert_close(gradients(out, tensors), expected[1:], dtype)


def varlen(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    module = pytest.importorskip("torch.nn.attention.varlen")
    if "window_size" in keywords and "window_size" not in module.varlen_attn.__kwdefaults__:
        pytest.skip("this PyTorch's varlen attention has no window")
    return module.varlen_attn(q, k, v, offsets(QUERIES), offsets(KEYS), QUERIES[-1], KEYS[-1], **keywords)


def flash_packed(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, **keywords: Any) -> Any:
    lengths = (offsets(QUERIES), offsets(KEYS), QUERIES[-1], KEYS[-1])
    return aten._flash_attention_forward(q, k, v, *lengths, dropout, True, False, **keywords)


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((-1, -1), {}),
        ((-1, 0), LOWER_RIGHT),
        ((2, 0), LOWER_RIGHT | {"window": (2, None)}),
        ((2, 1), {"causal_corner": "bottom_right", "window": (2, 1)}),
    ],
    ids=str,
)
def test_varlen_attention(window: tuple[int, int], options: dict[str, Any], launched: list[Any]) -> None:
    call = partial(varlen, window_size=window, scale=0.2)
    check(call, lambda *it: each_alone(*it, scale=0.2, **options)[0], packed(), launched)


def test_flash_has_an_infinite_lse_where_a_row_sees_no_key() -> None:
    tensors = packed()
    with patch(always=True):
        lse = flash_packed(*tensors)[1]
    exact = each_alone(*tensors, **LOWER_RIGHT)[1]
    assert exact.isneginf().any()
    assert_close([lse], [exact.masked_fill(exact.isneginf(), torch.inf)], FP32)
    if DEVICE == "cuda":
        assert_close([lse], [flash_packed(*tensors)[1]], FP32)


def test_used_key_lengths() -> None:
    q, k, v = (it.detach() for it in packed())
    with patch(always=True):
        out = flash_packed(q, k, v, seqused_k=offsets([2, 2, 2]))[0]
    used = [start + key for start in KEYS[:-1] for key in range(2)]
    assert_close([out], [each_alone(q, k[used], v[used], [0, 2, 4, 6], **LOWER_RIGHT)[0]])


@pytest.mark.skipif(
    not hasattr(aten, "_flash_attention_forward_no_dropout_inplace"), reason="needs a later PyTorch"
)
def test_a_given_output_keeps_the_rows_of_no_sequence() -> None:
    q, k, v = (it.detach() for it in packed())
    out, lengths = torch.ones_like(q), (offsets(QUERIES[1:]), offsets(KEYS[1:]), QUERIES[-1], KEYS[-1])
    with patch(always=True):
        aten._flash_attention_forward_no_dropout_inplace(out, q, k, v, *lengths, 0.0, True, False)
    expected = each_alone(q, k, v, **LOWER_RIGHT)[0]
    expected[: QUERIES[1]] = 1
    assert_close([out], [expected])


@pytest.mark.skipif(not _internals.cudnn_packs_as_flash(), reason="needs a later PyTorch")
def test_packed_cudnn_calls_have_the_top_left_corner(launched: list[Any]) -> None:
    tensors, lengths = packed(), (offsets(QUERIES), offsets(KEYS), QUERIES[-1], KEYS[-1])
    exact, out = lambda *it: each_alone(*it, is_causal=True)[0], torch.empty_like(tensors[0])
    check(
        lambda *it: aten._cudnn_attention_forward(*it, None, *lengths, True, 0.0, True)[0],
        exact,
        tensors,
        launched,
    )
    with patch(always=True), torch.no_grad():
        lse = aten._cudnn_attention_forward_no_dropout_inplace(out, *tensors, *lengths, True)
    assert_close([out, lse], each_alone(*tensors, is_causal=True))


def test_a_window_that_pytorch_reads_in_its_own_way_is_left_to_it() -> None:
    q, k, v = fused.swapped(*batched(len_k=ROWS // 2))
    with patch(always=True), pytest.raises(UnsupportedError, match="wide window over more queries than keys"):
        aten._flash_attention_forward(
            q, k, v, None, None, ROWS, ROWS // 2, 0.0, False, False, window_size_left=1
        )


def jagged(
    q: Tensor, k: Tensor, v: Tensor, call: Callable[..., Tensor] = F.scaled_dot_product_attention
) -> Tensor:
    starts, lengths = offsets(QUERIES).long(), [b - a for a, b in pairwise(QUERIES)]
    nested = [
        torch.nested.nested_tensor_from_jagged(
            it, starts, min_seqlen=min(lengths), max_seqlen=max(lengths)
        ).transpose(1, 2)
        for it in (q, k, v)
    ]
    return call(*nested).transpose(1, 2).values()


@every_dtype
def test_jagged_tensors(dtype: torch.dtype, launched: list[Any]) -> None:
    check(jagged, lambda *it: each_alone(*it, keys=QUERIES)[0], packed(dtype, QUERIES), launched)


def test_our_function_takes_jagged_tensors_under_the_patch() -> None:
    tensors = packed(keys=QUERIES)
    with patch(always=True):
        assert_close(
            [jagged(*tensors, call=scaled_dot_product_attention)], each_alone(*tensors, keys=QUERIES)[:1]
        )
    assert stats() == Stats(1, {})


# Each as `scaled_dot_product_attention` calls it, from Q, K, V and `is_causal`.
BY_BACK_END: dict[str, Callable[..., Any]] = {
    "flash": lambda q, k, v, causal: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal),
    "efficient": lambda q, k, v, causal: aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, 0.0, causal
    ),
    "cudnn": lambda q, k, v, causal: aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, causal
    ),
}
every_back_end = pytest.mark.parametrize(
    "back_end", [it for it in BY_BACK_END if it != "cudnn" or hasattr(aten, "_cudnn_attention_backward")]
)


@every_back_end
def test_each_operator_has_its_own_causal_corner(back_end: str, launched: list[Any]) -> None:
    corner = "bottom_right" if back_end == "flash" else "top_left"
    exact = partial(plain, torch.float64, is_causal=True, causal_corner=corner)
    check(lambda *it: BY_BACK_END[back_end](*it, True)[0], exact, batched(len_k=2 * ROWS), launched)


@every_back_end
@pytest.mark.parametrize("layout", ["contiguous", "rows first", "broadcast"])
def test_results_are_as_the_compiler_is_promised(back_end: str, layout: str) -> None:
    def traits(tensors: list[Tensor]) -> list[Any]:
        out, lse, *_ = BY_BACK_END[back_end](*tensors, False)
        results = (out, lse, *torch.autograd.grad(out, tensors, torch.ones_like(out)))
        return [(it.dtype, it.shape, it.squeeze().stride()) for it in results]

    layouts: dict[str, Callable[[Tensor], Tensor]] = {
        "contiguous": lambda it: it,
        "rows first": lambda it: stored_as(it, (2, 0, 1, 3)),
        "broadcast": lambda it: it[:1].expand_as(it),
    }
    tensors = batched()
    with patch(always=True):
        assert traits([layouts[layout](it) for it in tensors]) == traits(
            [layouts[layout](it.to("meta")) for it in tensors]
        )
    assert stats() == Stats(1, {})


def test_the_efficient_operator_pads_its_lse() -> None:
    tensors, longest = packed(FP32, QUERIES), max(b - a for a, b in pairwise(QUERIES))
    arguments = (None, offsets(QUERIES), offsets(QUERIES), longest, longest, 0.0, 0, True)
    with patch(always=True):
        lse = aten._efficient_attention_forward(*(it[None] for it in tensors), *arguments)[1]
    exact, rows = each_alone(*tensors, keys=QUERIES)[1], -(-longest // 32) * 32
    assert_close(
        lse.unbind(),
        [F.pad(exact[:, a:b], (0, rows - b + a), value=torch.inf) for a, b in pairwise(QUERIES)],
        FP32,
    )


@pytest.mark.parametrize("operator", ["efficient", "cudnn"])
def test_a_bias_is_served_unless_backward_will_follow(operator: str) -> None:
    call = getattr(aten, f"_scaled_dot_product_{operator}_attention")
    tensors = [*(it.detach() for it in batched()), normal(2, 2, ROWS, ROWS)]
    with patch(always=True):
        assert_close(call(*tensors, False)[:1], [plain(torch.float64, *tensors)])
        with pytest.raises(UnsupportedError, match="has a mask and keeps only a log-sum-exp"):
            call(*tensors, True)


def test_a_key_whose_score_rounds_to_the_lse_keeps_its_gradient() -> None:
    """The second key has a weight of 2e-5, which an lse of 1024 loses. It moves the output by 6 roundings."""
    q, k, v = (torch.zeros(1, 1, rows, DIM, device=DEVICE) for rows in (1, 2, 2))
    q[..., 0], k[..., 0], v[..., 0] = DIM**0.5, torch.tensor([1024, 1013]), torch.tensor([1, 1.043])
    tensors = [it.requires_grad_() for it in (q, k, v)]
    with patch(always=True):
        (found,) = torch.autograd.grad(BY_BACK_END["efficient"](*tensors, False)[0].sum(), k)
    (expected,) = torch.autograd.grad(plain(torch.float64, *tensors).sum(), k)
    assert stats() == Stats(1, {})
    torch.testing.assert_close(found[:, :, 0], expected[:, :, 0], rtol=0.6, atol=0)


def test_backward_takes_a_merged_output_and_lse() -> None:
    q, k, v = tensors = batched(len_k=2 * ROWS)
    expected, halves = (
        trained(partial(plain, torch.float64), tensors),
        list(zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)),
    )
    with patch(always=True), torch.no_grad():
        steps = [aten._scaled_dot_product_flash_attention(q, *half) for half in halves]
        lse = torch.logaddexp(steps[0][1], steps[1][1])
        out = sum(it[0] * (it[1] - lse).exp()[..., None] for it in steps).to(BF16)
        rest = (out, lse, None, None, ROWS, ROWS, 0.0, False, *steps[1][6:8])
        backward = aten._scaled_dot_product_flash_attention_backward
        dq, dk, dv = zip(*(backward(upstream(out), q, *half, *rest) for half in halves), strict=True)
    assert_close([out, dq[0] + dq[1], torch.cat(dk, 2), torch.cat(dv, 2)], expected)


@pytest.fixture(scope="module")
def mesh() -> Iterator[Any]:
    """Of one rank, which needs no network."""
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


def as_dtensors(
    mesh: Any, *tensors: Tensor, call: Callable[..., Any] = F.scaled_dot_product_attention, axis: int = 1
) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    local: Tensor = call(
        *(DTensor.from_local(it, mesh, [Shard(axis)]) for it in tensors), is_causal=True
    ).to_local()
    return local


@every_dtype
def test_dtensors(dtype: torch.dtype, mesh: Any, launched: list[Any]) -> None:
    check(partial(as_dtensors, mesh), partial(plain, torch.float64, is_causal=True), batched(dtype), launched)


@pytest.mark.parametrize(
    "back_end", ["FLASH", *(pytest.param(it, marks=needs_gpu) for it in ("EFFICIENT", "CUDNN"))]
)
def test_context_parallel(
    back_end: str, mesh: Any, launched: list[Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    from torch.distributed.tensor.experimental import context_parallel

    def step() -> list[Tensor]:
        ring = context_parallel(mesh, buffers=[torch.zeros(2, ROWS, device=DEVICE)], buffer_seq_dims=[1])
        with ring, sdpa_kernel(getattr(SDPBackend, f"{back_end}_ATTENTION")):
            return trained(partial(F.scaled_dot_product_attention, is_causal=True), tensors)

    # A lone rank sends to itself.
    monkeypatch.setattr("torch.distributed._functional_collectives.permute_tensor", lambda sent, *_: sent)
    tensors = batched()
    with patch(always=True):
        ours = step()
    assert (stats(), len(launched)) == (Stats(1, {}), 2)
    assert_close(ours, trained(partial(plain, torch.float64, is_causal=True), tensors))
    if DEVICE == "cuda":
        assert_close(ours, step())


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("feature", ["varlen", "jagged", "DTensor"])
def test_compiled(feature: str, mesh: Any, launched: list[Any]) -> None:
    def attend(*tensors: Tensor, **keywords: Any) -> Tensor:
        return F.scaled_dot_product_attention(*tensors, **keywords)

    compile_ = partial(torch.compile, backend="aot_eager" if DEVICE == "cpu" else "inductor", fullgraph=True)
    call: Callable[..., Tensor]
    if feature == "varlen":
        function = compile_(pytest.importorskip("torch.nn.attention.varlen").varlen_attn)
        lengths = (offsets(QUERIES), offsets(KEYS), QUERIES[-1], KEYS[-1])
        tensors, call = packed(), lambda *it: function(*it, *lengths)
        expected = trained(lambda *it: each_alone(*it)[0], tensors)
    elif feature == "jagged":
        tensors, call = packed(keys=QUERIES), partial(jagged, call=compile_(attend))
        expected = trained(lambda *it: each_alone(*it, keys=QUERIES)[0], tensors)
    else:
        tensors, call = batched(), partial(as_dtensors, mesh, call=compile_(attend))
        expected = trained(partial(plain, torch.float64, is_causal=True), tensors)
    with patch(always=True):
        assert_close(trained(call, tensors), expected)
    assert (stats(), len(launched)) == (Stats(1, {}), 2)


@pytest.mark.usefixtures("lenient", "compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_dtensors_on_the_math_back_end_count_as_handed_over(compiled: bool, mesh: Any) -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
        return F.scaled_dot_product_attention(q.double(), k.double(), v.double())

    call = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    with patch(always=True):
        as_dtensors(mesh, *batched(), call=call, axis=0)
    assert ["DTensor, and PyTorch took none" in it for it in stats().handed_over] == [True]


def flash_alone() -> Any:
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("reason", ["narrowed", "tensor cores", "dropout_p", "on a strange GPU"])
def test_both_passes_of_a_call_that_is_left_are_pytorchs(
    reason: str, launched: list[Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    def step() -> list[Tensor]:
        torch.manual_seed(1)
        with flash_alone() if reason == "narrowed" else nullcontext():
            out = flash_packed(*tensors, dropout=0.5 * (reason == "dropout_p"))[0]
        with ThreadPoolExecutor(1) as pool:
            return [out, *pool.submit(gradients, out, tensors).result()]

    tensors = packed()
    monkeypatch.setattr(_devices, "capability", lambda device: (10 if reason == "tensor cores" else 9, 0))
    if reason == "on a strange GPU":
        monkeypatch.setattr(_devices, "obstacle", lambda device: reason)
    with patch():
        patched = step()
    assert_close(patched, step())
    assert launched == []
    assert [(reason in text, count) for text, count in stats().handed_over.items()] == [(True, 1)]


@pytest.mark.usefixtures("lenient")
def test_a_call_that_was_handed_over_above_is_not_caught_below(launched: list[Any]) -> None:
    tensors = batched()
    with patch():
        with flash_alone():
            out = F.scaled_dot_product_attention(*tensors)
        gradients(out, tensors)
    assert (launched, list(stats().handed_over.values())) == ([], [1])


def test_backward_is_ours_after_our_forward_whatever_the_settings(
    launched: list[Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_devices, "capability", lambda device: (9, 0))
    tensors = packed()
    with patch():
        out = flash_packed(*tensors)[0]
        with flash_alone():
            gradients(out, tensors)
        # Such copies carry no trace of who made them.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda it: it):
            out = flash_packed(*tensors)[0]
        gradients(out, tensors)
    assert len(launched) == 4


def test_undo_gives_the_operators_back(launched: list[Any]) -> None:
    tensors = packed()
    with patch(always=True):
        out = flash_packed(*tensors)[0]
    gradients(out, tensors)
    flash_packed(*tensors)
    assert (stats(), len(launched)) == (Stats(1, {}), 1)


@pytest.mark.usefixtures("lenient", "compiler")
def test_a_back_end_that_compiled_code_chose_stays_pytorchs(launched: list[Any]) -> None:
    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(*tensors: Tensor) -> Tensor:
        with flash_alone():
            return F.scaled_dot_product_attention(*tensors)

    with patch():
        trained(layer, batched())
    assert launched == []
    assert ["narrowed" in it for it in stats().handed_over] == [True]
