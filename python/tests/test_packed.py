"""`attention` on packed batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from packing import (
    HEADS,
    KEYS,
    QUERIES,
    assert_as_alone,
    check_packed,
    each_alone,
    ints,
    offsets,
    packed,
    spans,
    with_gradients,
)
from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _calls, attention
from support import BF16, DEVICE, FP32, assert_near, assert_same, embedded, needs_gpu, normal, stored_as

CAUSAL = {"is_causal": True, "causal_corner": "bottom_right"}
# On a GPU, sequences of many tiles, and of less than one.
LARGE = (700, 0, 1, 129, 64, 1500, 37) if DEVICE == "cuda" else (70, 0, 1, 9)


@pytest.mark.parametrize("rules", [{}, CAUSAL])
def test_each_sequence_is_as_if_alone(rules: dict[str, Any]) -> None:
    tensors, packing = packed()
    out, _, k_grad, v_grad = check_packed(tensors, **packing, **rules)
    assert out.is_contiguous()
    unseen = spans(packing["key_offsets"], None)[QUERIES.index(0)]
    assert not k_grad[unseen].any()
    assert not v_grad[unseen].any()


def test_half_precision_with_grouped_heads() -> None:
    tensors, _ = packed(LARGE, LARGE, BF16, (4, 2), 64)
    bounds = {"query_offsets": offsets(LARGE), "max_query_length": max(LARGE)}
    check_packed(tensors, **bounds, **CAUSAL, enable_gqa=True)


def test_the_log_sum_exp_and_its_gradient() -> None:
    tensors, packing = packed()
    lse = check_packed(tensors, **packing, return_lse=True)[1]
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((HEADS, sum(QUERIES)), FP32, True)


def test_rules_go_by_the_position_in_a_sequence() -> None:
    tensors, packing = packed()
    slopes = torch.rand(len(QUERIES), HEADS, device=DEVICE)
    sinks = normal(HEADS, dtype=FP32).requires_grad_()
    rules = {"causal_corner": "bottom_right", "window": (4, 2), "chunk": 6, "softcap": 3.0}
    for given in (slopes, slopes[0]):
        check_packed(tensors, **packing, **rules, alibi_slopes=given, sinks=sinks, return_lse=True)


def test_rows_that_no_sequence_has() -> None:
    tensors, _ = packed([40], [40])
    packing = {
        "query_offsets": ints([2, 10, 30, 35]),
        "query_lengths": ints([5, 99, 0]),
        "key_lengths": ints([8, 11, 3]),
    }
    used = torch.zeros(2, 40, dtype=torch.bool, device=DEVICE)
    for rows, name in zip(used, ("query_lengths", "key_lengths"), strict=True):
        for span in spans(packing["query_offsets"], packing[name]):
            rows[span] = True
    for tensor, rows in zip(tensors, used[[0, 1, 1]], strict=True):
        tensor.detach()[~rows] = torch.nan
    out, _, *grads = check_packed(tensors, **packing, **CAUSAL, return_lse=True)
    for result, rows in zip((out, *grads), used[[0, 0, 1, 1]], strict=True):
        assert not result[~rows].any()


def test_a_neighbours_nan_stays_with_it() -> None:
    lengths = (5, 3, 20)
    tensors, packing = packed(lengths, lengths)
    upstream = [normal(*tensors[0].shape, dtype=FP32)]
    clean = with_gradients(attention(*tensors, **packing), tensors, upstream)
    for tensor in (*tensors, *upstream):
        tensor.detach()[5:8] = torch.nan
    spoilt = with_gradients(attention(*tensors, **packing), tensors, upstream)
    for got, expected in zip(spoilt, clean, strict=True):
        expected.detach()[5:8] = torch.nan
        torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("bound", [19, 1 << 40, torch.tensor(19)])
def test_a_bound_that_holds(bound: Any) -> None:
    tensors, packing = packed()
    check_packed(tensors, **packing, max_query_length=bound, max_key_length=bound)


@pytest.mark.parametrize(
    "fault",
    [
        {"query_offsets": [0, 20, 10, 30]},
        {"query_offsets": [0, 10, 20, 31]},
        {"key_offsets": [-1, 10, 20, 30]},
        {"key_offsets": [0, 10, 20, (1 << 32) + 30]},
        {"max_query_length": 9},
        {"max_key_length": 9},
    ],
    ids=str,
)
def test_malformed_offsets_give_nan(fault: dict[str, Any]) -> None:
    tensors, packing = packed([10] * 3, [10] * 3)
    for name, it in fault.items():
        packing[name] = torch.tensor(it, device=DEVICE) if isinstance(it, list) else it
    results = attention(*tensors, **packing, return_lse=True)
    for result in with_gradients(results, tensors, [torch.ones_like(results[0])]):
        assert result.isnan().all()


@pytest.mark.parametrize(
    ("queries", "keys", "count"), [(0, 0, 0), (0, 0, 2), (0, 6, 2), (6, 0, 2), (6, 6, 0)]
)
def test_an_empty_batch(queries: int, keys: int, count: int) -> None:
    tensors, _ = packed([queries], [keys])
    starts = [offsets([tokens // 2] * count) for tokens in (queries, keys)]
    out, lse = attention(*tensors, query_offsets=starts[0], key_offsets=starts[1], return_lse=True)
    assert (out.shape, lse.shape) == (tensors[0].shape, (HEADS, queries))
    assert lse.isneginf().all()
    assert not any(it.any() for it in with_gradients(out, tensors, [torch.ones_like(out)]))


def test_the_largest_scores_of_each_sequence() -> None:
    (q, k, v), packing = packed()
    with torch.no_grad():
        _, got = attention(q, k, v, **packing, return_max_scores=True)
    expected = torch.full((len(QUERIES), HEADS), -torch.inf, device=DEVICE)
    for most, rows, keys in zip(expected, q.detach().split(QUERIES), k.detach().split(KEYS), strict=True):
        if len(rows) and len(keys):
            most.copy_(torch.einsum("qhd,khd->hqk", rows, keys).amax((1, 2)) / 4)
    assert_same(got, expected)


def test_fp8_scales_of_each_sequence() -> None:
    tensors, packing = packed(dtype=BF16, heads=(4, 2), dim=64)
    q, *stored = tensors[0].detach(), *(it.detach().to(torch.float8_e4m3fn) for it in tensors[1:])
    scales = 2.0 ** torch.randint(-2, 2, (2, len(KEYS), 2), device=DEVICE)
    out = attention(
        q, *stored, **packing, enable_gqa=True, allow_lowp_kv=True, k_scale=scales[0], v_scale=scales[1]
    )
    gains = scales.repeat_interleave(ints(KEYS), 1)[..., None]
    k, v = (it.float() * gain for it, gain in zip(stored, gains, strict=True))
    assert_near(out, *(each_alone(it, q, k, v, **packing, enable_gqa=True) for it in (torch.float64, BF16)))


def made_in_inference_mode(tensor: Tensor) -> Tensor:
    with torch.inference_mode():
        return tensor.clone()


OFFSET_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "int64": Tensor.long,
    "strided": lambda it: it.repeat_interleave(2)[::2],
    "unaligned": lambda it: torch.cat([it[:1], it])[1:],
    "inference": made_in_inference_mode,
}


@pytest.mark.parametrize("form", OFFSET_FORMS)
def test_forms_of_offsets(form: str) -> None:
    tensors, packing = packed(QUERIES, QUERIES)
    for _ in range(2):
        check_packed(tensors, query_offsets=OFFSET_FORMS[form](packing["query_offsets"]))


def test_views_are_read_in_place(launched: list[dict[str, int]]) -> None:
    q, k, v = normal(sum(QUERIES), 3, HEADS, 16, dtype=FP32).requires_grad_().unbind(1)
    starts = offsets(QUERIES)
    check_packed([q, k, v], query_offsets=starts)
    assert len(launched) == 2
    for addresses in launched:
        for name, tensor in {"q": q, "k": k, "v": v, "query_offsets": starts, "key_offsets": starts}.items():
            assert addresses[name] == tensor.data_ptr()


def test_the_output_is_contiguous_for_any_query() -> None:
    (q, k, v), packing = packed()
    q, k = stored_as(q.detach(), (1, 0, 2)), embedded(k.detach(), (80, 32, 1))
    assert check_packed([q.requires_grad_(), k.requires_grad_(), v], **packing)[0].is_contiguous()


def test_offsets_that_change_before_backward_are_an_error() -> None:
    tensors, packing = packed()
    out = attention(*tensors, **packing)
    packing["key_offsets"].zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_a_repeat_is_not_looked_up_and_reads_new_offsets(monkeypatch: pytest.MonkeyPatch) -> None:
    tensors, _ = packed(QUERIES, QUERIES)
    check_packed(tensors, query_offsets=offsets(QUERIES))
    monkeypatch.delattr(_calls, "planned")
    check_packed(tensors, query_offsets=offsets(QUERIES[::-1]))


def test_dropout_repeats_under_checkpointing() -> None:
    q, k, v = packed([8, 8], [8, 8])[0]
    # The sequences are alike, and a row of the output is its weights.
    q, k = (it.detach()[:8].repeat(2, 1, 1).requires_grad_() for it in (q, k))
    v = torch.eye(8, 16, device=DEVICE)[:, None].repeat(2, HEADS, 1).requires_grad_()
    call = partial(attention, query_offsets=offsets([8, 8]), dropout_p=0.5)
    upstream, found = [normal(*q.shape, dtype=FP32)], []
    for way in (call, partial(checkpoint, call, use_reentrant=False)):
        torch.manual_seed(1)
        found.append(with_gradients(way(q, k, v), (q, k, v), upstream))
    assert_same(*found)
    weights, *_, v_grad = found[0]
    kept = weights != 0
    assert 0.3 < kept[..., :8].float().mean() < 0.7
    assert not torch.equal(kept[:8], kept[8:])
    assert_same(weights, 2 * kept * each_alone(FP32, q, k, v, query_offsets=offsets([8, 8])))
    by_sequence = [it.unflatten(0, (2, 8)) for it in (weights[..., :8], upstream[0])]
    assert_same(v_grad, torch.einsum("sqhk,sqhd->skhd", *by_sequence).flatten(0, 1))


@pytest.mark.parametrize("mapped", ["tensors", "offsets", "both"])
def test_vmap_of_gradients(mapped: str) -> None:
    def loss(call: Any, q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
        return call(q, k, v, query_offsets=starts).square().sum()

    stacks = [*normal(3, 2, 12, HEADS, 16, dtype=FP32), torch.stack([offsets([5, 7]), offsets([11, 1])])]
    dims = (*[None if mapped == "offsets" else 0] * 3, None if mapped == "tensors" else 0)
    given = [it[0] if dim is None else it for it, dim in zip(stacks, dims, strict=True)]
    got = torch.vmap(torch.func.grad(partial(loss, attention), (0, 1, 2)), dims)(*given)
    for index in range(2):
        *leaves, starts = [it if dim is None else it[index] for it, dim in zip(given, dims, strict=True)]
        leaves = [it.clone().requires_grad_() for it in leaves]
        expected = torch.autograd.grad(loss(partial(each_alone, FP32), *leaves, starts), leaves)
        assert_same([it[index] for it in got], list(expected))


@pytest.mark.usefixtures("compiler")
def test_a_bound_from_the_data_compiles() -> None:
    def call(q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor) -> Tensor:
        bounds = {
            "max_query_length": query_offsets.diff().max(),
            "max_key_length": key_offsets.diff().max().item(),
        }
        return attention(q, k, v, query_offsets=query_offsets, key_offsets=key_offsets, **bounds)

    tensors, packing = packed()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check_packed(tensors, torch.compile(call, backend="aot_eager", fullgraph=True), **packing)


def test_flops_count_no_score_between_sequences() -> None:
    tensors, packing = packed()
    with FlopCounterMode(display=False) as counter:
        attention(*tensors, **packing).sum().backward()
    scores = HEADS * sum(queries * keys for queries, keys in zip(QUERIES, KEYS, strict=True))
    assert counter.get_total_flops() == 2 * scores * 16 * (2 + 5)


def test_refusals() -> None:
    (q, k, v), packing = packed()
    starts = packing["query_offsets"]
    faults: list[tuple[dict[str, Any], type[Exception], str]] = [
        ({"query": q[None]}, InvalidInputError, r"\(tokens, heads, dim\)"),
        ({"value": v[1:]}, InvalidInputError, "lengths of key and value differ"),
        ({"query_offsets": None}, InvalidInputError, "give query_offsets too"),
        ({"query_offsets": starts.tolist()}, InvalidInputError, "query_offsets is a list"),
        ({"query_offsets": starts.float()}, InvalidInputError, "int32 or int64"),
        ({"query_offsets": starts.to("meta")}, InvalidInputError, "one device"),
        ({"key_offsets": starts[1:]}, InvalidInputError, "the start of every sequence"),
        (
            {"query_offsets": starts[:0], "key_offsets": None},
            InvalidInputError,
            "the start of every sequence",
        ),
        ({"key_lengths": starts}, InvalidInputError, "key_lengths .* the sequences"),
        ({"query_lengths": starts}, InvalidInputError, r"query_lengths .* the sequences, \(7,\)"),
        ({"alibi_slopes": q.new_ones(3, HEADS)}, InvalidInputError, "the sequences and heads"),
        ({"max_query_length": -1}, InvalidInputError, "max_query_length is -1"),
        ({"max_key_length": 19.0}, InvalidInputError, "whole number"),
        ({"attn_mask": q.new_zeros(1, 1)}, UnsupportedError, "pad it"),
        ({"return_weights": "per_head"}, UnsupportedError, "pad it"),
    ]
    for fault, error, message in faults:
        with pytest.raises(error, match=message):
            attention(**{"query": q, "key": k, "value": v} | packing | fault)
    (grad,) = torch.autograd.grad(attention(q, k, v, **packing).sum(), q, create_graph=True)
    with pytest.raises(UnsupportedError, match="only first derivatives"):
        grad.sum().backward()


def train(tensors: list[Tensor], upstream: Tensor, **options: Any) -> list[Tensor]:
    """Detached, as a graph of autograd that outlived a step would tie the next to its stream."""
    return [it.detach() for it in with_gradients(attention(*tensors, **options), tensors, [upstream])]


@needs_gpu
def test_one_graph_serves_any_packing() -> None:
    packings = [(700, 300, 1000, 48), (1, 2046, 0, 1), (512,) * 4, (90, 0, 333, 17), (0, 0, 0, 2048)]
    tensors, _ = packed([2048], [2048], BF16, (4, 2), 64)
    upstream, starts = normal(2048, 4, 64), offsets(packings[0])
    options = {"query_offsets": starts, "max_query_length": 2048, "enable_gqa": True, **CAUSAL}
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(tensors, upstream, **options)
    with torch.cuda.graph(graph, stream=side):
        results = train(tensors, upstream, **options)
    for lengths in packings:
        starts.copy_(offsets(lengths))
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        assert_as_alone(results, tensors, [upstream], **options)


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_no_call_waits_for_the_gpu(dtype: torch.dtype) -> None:
    tensors, _ = packed(LARGE, LARGE, BF16, (4, 2), 64)
    upstream = normal(*tensors[0].shape)
    options = {"query_offsets": offsets(LARGE).to(dtype), "enable_gqa": True, **CAUSAL}
    train(tensors, upstream, **options)
    torch.cuda.synchronize()
    # The debug mode sees PyTorch's own waits, and the busy stream those of the extension.
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = train(tensors, upstream, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not slept.query()
    assert_as_alone(results, tensors, [upstream], **options)


@needs_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("lengths", [[1] * 10_000, [30_000] + [1] * 10_000, [4096] * 16], ids=len)
def test_memory_is_linear_in_the_tokens(lengths: list[int], deterministic: bool) -> None:
    tensors, packing = packed(lengths, lengths, BF16, (4, 2), 64)
    q, upstream = tensors[0], normal(*tensors[0].shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = train(tensors, upstream, **packing, **CAUSAL, enable_gqa=True, deterministic=deterministic)[0]
    # Backward sums dQ in float32, and pads each sequence by up to 16 rows for that.
    allowed = (12 * len(q) + 40 * len(lengths)) * q[0].nbytes + (64 << 20)
    assert torch.cuda.max_memory_allocated() - before < allowed
    firsts = packing["query_offsets"][:-1].long()
    assert torch.equal(out[firsts], tensors[2][firsts].repeat_interleave(2, 1))


@needs_gpu
def test_deterministic_backward_repeats_its_bits() -> None:
    tensors, packing = packed(LARGE, LARGE, BF16, (4, 2), 64)
    upstream, options = normal(*tensors[0].shape), {**packing, **CAUSAL, "enable_gqa": True}
    first, *others = (train(tensors, upstream, **options, deterministic=True) for _ in range(6))
    assert_as_alone(first, tensors, [upstream], **options)
    for results in others:
        assert all(map(torch.equal, results, first))


def test_a_bound_may_be_any_size() -> None:
    q, offsets = normal(9, 2, 16, dtype=FP32), torch.tensor([0, 4, 9], device=DEVICE)
    found = attention(q, q, q, query_offsets=offsets, max_query_length=2**70)
    assert torch.equal(found, attention(q, q, q, query_offsets=offsets))
