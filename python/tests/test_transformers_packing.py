"""Packed batches in `transformers`: each document is attended to as if alone."""

import pytest
import torch

from support import DEVICE, FP32, assert_same, plain, small

transformers = pytest.importorskip("transformers")
from sdpa_tune.transformers import register  # noqa: E402
from tiny_models import pair  # noqa: E402


def documents(*lengths):
    """Each alone, and all as the collator packs them."""
    alone = [torch.randint(8, 64, (1, length)) for length in lengths]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    packed = collate([{"input_ids": it[0].tolist()} for it in alone])
    del packed["labels"]
    packed = {name: it.to(DEVICE) if torch.is_tensor(it) else it for name, it in packed.items()}
    return [it.to(DEVICE) for it in alone], packed


@pytest.mark.parametrize("kind", ["modernbert", "gpt_oss", "qwen3", "gemma2"])
def test_documents_do_not_see_each_other(kind):
    """With windows on both sides, with sinks, with no mask, and with a softcap."""
    (alone, packed), (ours, eager) = documents(7, 1, 9), pair(kind)
    results = (
        ours(**packed, use_cache=True).last_hidden_state,
        torch.cat([eager(it).last_hidden_state for it in alone], 1),
    )
    grads = [
        torch.autograd.grad(result.sin().mean(), model.get_input_embeddings().weight)
        for result, model in zip(results, (ours, eager), strict=True)
    ]
    assert_same(*results)
    assert_same(*grads)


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


def test_cross_attention_heeds_only_offsets_that_are_of_its_keys():
    tensors = [it[:1] for it in small()]
    seen = blocks((4, 10), (5, 4))
    assert_same(attend(tensors, [4, 9], [10, 14], is_causal=False), plain(FP32, *tensors, seen))
    assert_same(attend(tensors, [4, 9], [4, 9], is_causal=False), plain(FP32, *tensors))
