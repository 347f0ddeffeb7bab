"""FlashAttention's interfaces."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from packing import HEADS, KEYS, QUERIES, assert_as_alone, each_alone, ints, offsets, packed, with_gradients
from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune import flash_attn as fa2
from sdpa_tune import flash_attn_3 as fa3
from support import BF16, DEVICE, FP32, assert_near, assert_same, needs_gpu, normal, plain, small

both = pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
CAUSAL = {"is_causal": True, "causal_corner": "bottom_right"}
E4M3 = torch.float8_e4m3fn

LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
OF_2 = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
RULES_3 = "q_descale=None k_descale=None v_descale=None window_size=(-1,-1) attention_chunk=0 softcap=0.0"
OF_3 = (
    f"softmax_scale=None causal=False qv=None {RULES_3} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
OF_CACHE = "cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {OF_2}",
    fa2.flash_attn_kvpacked_func: f"q kv {OF_2}",
    fa2.flash_attn_qkvpacked_func: f"qkv {OF_2}",
    fa2.flash_attn_varlen_func: f"q k v {LENGTHS} {OF_2} block_table=None",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {LENGTHS} {OF_2}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {OF_2}",
    fa2.flash_attn_with_kvcache: "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None "
    f"{OF_CACHE} block_table=None softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
    fa3.flash_attn_with_kvcache: "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
    f"{OF_CACHE} page_table=None cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None "
    "rotary_seqlens=None q_descale=None k_descale=None v_descale=None softmax_scale=None causal=False "
    "window_size=(-1,-1) attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None "
    "num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
    fa3.get_scheduler_metadata: "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim "
    "cache_seqlens qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None "
    "cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False window_size=(-1,-1) "
    "attention_chunk=0 has_softcap=False num_splits=0 pack_gqa=None sm_margin=0",
    fa3.flash_attn_combine: "out_partial lse_partial out=None out_dtype=None",
    fa3.flash_attn_func: f"q k v {OF_3}",
    fa3.flash_attn_varlen_func: f"q k v {LENGTHS} seqused_q=None seqused_k=None {OF_3}",
    fa3.flash_attn_qkvpacked_func: f"qkv softmax_scale=None causal=False {RULES_3} deterministic=False "
    "num_heads_q=None sm_margin=0 return_attn_probs=False",
}


def fixed(len_q: int = 9, len_k: int = 14) -> list[Tensor]:
    """As (batch, length, heads, dim), and not contiguous."""
    return [it.detach().transpose(1, 2).requires_grad_() for it in small(FP32, len_q, len_k)]


def check_fixed(out: Tensor, tensors: list[Tensor], **options: Any) -> None:
    """A fixed-length batch is a packed one whose sequences are alike."""
    (batch, len_q), len_k = tensors[0].shape[:2], tensors[1].shape[1]
    assert out.is_contiguous()
    upstream = normal(*out.shape, dtype=out.dtype)
    got = [it.flatten(0, 1) for it in with_gradients(out, tensors, [upstream])]
    starts = {"query_offsets": offsets([len_q] * batch), "key_offsets": offsets([len_k] * batch)}
    assert_as_alone(got, [it.flatten(0, 1) for it in tensors], [upstream.flatten(0, 1)], **starts, **options)


def check_varlen(out: Tensor, tensors: list[Tensor], **options: Any) -> None:
    assert out.is_contiguous()
    upstream = [normal(*out.shape, dtype=out.dtype)]
    assert_as_alone(with_gradients(out, tensors, upstream), tensors, upstream, **options)


def lengths_of(packing: dict[str, Tensor]) -> tuple[Any, ...]:
    return (*packing.values(), *(it.diff().max().item() for it in packing.values()))


def test_signatures() -> None:
    assert set(SIGNATURES) == {getattr(it, name) for it in (fa2, fa3) for name in it.__all__}
    for function, expected in SIGNATURES.items():
        parameters = inspect.signature(function).parameters.values()
        assert (
            " ".join(str(it.replace(annotation=it.empty)).replace(" ", "") for it in parameters) == expected
        )


@both
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"softmax_scale": 0.4}, {"scale": 0.4}),
        ({"causal": True}, CAUSAL),
        ({"window_size": (-1, 0)}, CAUSAL),
        ({"causal": True, "window_size": [-1, 3]}, CAUSAL),
    ],
    ids=str,
)
def test_scale_and_causality(module: Any, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    tensors = fixed()
    check_fixed(module.flash_attn_func(*tensors, **theirs), tensors, **ours)
    tensors, packing = packed()
    out = module.flash_attn_varlen_func(*tensors, *lengths_of(packing), **theirs)
    check_varlen(out, tensors, **packing, **ours)


@pytest.mark.parametrize(
    ("window_size", "window"), [((3, 1), (3, 1)), ((2, -1), (2, None)), ((0, 2), (0, 2))]
)
def test_windows_softcap_and_alibi(window_size: tuple[int, int], window: Any) -> None:
    (q, k, v), packing = packed()
    shared = {"softcap": 2.0, "alibi_slopes": torch.rand(len(KEYS), HEADS, device=DEVICE)}
    with torch.no_grad():
        out = fa2.flash_attn_varlen_func(q, k, v, *lengths_of(packing), window_size=window_size, **shared)
    assert_same(
        out, each_alone(FP32, q, k, v, **packing, causal_corner="bottom_right", window=window, **shared)
    )


def test_chunks_used_lengths_and_hints() -> None:
    (q, k, v), packing = packed()
    used = {"query_lengths": ints(QUERIES).clamp(max=7), "key_lengths": ints(KEYS).clamp(max=11)}
    hints = {"num_splits": 4, "pack_gqa": True, "sm_margin": 8}
    with torch.no_grad():
        out = fa3.flash_attn_varlen_func(
            q, k, v, *lengths_of(packing), *used.values(), attention_chunk=4, **hints
        )
    assert_same(out, each_alone(FP32, q, k, v, **packing, **used, causal_corner="bottom_right", chunk=4))


def test_used_keys_of_a_padded_batch() -> None:
    q, k, v = (it.detach() for it in small())
    out = fa3.flash_attn_varlen_func(*(it.transpose(1, 2) for it in (q, k, v)), *[None] * 5, ints([3, 11]))
    assert_same(out.transpose(1, 2), plain(FP32, q, k, v, key_lengths=ints([3, 11])))


def test_fp8_keys_and_values() -> None:
    tensors, packing = packed(dtype=BF16, heads=(4, 2), dim=64)
    q, k, v = tensors[0].detach(), *(it.detach().to(E4M3) for it in tensors[1:])
    descales = {
        name: torch.full((len(KEYS), 2), gain, device=DEVICE)
        for name, gain in (("k_descale", 0.5), ("v_descale", 4.0))
    }
    out = fa3.flash_attn_varlen_func(q, k, v, *lengths_of(packing), **descales)
    real = (q, k.float() * 0.5, v.float() * 4)
    assert_near(out, *(each_alone(it, *real, **packing, enable_gqa=True) for it in (torch.float64, BF16)))


@pytest.mark.parametrize(("module", "unseen"), [(fa2, torch.inf), (fa3, -torch.inf)], ids=["fa2", "fa3"])
def test_the_log_sum_exp(module: Any, unseen: float) -> None:
    tensors, packing = packed()
    more = {"causal": True, "return_attn_probs": True}
    rectangular = fixed(14, 9)
    for results, (_, expected) in [
        (
            module.flash_attn_varlen_func(*tensors, *lengths_of(packing), **more),
            each_alone(FP32, *tensors, **packing, **CAUSAL, return_lse=True),
        ),
        (
            module.flash_attn_func(*rectangular, **more),
            plain(FP32, *(it.transpose(1, 2) for it in rectangular), **CAUSAL, return_lse=True),
        ),
    ]:
        out, lse, *rest = results
        assert expected.isneginf().any()
        assert_same(lse, expected.masked_fill(expected.isneginf(), unseen))
        assert (out.requires_grad, lse.requires_grad, lse.is_contiguous()) == (True, False, True)
        assert [it.shape for it in rest] == [(0,)] * (module is fa2)


def test_the_softmax_shows_what_was_dropped() -> None:
    q, k, v = (it.detach() for it in small())
    given = [it.transpose(1, 2) for it in (q, k, v)]
    out, _, signed = fa2.flash_attn_func(*given, 0.25, return_attn_probs=True)
    assert 0.15 < (signed < 0).float().mean() < 0.35
    assert_same(signed.abs(), plain(FP32, q, k, v, return_weights="per_head")[1])
    assert_same(out.transpose(1, 2), signed.relu() / 0.75 @ v)


def test_dropout_in_a_packed_batch() -> None:
    tensors, packing = packed([1] * 64, [1] * 64)
    out = fa2.flash_attn_varlen_func(*tensors, *lengths_of(packing), 0.5)
    kept = out.any(-1, keepdim=True)
    assert 0.3 < kept.float().mean() < 0.7
    assert_same(out, 2 * kept * tensors[2])


class Operators(TorchDispatchMode):
    """Notes those that make a new tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


