"""Packed batches in `transformers`: each document is attended to as if alone."""

import pytest
import torch

from support import DEVICE, FP32, assert_same, plain, small

transformers = pytest.importorskip("transformers")
from sdpa_tune.transformers import register  # noqa: E402
from tiny_models import NothingQuadratic, pair  # noqa: E402


def documents(*lengths):
    """Each alone, and all as the collator packs them."""
    alone = [torch.randint(8, 64, (1, length)) for length in lengths]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    packed = collate([{"input_ids": it[0].tolist()} for it in alone])
    del packed["labels"]
    packed = {name: it.to(DEVICE) if torch.is_tensor(it) else it for name, it in packed.items()}
    return [it.to(DEVICE) for it in alone], packed


@pytest.mark.parametrize(
    ("kind", "name", "told_by"),
    [
        ("modernbert", "ModernBertForMaskedLM", "both"),
        ("gpt_oss", "GptOssForCausalLM", "both"),
        ("qwen3", "Qwen3ForCausalLM", "both"),
        ("qwen3", "Qwen3ForCausalLM", "offsets"),
        ("qwen3", "Qwen3ForCausalLM", "positions"),
        ("gemma2", "Gemma2ForCausalLM", "positions"),
        ("llama4_text", "Llama4ForCausalLM", "both"),
    ],
)
def test_each_document_is_as_if_alone_and_nothing_is_quadratic(kind, name, told_by):
    """With windows on both sides, with sinks, with no rule but causality, with a softcap, and with chunks."""
    (alone, packed), (ours, eager) = documents(7, 1, 9), pair(kind, name)
    if told_by == "positions":
        packed = {it: packed[it] for it in ("input_ids", "position_ids")}
    # With a cache, `transformers` does not look for documents in the positions.
    with NothingQuadratic(17):
        found = ours(**packed, use_cache=told_by == "offsets").logits
    results = (found, torch.cat([eager(it).logits for it in alone], 1))
    grads = [
        torch.autograd.grad(result.sin().mean(), list(model.parameters()))
        for result, model in zip(results, (ours, eager), strict=True)
    ]
    assert_same(*results)
    assert_same(*grads)


def test_chunks_start_with_each_document_when_weights_are_asked_for():
    (alone, packed), (ours, eager) = documents(7, 1, 9), pair("llama4_text")
    expected = torch.cat([eager(it).last_hidden_state for it in alone], 1)
    assert_same(ours(**packed, output_attentions=True).last_hidden_state, expected)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
@pytest.mark.parametrize("starts", [(5, 0), (4, 2)])
def test_positions_that_restart_in_several_rows(kind, starts):
    """In the second case, documents start in the middle of a chunk."""
    tokens, (restart, first) = torch.randint(8, 64, (2, 12), device=DEVICE), starts
    positions = torch.tensor([[*range(restart), *range(first, first + 12 - restart)], [*range(12)]])
    given = {"position_ids": positions.to(DEVICE), "use_cache": False}
    assert_same(*(it(tokens, **given).last_hidden_state for it in pair(kind)))


def test_padding_beside_offsets():
    (alone, packed), (ours, eager) = documents(7, 1, 9), pair("modernbert")
    real = torch.arange(17, device=DEVICE).unsqueeze(0) < 15
    expected = torch.cat([eager(it[:, :7]).last_hidden_state for it in alone], 1)
    assert_same(ours(**packed, attention_mask=real).last_hidden_state[:, :15], expected)


def test_layers_that_keep_only_the_last_queries():
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    ours, eager = pair("gemma4_text", "Gemma4ForCausalLM", num_kv_shared_layers=2, **layers)
    alone, packed = documents(7, 4, 3)
    expected = torch.cat([eager(it).logits for it in alone], 1)[:, -5:]
    assert_same(ours(**packed, use_cache=True, logits_to_keep=5).logits, expected)


@pytest.mark.usefixtures("compiler")
def test_no_offset_is_read_on_the_host():
    """A whole graph has no place for that."""
    (_, packed), (ours, _) = documents(7, 1, 9), pair("modernbert")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same(compiled(**packed).last_hidden_state, ours(**packed).last_hidden_state)


def test_the_offsets_of_the_text_leave_images_whole():
    (_, packed), (ours, eager) = documents(7, 1, 9), pair("clip_vision_model")
    pixels = torch.randn(1, 3, *[ours.config.image_size] * 2, device=DEVICE)
    offsets = {name: packed[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    assert_same(ours(pixels, **offsets).last_hidden_state, eager(pixels).last_hidden_state)


def attend(tensors, ends_q, ends_k, **keywords):
    offsets = (torch.tensor([0, *it], dtype=torch.int32, device=DEVICE) for it in (ends_q, ends_k))
    keywords |= dict(zip(("cu_seq_lens_q", "cu_seq_lens_k"), offsets, strict=True))
    function = transformers.AttentionInterface()[register()]
    return function(torch.nn.Module(), *tensors, None, **keywords)[0].transpose(1, 2)


def blocks(*shapes):
    return torch.block_diag(*(torch.ones(it, dtype=torch.bool, device=DEVICE) for it in shapes))


@pytest.mark.parametrize("is_causal", [False, True])
def test_offsets_run_through_the_rows_and_join_a_bias(is_causal):
    """One document is empty, and the last two tokens belong to none."""
    tensors, bias, ends = small(len_q=9, len_k=9), torch.randn(1, 3, 9, 9, device=DEVICE), [4, 4, 9, 16]
    seen = torch.stack([blocks((4, 4), (5, 5)), blocks((7, 7), (2, 2))]).unsqueeze(1)
    expected = plain(FP32, *tensors, bias + seen.float().log(), is_causal=is_causal)
    assert_same(attend(tensors, ends, ends, is_causal=is_causal, position_bias=bias), expected)


def test_a_row_ends_a_document_and_tokens_past_the_last_are_zeros(launched):
    tensors, ends = small(len_q=9, len_k=9), [4, 4, 11, 16]
    seen = torch.stack([blocks((4, 4), (5, 5)), blocks((2, 2), (5, 5), (2, 2))]).unsqueeze(1)
    seen[1, :, 7:] = False
    found = attend(tensors, ends, ends, is_causal=True, max_length_q=7, max_length_k=7)
    assert_same(found, plain(FP32, *tensors, seen, is_causal=True))
    assert "mask" not in launched[0]


def test_cross_attention_heeds_only_offsets_that_are_of_its_keys():
    tensors = [it[:1] for it in small()]
    seen = blocks((4, 10), (5, 4))
    assert_same(attend(tensors, [4, 9], [10, 14], is_causal=False), plain(FP32, *tensors, seen))
    assert_same(attend(tensors, [4, 9], [4, 9], is_causal=False), plain(FP32, *tensors))
