"""`invariant()`: the same bits however a sequence is served."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from sdpa_tune import UnsupportedError, flash_attn, flash_attn_3
from sdpa_tune.torch import (
    _devices,
    _planning,
    attention,
    attention_with_cache,
    flex_attention,
    invariant,
    make_schedule,
    patch,
    scaled_dot_product_attention,
)
from support import BF16, DEVICE, FP32, assert_near, normal, plain

LENGTH, PAGE = 1200, 16
CAUSAL = {"is_causal": True, "enable_gqa": True}


@pytest.fixture
def sequence():
    """Q, K and V, each as (1, heads, length, dim)."""
    return [normal(1, heads, LENGTH, 64, dtype=BF16) for heads in (2, 1, 1)]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def last_rows(q, k, v, count=3):
    return attention(q[:, :, -count:], k, v, causal_corner="bottom_right", return_lse=True, **CAUSAL)


def test_training_chunks_packing_and_pages_give_the_same_bits(sequence):
    q, k, v = sequence
    rows_q, rows_k, rows_v = (it[0].transpose(0, 1) for it in sequence)
    pages = [it.reshape(-1, PAGE, 1, 64).flip(0) for it in (rows_k, rows_v)]
    table = ints(*reversed(range(LENGTH // PAGE))).expand(2, -1)
    steps, lengths = rows_q[[-1, 699], None], ints(LENGTH, 700)
    with invariant():
        whole, lse = attention(q.clone().requires_grad_(), k, v, return_lse=True, **CAUSAL)
        chunk, chunk_lse = last_rows(q, k, v)
        offsets = ints(0, 9, 9 + 600)
        tensors = (torch.cat([it[-9:], it[:600]]) for it in (rows_q, rows_k, rows_v))
        packed = flash_attn.flash_attn_varlen_func(*tensors, offsets, offsets, 600, 600, causal=True)
        paged = flash_attn_3.flash_attn_with_kvcache(steps, *pages, cache_seqlens=lengths, page_table=table)
        schedule = make_schedule(lengths, 2, 1)
        scheduled = attention_with_cache(steps, *pages, lengths, page_table=table, schedule=schedule)
    assert_near(whole, plain(torch.float64, q, k, v, **CAUSAL), plain(BF16, q, k, v, **CAUSAL))
    assert torch.equal(chunk, whole[:, :, -3:])
    assert torch.equal(chunk_lse, lse[:, :, -3:])
    whole = whole[0].transpose(0, 1)
    assert torch.equal(packed[9:], whole[:600])
    assert torch.equal(paged[:, 0], whole[[-1, 699]])
    assert torch.equal(scheduled, paged)


@pytest.mark.parametrize("way", ["ours", "patched", "narrowed", "compiled"])
def test_a_call_that_has_already_run_follows_the_switch(sequence, way):
    q, k, v = sequence
    q = q[:, :, -3:].contiguous()
    call = F.scaled_dot_product_attention if way in ("patched", "narrowed") else scaled_dot_product_attention
    call = torch.compile(call, backend="aot_eager", fullgraph=True) if way == "compiled" else call
    with invariant():
        wanted = attention(q, k, v, enable_gqa=True)
    with patch():
        before = [call(q, k, v, enable_gqa=True) for _ in range(2)][-1]
        back_ends = [torch.nn.attention.SDPBackend.MATH, torch.nn.attention.SDPBackend.FLASH_ATTENTION]
        with invariant(), torch.nn.attention.sdpa_kernel(back_ends[: 1 if way == "narrowed" else 2]):
            inside = call(q, k, v, enable_gqa=True)
        after = call(q, k, v, enable_gqa=True)
    assert torch.equal(inside, wanted)
    assert torch.equal(after, before)
    assert not torch.equal(before, wanted)


def test_backward_is_deterministic_even_after_the_block_has_ended(sequence, monkeypatch):
    calls = []
    runs = _planning._runs
    monkeypatch.setattr(_planning, "_runs", lambda keys, *others: calls.append(keys) or runs(keys, *others))
    q, k, v = (it[:, :, :200].clone().requires_grad_() for it in sequence)
    with invariant():
        out = attention(q, k, v, **CAUSAL)
    out.backward(torch.ones_like(out))
    assert calls[-1]["backward"]
    assert calls[-1]["invariant"]


def test_blocks_of_two_threads_may_end_in_any_order():
    q, first, second = normal(1, 2, 8, 64, dtype=FP32), invariant(), invariant()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    with pytest.raises(UnsupportedError, match="invariant"):
        attention(q, q, q)
    second.__exit__(None, None, None)
    attention(q, q, q)


def test_a_block_inside_a_compiled_function_counts(sequence):
    q, k, v = sequence[0][:, :1, -3:], *sequence[1:]

    def attend():
        with invariant():
            return F.scaled_dot_product_attention(q, k, v)

    with patch():
        assert torch.equal(torch.compile(attend, backend="aot_eager")(), attend())


def test_a_graph_that_left_its_call_to_pytorch_is_compiled_again(monkeypatch):
    monkeypatch.delenv("SDPA_TUNE_STRICT")
    q = normal(1, 2, 8, 64, dtype=torch.float64)
    with patch():
        compiled = torch.compile(lambda: F.scaled_dot_product_attention(q, q, q), backend="aot_eager")
        compiled()
        with invariant(), pytest.raises(Exception, match="cannot be invariant"):
            compiled()


def test_key_lengths_of_a_nested_batch(sequence):
    q, k, v = (it[:, :1, :150].expand(2, 2, -1, -1, -1).clone().transpose(0, 1) for it in sequence)
    with invariant():
        nested = attention(q, k, v, key_lengths=ints(99).expand(2, 2))
        assert torch.equal(nested[1, 1], attention(q[1, 1], k[1, 1, :, :99], v[1, 1, :, :99]))


def test_transformers_generates_with_no_mask_tensor_and_refuses_a_cache_that_slides():
    transformers = pytest.importorskip("transformers", minversion="5.4")
    from sdpa_tune.transformers import register

    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(
        vocab_size=50, num_hidden_layers=1, sliding_window=12, attn_implementation=register(), **sizes
    )
    model, prompt = transformers.MistralForCausalLM(config).to(DEVICE, BF16), ints(*range(3, 13)).long()[None]
    steps = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": 5, "max_new_tokens": 5}
    with invariant():
        assert model.generate(prompt, past_key_values=transformers.DynamicCache(), **steps).shape == (1, 15)
        with pytest.raises(UnsupportedError, match="DynamicCache"):
            model.generate(prompt, **steps)
        model.config.sliding_window = None
        steps |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        static, dynamic = (
            model.generate(prompt, cache_implementation=it, **steps) for it in ("static", None)
        )
    assert torch.equal(torch.stack(static.logits), torch.stack(dynamic.logits))


REFUSED = {
    "fp32": lambda q: attention(*[q.to(FP32)] * 3),
    "mask tensor": lambda q: scaled_dot_product_attention(q, q, q, q[..., :8] > 0),
    "dropout": lambda q: attention(q, q, q, dropout_p=0.1),
    "float64": lambda q: scaled_dot_product_attention(*[q.double()] * 3),
    "function": lambda q: flex_attention(q, q, q, lambda score, *_: 2 * score),
    "forward-mode": lambda q: torch.func.jvp(lambda it: attention(it, q, q), (q,), (q,)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_it_cannot_cover_is_an_error(cause, monkeypatch):
    monkeypatch.delenv("SDPA_TUNE_STRICT")
    with invariant(), pytest.raises(UnsupportedError, match=f"invariant.*{cause}"):
        REFUSED[cause](normal(1, 2, 8, 64, dtype=BF16))


def test_the_environment_turns_it_on():
    program = (
        "import torch, sdpa_tune.torch as ours\n"
        "ours.scaled_dot_product_attention(*[torch.zeros(1, 1, 1, 8, dtype=torch.float64)] * 3)"
    )
    variables = os.environ | {"SDPA_TUNE_INVARIANT": "1", "SDPA_TUNE_STRICT": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert "cannot be invariant" in done.stderr


def test_an_eager_program_does_not_import_the_compiler():
    program = (
        "import sys, sdpa_tune.torch as ours\nwith ours.invariant():\n print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_compilers_disk_cache_tells_each_setting_apart_in_every_thread():
    def tag():
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(lambda: torch.compiler.config.cache_key_tag).result()
        assert torch.compiler.config.cache_key_tag == elsewhere
        return elsewhere

    tags = [tag()]
    with patch() as patched:
        tags.append(tag())
        with invariant():
            tags.append(tag())
            patched.undo()
            tags.append(tag())
    assert len(set(tags)) == 4
    assert tag() == tags[0]


def test_a_programs_own_cache_tag_is_kept():
    program = (
        "import torch, sdpa_tune.torch as ours\n"
        "config = torch.compiler.config\n"
        "for _ in range(2):\n"
        "    with ours.invariant(): print(config.cache_key_tag)\n"
        "    print(config.cache_key_tag)\n"
        "    config.cache_key_tag = 'b'"
    )
    variables = os.environ | {"TORCH_COMPILE_CACHE_KEY_TAG": "a"}
    tags = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).split()
    assert tags == ["a+invariant", "a", "b+invariant", "b"]


def test_the_environment_reaches_the_runtime_that_rust_and_c_use(monkeypatch):
    monkeypatch.setenv("SDPA_TUNE_INVARIANT", "1")
    monkeypatch.setattr(_devices, "_runtimes", {})
    with pytest.raises(UnsupportedError, match=r"SDPA_TUNE_INVARIANT.*no fp32"):
        attention(*[normal(1, 3, 11, 64, dtype=FP32)] * 3)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/invariance.md").read_text()
    names = {}
    exec(page.split("```python")[1].split("```")[0].replace('"cuda"', repr(str(DEVICE))), names)
    assert torch.equal(names["step"], names["whole"][:, -1:])