# Each takes a tensor of (2, 9, 3, heads, dim), and the offsets of its two sequences.
STACKED: dict[str, Callable[..., Any]] = {
    "fa2 qkv": lambda qkv, starts, **more: fa2.flash_attn_qkvpacked_func(qkv, **more),
    "fa3 qkv": lambda qkv, starts, **more: fa3.flash_attn_qkvpacked_func(qkv, **more),
    "fa3 heads": lambda qkv, starts, **more: fa3.flash_attn_qkvpacked_func(
        qkv.flatten(2, 3), num_heads_q=3, **more
    ),
    "fa2 varlen qkv": lambda qkv, starts, **more: fa2.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), starts, 9, **more
    ),
    "fa2 kv": lambda qkv, starts, **more: fa2.flash_attn_kvpacked_func(*query_apart(qkv), **more),
    "fa2 varlen kv": lambda qkv, starts, **more: fa2.flash_attn_varlen_kvpacked_func(
        *query_apart(qkv.flatten(0, 1)), starts, starts, 9, 9, **more
    ),
}


def query_apart(qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, kv = qkv.split([1, 2], -3)
    return q.squeeze(-3), kv


@pytest.mark.parametrize("form", STACKED)
def test_stacked_inputs_cost_one_copy(form: str) -> None:
    qkv, starts = normal(2, 9, 3, 3, 16, dtype=FP32).requires_grad_(), offsets([9, 9])
    upstream = normal(2, 9, 3, 16, dtype=FP32)
    with Operators() as seen:
        out = STACKED[form](qkv, starts, softmax_scale=0.3, causal=True).view(upstream.shape)
        got = with_gradients(out, [qkv], [upstream])
    joins = ["cat"] if form == "fa3 heads" else ["stack", "cat"] if form.endswith(" kv") else ["stack"]
    assert seen.names == ["attention", "attention_backward", *joins]
    expected = plain(FP32, *qkv.permute(2, 0, 3, 1, 4), scale=0.3, is_causal=True).transpose(1, 2)
    assert_same(got, with_gradients(expected, [qkv], [upstream]))


def test_grouped_heads_in_one_tensor() -> None:
    qkv = normal(2, 9, 8, 16, dtype=FP32)
    expected = plain(FP32, *qkv.transpose(1, 2).split([4, 2, 2], 1), enable_gqa=True)
    assert_same(fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4), expected.transpose(1, 2))


