"""`attention_with_cache`, `make_schedule`, and FlashAttention's interfaces to them."""

from typing import Any

import pytest
import torch
from torch import Tensor

from packing import ints, offsets
from paging import Batch, turned
from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune import flash_attn as fa2
from sdpa_tune import flash_attn_3 as fa3
from sdpa_tune.torch import attention_with_cache, kernel_family, make_schedule
from support import BF16, DEVICE, FP32, needs_gpu, normal, stored_as

both = pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
E4M3 = torch.float8_e4m3fn
STEPS = {"queries": (2, 2, 2), "keys": (290, 0, 33)}


def steps_of(batch: Batch) -> Tensor:
    return batch.q.unflatten(0, (len(batch.queries), -1))


@pytest.mark.parametrize(("family", "page"), [("hopper", 16), ("hopper", 1), ("decode", 16), (None, 96)])
def test_a_mixed_batch_is_as_its_sequences_alone(family: str | None, page: int) -> None:
    if family == "hopper" and DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    batch = Batch(page=page)
    with kernel_family(family):
        out, lse = attention_with_cache(**batch.arguments(), is_causal=True, return_lse=True)
    batch.assert_right(out, is_causal=True)
    torch.testing.assert_close(lse.double(), batch.plain(torch.float64, is_causal=True)[1], atol=2e-2, rtol=0)


def test_rules_and_score_options() -> None:
    batch = Batch(dims=(16, 16), dtype=FP32)
    options = {"window": (20, 1), "chunk": 64, "softcap": 3.0, "scale": 0.3}
    options |= {"sinks": normal(4, dtype=FP32), "alibi_slopes": normal(4, dtype=FP32).abs() / 9}
    out, highest = attention_with_cache(**batch.arguments(), **options, return_max_scores=True)
    batch.assert_right(out, **options)
    assert highest.isneginf().tolist() == [[count == 0] * 4 for count in batch.queries]
    assert highest.max() <= 3


@pytest.mark.parametrize("layout", ["side by side", "heads outside keys", "int64"])
def test_the_layouts_of_engines_need_no_copy(layout: str, launched: list[dict[str, int]]) -> None:
    batch = Batch()
    arguments = batch.arguments()
    if layout == "side by side":
        arguments["key_cache"], arguments["value_cache"] = torch.cat([batch.k, batch.v], -1).chunk(2, -1)
    elif layout == "heads outside keys":
        arguments |= {
            "key_cache": stored_as(batch.k, (0, 2, 1, 3)),
            "page_table": stored_as(batch.table, (1, 0)),
        }
    else:
        arguments |= {name: arguments[name].long() for name in ("key_lengths", "page_table", "query_offsets")}
    batch.assert_right(attention_with_cache(**arguments, is_causal=True), is_causal=True)
    assert [launched[0][it] for it in "kv"] == [
        arguments[it].data_ptr() for it in ("key_cache", "value_cache")
    ]


def test_a_float8_cache_is_scaled_on_the_way_in_and_out() -> None:
    batch, scales = Batch(**STEPS), torch.tensor([0.5, 2.0], device=DEVICE)
    k, v = (it.to(E4M3) for it in (batch.k, batch.v))
    new = normal(3, 2, 2, 64)
    out = fa3.flash_attn_with_kvcache(
        *(steps_of(batch), k, v, new, new),
        cache_seqlens=batch.lengths,
        page_table=batch.table,
        k_descale=scales.expand(3, 2),
    )
    batch.append(new / scales[:, None].to(BF16), new)
    batch.keys = [it.to(E4M3).to(BF16) * scales[:, None].to(BF16) for it in batch.keys]
    batch.values = [it.to(E4M3).to(BF16) for it in batch.values]
    batch.assert_right(out)


@both
@pytest.mark.parametrize(("interleaved", "causal"), [(True, True), (False, False)])
def test_appending_with_a_rotary_embedding(module: Any, interleaved: bool, causal: bool) -> None:
    batch, angles = Batch(**STEPS), 9 * normal(300, 24, dtype=FP32)
    cos, sin = angles.cos().to(BF16), angles.sin().to(BF16)
    new_k, new_v = normal(3, 2, 2, 64), normal(3, 2, 2, 64)
    table = {"block_table" if module is fa2 else "page_table": batch.table}
    out = module.flash_attn_with_kvcache(
        *(steps_of(batch), batch.k, batch.v, new_k, new_v),
        rotary_cos=cos,
        rotary_sin=sin,
        cache_seqlens=batch.lengths,
        rotary_interleaved=interleaved,
        causal=causal,
        **table,
    )
    at = [[it, it + 1] for it in STEPS["keys"]]
    batch.append(
        [turned(rows, cos[own], sin[own], interleaved) for rows, own in zip(new_k, at, strict=True)], new_v
    )
    of_queries = [own[index * causal] for own in at for index in (0, 1)]
    batch.q = turned(batch.q, cos[of_queries], sin[of_queries], interleaved)
    batch.assert_cache_holds_them()
    batch.assert_right(out, is_causal=causal)
    assert batch.lengths.tolist() == list(STEPS["keys"])