@both
def test_deterministic_holds_for_its_call_alone(module: Any, planned: list[Any]) -> None:
    tensors, packing = packed()
    asked = [True, False]
    outs = [module.flash_attn_varlen_func(*tensors, *lengths_of(packing), deterministic=it) for it in asked]
    for out in outs:
        check_varlen(out, tensors, **packing)
    assert [keys.get("deterministic", False) for keys, _ in planned if keys.get("backward")] == asked


@both
@pytest.mark.usefixtures("compiler")
def test_one_compiled_graph_serves_every_packing(module: Any) -> None:
    def layer(q: Tensor, k: Tensor, v: Tensor, *lengths: Any) -> Any:
        return module.flash_attn_varlen_func(q, k, v, *lengths, causal=True, return_attn_probs=True)[:2]

    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for queries, keys in [
        ((5, 0, 18, 4), (7, 4, 20, 1)),
        ((3, 9), (11, 6)),
        ((1, 2, 3, 4, 30), (9, 9, 9, 9, 9)),
    ]:
        tensors, packing = packed(queries, keys)
        with torch._dynamo.config.patch(error_on_recompile=True):
            out, lse = compiled(*tensors, *lengths_of(packing))
        check_varlen(out, tensors, **packing, **CAUSAL)
        assert_same(lse, layer(*tensors, *lengths_of(packing))[1])


@pytest.mark.usefixtures("compiler")
def test_compiled_stacked_inputs() -> None:
    def layers(qkv: Tensor, starts: Tensor) -> Tensor:
        return sum(call(qkv, starts, causal=True).flatten() for call in STACKED.values())

    qkv, starts = normal(2, 9, 3, 3, 16, dtype=FP32).requires_grad_(), offsets([9, 9])
    upstream = [normal(qkv.numel() // 3, dtype=FP32)]
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    assert_same(*(with_gradients(it(qkv, starts), [qkv], upstream) for it in (compiled, layers)))


def test_refusals() -> None:
    q, k, v = (it.detach() for it in fixed())
    tensors, packing = packed()
    varlen, ones = (*tensors, *lengths_of(packing)), q.new_ones(2, 3)
    unsupported = {
        "with dropout": lambda: fa2.flash_attn_varlen_func(*varlen, 0.1, return_attn_probs=True),
        "cu_seqlens_k is None": lambda: fa3.flash_attn_varlen_func(*varlen[:4], None, 19, 19),
        "cu_seqlens_q is None": lambda: fa3.flash_attn_varlen_func(q, k, v, *[None] * 4, ints([1, 2])),
        "qv": lambda: fa3.flash_attn_func(q, k, v, qv=q),
    }
    invalid = {
        "q_descale is for a float8": lambda: fa3.flash_attn_func(q, k, v, q_descale=ones),
        "v_descale are for float8": lambda: fa3.flash_attn_func(q, k, v, v_descale=ones),
        r"k is .* \(batch, length, heads, dim\)": lambda: fa2.flash_attn_func(q, k[0], v),
        "v is a list": lambda: fa3.flash_attn_func(q, k, []),
        r"\(batch, length, 2, heads, dim\)": lambda: fa2.flash_attn_kvpacked_func(q, k[None]),
        r"\(tokens, 3, heads, dim\)": lambda: fa2.flash_attn_varlen_qkvpacked_func(q[0], ints([0, 9]), 9),
        "num_heads_q is None": lambda: fa3.flash_attn_qkvpacked_func(q),
        "num_heads_q is 2": lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=2),
        "window_size is 4": lambda: fa2.flash_attn_func(q, k, v, window_size=4),
    }
    for error, calls in ((UnsupportedError, unsupported), (InvalidInputError, invalid)):
        for message, call in calls.items():
            with pytest.raises(error, match=message):
                call()


@needs_gpu
@both
def test_half_precision_with_grouped_heads_and_a_window(module: Any) -> None:
    lengths = (700, 1, 129, 1500)
    rules, ours = (
        {"causal": True, "window_size": (127, 0)},
        {**CAUSAL, "window": (127, 0), "enable_gqa": True},
    )
    tensors, packing = packed(lengths, lengths, BF16, (8, 2), 128)
    check_varlen(
        module.flash_attn_varlen_func(*tensors, *lengths_of(packing), **rules), tensors, **packing, **ours
    )
    tensors = [it.detach().unflatten(0, (2, -1)).requires_grad_() for it in tensors]
    check_fixed(module.flash_attn_func(*tensors, **rules), tensors, **ours)