def test_packed_new_keys() -> None:
    batch = Batch()
    new_k, new_v = normal(23, 2, 64), normal(23, 2, 64)
    out = fa3.flash_attn_with_kvcache(
        *(batch.q, batch.k, batch.v, new_k, new_v),
        cache_seqlens=batch.lengths,
        page_table=batch.table,
        cu_seqlens_q=batch.offsets,
        cu_seqlens_k_new=batch.offsets,
        max_seqlen_q=19,
        causal=True,
    )
    batch.append(batch.split(new_k), batch.split(new_v))
    batch.assert_cache_holds_them()
    batch.assert_right(out, is_causal=True)


@both
def test_a_contiguous_cache_with_indices_padding_and_one_length(module: Any) -> None:
    batch, (k, v) = Batch(**STEPS), normal(2, 5, 50, 2, 64)
    out = module.flash_attn_with_kvcache(steps_of(batch), k, v, cache_seqlens=40)
    batch.keys, batch.values = list(k[:3, :40]), list(v[:3, :40])
    batch.assert_right(out)

    entries, starts, ends = [4, 0, 4], [3, 9, 0], [50, 9, 17]
    out, lse = module.flash_attn_with_kvcache(
        *(steps_of(batch), k, v),
        cache_seqlens=ints(ends),
        cache_batch_idx=ints(entries),
        cache_leftpad=ints(starts),
        return_softmax_lse=True,
    )
    places = list(zip(entries, map(slice, starts, ends), strict=True))
    batch.keys, batch.values = [k[it] for it in places], [v[it] for it in places]
    batch.assert_right(out)
    assert lse.shape == (3, 4, 2)
    assert (lse[1] == (torch.inf if module is fa2 else -torch.inf)).all()


def test_version_2_takes_pages_for_packed_queries() -> None:
    batch = Batch()
    lengths = (batch.offsets, offsets(batch.lengths.tolist()), 19, 290)
    out = fa2.flash_attn_varlen_func(
        batch.q, batch.k, batch.v, *lengths, causal=True, block_table=batch.table
    )
    batch.assert_right(out, is_causal=True)


def test_latent_attention_in_one_tensor_or_two(planned: list[Any]) -> None:
    batch = Batch(**STEPS, page=64, heads=(20, 1), dims=(576, 512))
    batch.values, q = [it[..., :512] for it in batch.keys], steps_of(batch)
    shared = {"cache_seqlens": batch.lengths, "page_table": batch.table, "causal": True}
    rotary, latent = batch.k[..., 512:], batch.k[..., :512]
    outs = [
        fa3.flash_attn_with_kvcache(q, batch.k, latent, **shared),
        fa3.flash_attn_with_kvcache(q[..., 512:], rotary.clone(), latent.clone(), qv=q[..., :512], **shared),
    ]
    batch.assert_right(outs[0], is_causal=True)
    assert torch.equal(*outs)
    assert [call["q_latent"] for call, _ in planned] == [True, True]


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_one_latent_tensor_with_no_axis_of_heads_is_appended_to(
    dtype: torch.dtype, planned: list[Any]
) -> None:
    batch = Batch(**STEPS, page=64, heads=(20, 1), dims=(576, 512))
    cache, new = batch.k[:, :, 0].to(dtype), normal(3, 2, 1, 576).to(dtype).to(BF16)
    views = (cache.unsqueeze(2), cache[..., :512].unsqueeze(2))
    shared = {"page_table": batch.table, "new_key": new, "new_value": new[..., :512]}
    out = attention_with_cache(steps_of(batch), *views, batch.lengths, **shared)
    batch.keys = [torch.cat([old.to(dtype).to(BF16), own]) for old, own in zip(batch.keys, new, strict=True)]
    batch.values = [it[..., :512] for it in batch.keys]
    batch.assert_right(out)
    torch.testing.assert_close(views[0].to(BF16), batch.paged(batch.keys), rtol=0, atol=0, equal_nan=True)
    assert [call["q_latent"] for call, _ in planned] == [True]


def test_two_things_are_never_appended_to_one_place() -> None:
    batch, new, table = Batch(**STEPS), normal(3, 2, 2, 64), normal(400, 8)
    arguments = (steps_of(batch), batch.k, batch.k[..., :32], batch.lengths)
    for words, more in {
        "must get the same elements": {"new_value": new[..., 32:]},
        "written over": {"new_value": new[..., :32], "rotary_cos": table, "rotary_sin": table},
    }.items():
        with pytest.raises(UnsupportedError, match=words):
            attention_with_cache(*arguments, page_table=batch.table, new_key=new, **more)
    batch.assert_cache_holds_them()


def test_an_index_outside_the_table_touches_no_other_sequence() -> None:
    batch, new = Batch(**STEPS), normal(3, 2, 2, 64)
    shared = {"cache_seqlens": batch.lengths, "page_table": batch.table, "cache_batch_idx": ints([0, -1, 3])}
    out = fa3.flash_attn_with_kvcache(steps_of(batch), batch.k, batch.v, new, new, **shared)
    assert out.isnan().flatten(1).any(1).tolist() == [False, True, True]
    appended = [new[0], new[1, :0], new[2, :0]]
    batch.append(appended, appended)
    batch.assert_cache_holds_them()


def test_autocast_casts_to_the_cache_and_autograd_sees_it_change() -> None:
    batch, new = Batch(**STEPS), normal(3, 2, 2, 64)
    loss = (batch.k * torch.ones_like(batch.k, requires_grad=True)).sum()
    with torch.autocast(DEVICE, torch.float16):
        rows = {"query": steps_of(batch).float(), "new_key": new.float(), "new_value": new.float()}
        out = attention_with_cache(**batch.arguments() | rows | {"query_offsets": None})
    batch.append(new, new)
    batch.assert_right(out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_schedule_serves_layers_that_differ_and_caches_that_grow() -> None:
    batch, narrow = Batch(), Batch(page=1, dims=(16, 16), dtype=FP32)
    schedule = fa3.get_scheduler_metadata(4, 19, 999, 4, 2, 64, batch.lengths, cu_seqlens_q=batch.offsets)
    shared = {"max_query_length": 19, "is_causal": True}
    out = attention_with_cache(**batch.arguments(), **shared, schedule=schedule)
    assert torch.equal(out, attention_with_cache(**batch.arguments(), **shared))
    out = attention_with_cache(**narrow.arguments(), **shared, window=(9, 0), schedule=schedule)
    narrow.assert_right(out, is_causal=True, window=(9, 0))
    other = Batch(keys=(400, 2, 9, 700))
    other.assert_right(attention_with_cache(**other.arguments(), **shared, schedule=schedule), is_causal=True)


def test_any_other_schedule_gives_nan() -> None:
    batch = Batch()
    right = make_schedule(batch.lengths, 4, 2, 19, query_offsets=batch.offsets)
    for schedule in (
        make_schedule(batch.lengths, 4, 2, 19, query_offsets=offsets([18, 2, 0, 3])),
        make_schedule(batch.lengths, 2, 2, 99, query_offsets=batch.offsets),
        torch.zeros_like(right),
        torch.cat([right[:1], torch.randint_like(right[1:], -(2**31), 2**31 - 1)]),
    ):
        assert attention_with_cache(**batch.arguments(), max_query_length=19, schedule=schedule).isnan().all()


def test_bad_lengths_spoil_all_and_a_bad_page_its_sequence() -> None:
    batch = Batch()
    assert attention_with_cache(**batch.arguments() | {"key_lengths": ints([30, 9999, 5, 3])}).isnan().all()
    batch.table[1, 7] = batch.pages
    spoilt = attention_with_cache(**batch.arguments()).isnan().flatten(1)
    assert spoilt.all(1).tolist() == spoilt.any(1).tolist() == [False] * 19 + [True] + [False] * 3


@pytest.mark.usefixtures("compiler")
def test_a_compiled_step_appends_in_place() -> None:
    batch = Batch(**STEPS)
    new = normal(3, 2, 2, 64)

    def step(q: Tensor, k: Tensor, v: Tensor, new: Tensor) -> Tensor:
        shared = {"cache_seqlens": batch.lengths, "page_table": batch.table}
        appended = fa3.flash_attn_with_kvcache(q, k, v, new, -new, **shared)
        again = fa3.flash_attn_with_kvcache(q, k, v, **shared | {"cache_seqlens": batch.lengths + 2})
        return torch.stack([appended, again])

    outs = torch.compile(step, fullgraph=True)(steps_of(batch), batch.k, batch.v, new)
    batch.append(new, -new)
    batch.assert_cache_holds_them()
    for out in outs:
        batch.assert_right(out)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_step_with_dynamic_sizes_appends_to_views_of_one_tensor(axis: int) -> None:
    batch, new = Batch(**STEPS), normal(3, 2, 2, 64)
    joined = torch.stack([batch.k, batch.v], axis)
    batch.k, batch.v = joined.unbind(axis)

    def step(q: Tensor, joined: Tensor, new: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        k, v = joined.unbind(axis)
        return attention_with_cache(q, k, v, lengths, page_table=table, new_key=new, new_value=-new)

    out = torch.compile(step, fullgraph=True, dynamic=True)(
        steps_of(batch), joined, new, batch.lengths, batch.table
    )
    batch.append(new, -new)
    batch.assert_cache_holds_them()
    batch.assert_right(out)


def test_it_runs_with_gradients_enabled_but_has_none() -> None:
    batch = Batch()
    out = attention_with_cache(**batch.arguments() | {"query": batch.q.clone().requires_grad_()})
    batch.assert_right(out)
    with pytest.raises(UnsupportedError, match="no gradients"):
        out.sum().backward()


@needs_gpu
def test_one_graph_serves_other_batches() -> None:
    batches = [Batch((300, 1, 1, 2), (900, 4000, 7, 60)), Batch((1, 100, 0, 5), (30, 100, 9, 4500))]
    held = {name: it.new_zeros(it.shape) for name, it in batches[0].arguments().items()}
    held |= {name: normal(600, 16, 2, 64) for name in ("key_cache", "value_cache")}
    held["page_table"] = held["page_table"].new_zeros(4, 300)

    def step() -> Tensor:
        schedule = make_schedule(held["key_lengths"], 4, 2, 304, query_offsets=held["query_offsets"])
        return attention_with_cache(**held, schedule=schedule, is_causal=True)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for batch in batches:
        for name, tensor in batch.arguments().items():
            held[name][tuple(map(slice, tensor.shape))] = tensor
        graph.replay()
        batch.assert_right(out[: len(batch.q)], is_causal=True)
        assert not out[len(batch.q) :].any()


def test_refusals() -> None:
    batch = Batch()
    new, table = normal(4, 1, 2, 64), normal(9, 8)
    for words, change in {
        r"query is .* \(batch, rows, heads, dim\)": {"query_offsets": None},
        r"key_cache is .* must be \(4, 16, 2, 64\)": {"page_table": None},
        r"value_cache is .* must be": {"value_cache": batch.v[:, :8]},
        r"key_lengths is \(3,\).* must be \(4,\)": {"key_lengths": batch.lengths[:3]},
        "page_table is torch.float32; make it int32": {"page_table": batch.table.float()},
        "key_cache is torch.float16": {"key_cache": batch.k.half(), "value_cache": batch.v.half()},
        "only one of new_key and new_value": {"new_key": new},
        "new_key is torch.float32 and query is": {"new_key": new.float(), "new_value": new},
        "give key lengths": {"new_key": new, "new_value": new, "key_lengths": None},
        "there are none": {"rotary_cos": table, "rotary_sin": table},
        "for a float8 cache": {"k_scale": 2.0},
        "does not broadcast to the sequences and heads": {"alibi_slopes": table[0, :3]},
        "the schedule is": {"schedule": ints([0])},
        "key_lengths is a list": {"key_lengths": [1, 2, 3, 4]},
    }.items():
        with pytest.raises(InvalidInputError, match=words):
            attention_with_cache(**batch.arguments() | change)
    with pytest.raises(InvalidInputError, match="Q has 4 heads and K has 3"):
        make_schedule(batch.lengths, 4, 3)
    with pytest.raises(InvalidInputError, match=r"query_offsets is \(4,\)"):
        make_schedule(batch.lengths, 4, 2, 19, query_offsets=batch.lengths)
    with pytest.raises(InvalidInputError, match="no max_query_length"):
        make_schedule(batch.lengths, 4, 2, query_offsets=batch.offsets)
    with kernel_family("portable"), pytest.raises(UnsupportedError, match="portable takes no cache"):
        attention_with_cache(**batch.arguments())
