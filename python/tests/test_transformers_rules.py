"""The masks of `transformers` reach the kernels as rules, lengths and offsets, and still act as tensors."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from support import DEVICE, FP32, assert_same, plain, small

transformers = pytest.importorskip("transformers")
from transformers import masking_utils as masking  # noqa: E402

from sdpa_tune.transformers import register  # noqa: E402
from tiny_models import NothingQuadratic, pair  # noqa: E402

PADDINGS = {
    "none": ["1" * 14] * 2,
    "right": ["11111111111000", "11110000000000"],
    "left": ["00011111111100", "00000000000000"],
    "holes": ["00111101111111", "11111111110101"],
}
PATTERNS = {
    "causal": lambda starts: masking.causal_mask_function,
    "window": lambda starts: masking.sliding_window_causal_mask_function(5),
    "chunks": lambda starts: masking.chunked_causal_mask_function(5, starts),
    "both ways": lambda starts: masking.bidirectional_mask_function,
    "window both ways": lambda starts: masking.sliding_window_bidirectional_mask_function(2),
}


@pytest.fixture(scope="module")
def config():
    return pair("llama")[0].config


def masks(config, pattern, padding="none", len_q=14, **more):
    """Ours, and that of `sdpa`."""
    real = torch.tensor([[it == "1" for it in row] for row in PADDINGS[padding]], device=DEVICE)
    given = {"batch_size": 2, "q_length": len_q, "kv_length": 14, "device": DEVICE, "config": config}
    given |= {"mask_function": PATTERNS[pattern]((real.cumsum(-1) == 0).sum(-1))}
    given |= {"attention_mask": None if padding == "none" else real, "allow_is_causal_skip": False} | more
    return [masking.AttentionMaskInterface()[it](**given) for it in (register(), "sdpa")]


def attend(tensors, mask):
    return transformers.AttentionInterface()[register()](torch.nn.Module(), *tensors, mask)[0].transpose(1, 2)


@torch.no_grad()
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_rules_hide_what_the_mask_does(config, pattern, padding, launched):
    tensors, (ours, theirs) = small(len_q=14), masks(config, pattern, padding)
    assert_same(attend(tensors, ours), plain(FP32, *tensors, theirs))
    assert (type(ours) is torch.Tensor) == ((pattern, padding) == ("chunks", "holes"))
    assert ("mask" in launched[0]) == (padding == "holes" or (padding == "left" and "both" in pattern))


@torch.no_grad()
@pytest.mark.parametrize("padding", ["none", "holes"])
@pytest.mark.parametrize("pattern", ["window", "chunks", "window both ways"])
@pytest.mark.parametrize(("first_query", "first_key"), [(0, 0), (10, 0), (3, 0), (12, 2), ("on device", 0)])
def test_queries_that_continue_a_cache(config, pattern, padding, first_query, first_key):
    counter = torch.tensor(6, device=DEVICE)
    offsets = {"q_offset": counter if first_query == "on device" else first_query, "kv_offset": first_key}
    tensors, (ours, theirs) = small(len_q=4), masks(config, pattern, padding, 4, **offsets)
    # As a static cache does before its layer attends.
    counter += 4
    assert_same(attend(tensors, ours), plain(FP32, *tensors, theirs))
    assert pattern != "window" or ours.contents.dense is None
    assert torch.equal(ours, theirs)


def test_an_overlay_is_no_rule(config):
    def even_keys(batch, head, query, key):
        return key % 2 == 0

    for join in (masking.and_masks, masking.or_masks):
        tensors = small(len_q=14)
        ours, theirs = masks(config, "causal", mask_function=join(masking.causal_mask_function, even_keys))
        assert_same(attend(tensors, ours), plain(FP32, *tensors, theirs))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "modernbert", "llama4_text"])
def test_a_padded_batch_makes_nothing_quadratic(kind, side):
    tokens, (ours, eager) = torch.randint(8, 64, (2, 17), device=DEVICE), pair(kind)
    real = torch.arange(17, device=DEVICE) >= torch.tensor([[0], [4]], device=DEVICE)
    real = real if side == "left" else real.flip(1)
    with NothingQuadratic(17):
        found = ours(tokens, attention_mask=real).last_hidden_state
    with pytest.raises(AssertionError, match="quadratic"), NothingQuadratic(17):
        eager(tokens, attention_mask=real)
    assert_same(found[real], eager(tokens, attention_mask=real).last_hidden_state[real])


def test_left_padding_keeps_second_derivatives(config):
    tensors, (ours, theirs), found = small(len_q=14), masks(config, "window", "left"), []
    for out in (attend(tensors, ours), attend(tensors, theirs)):
        (grad,) = torch.autograd.grad(out.square().sum(), tensors[0], create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), tensors[1]))
    assert_same(*found)


@pytest.mark.parametrize(
    "edit",
    [
        lambda mask: mask.__setitem__((..., 3), False),
        lambda mask: mask[..., 3].zero_(),
        lambda mask: mask.detach().data.triu_(-1),
        lambda mask: torch.logical_not(mask, out=mask),
        lambda mask: setattr(mask, "data", torch.ones_like(mask)),
    ],
)
def test_every_edit_counts(config, edit):
    tensors, both = small(len_q=14), masks(config, "window", "right")
    for mask in both:
        edit(mask)
    assert_same(attend(tensors, both[0]), plain(FP32, *tensors, both[1]))


def unpacked_by_autograd(mask):
    with saved_tensors_hooks(lambda it: it, lambda it: it):
        product = Saving.apply(torch.ones(1, requires_grad=True), mask)
    return product.grad_fn.saved_tensors[0]


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, number, mask):
        ctx.save_for_backward(mask)
        return number.clone()


@pytest.mark.parametrize(
    "read",
    [
        copy.deepcopy,
        unpacked_by_autograd,
        lambda mask: pickle.loads(pickle.dumps(mask)),
        lambda mask: torch.cat(tensors=[mask[:1], mask[1:]]),
        lambda mask: mask.to(torch.int32),
        lambda mask: torch.tensor(mask.tolist(), device=DEVICE),
    ],
)
def test_every_reader_sees_the_elements(config, read):
    ours, theirs = masks(config, "window", "right")
    assert torch.equal(read(ours), read(theirs))


def test_moving_a_mask_does_not_make_its_elements(config):
    ours, _ = masks(config, "window", "right")
    assert ours.to(DEVICE, non_blocking=True).detach() is ours
    moved = ours.to("meta")
    assert (moved.shape, moved.is_meta, moved.contents.rules.key_lengths.is_meta) == (ours.shape, True, True)
    assert ours.contents.dense is None
    assert (~moved).is_meta


def test_a_mask_that_is_made_contiguous_keeps_its_rules_and_may_be_edited_by_row(config):
    ours, theirs = (it.contiguous() for it in masks(config, "window"))
    assert ours.contents.dense is None
    for mask in (ours, theirs):
        mask[0, ..., 3] = False
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_a_checkpointed_layer_repeats_its_call_after_the_mask_is_read(kind, reentrant):
    """The first takes its mask by position, which checkpointing saves, and has dropout."""

    def read(layer, arguments, keywords):
        keywords["attention_mask"].sum()

    tokens, found = torch.randint(8, 64, (1, 12), device=DEVICE), []
    positions = torch.arange(6, device=DEVICE).repeat(1, 2)
    for is_checkpointed in (False, True):
        model = pair(kind, attn_pdrop=0.0 if reentrant else 0.3)[0].train()
        last = model.h[1].attn if kind == "gpt2" else model.layers[1].self_attn
        last.register_forward_pre_hook(read, with_kwargs=True)
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(tokens, position_ids=positions, use_cache=False).last_hidden_state.sin().sum().backward()
        found.append(model.get_input_embeddings().weight.grad)
    assert_same(*found)


def test_dropout_repeats_where_checkpointing_offloads_the_mask():
    tokens, found = torch.randint(8, 64, (1, 12), device=DEVICE), []
    given = {"position_ids": torch.arange(6, device=DEVICE).repeat(1, 2), "use_cache": False}
    for saving in (nullcontext(), saved_tensors_hooks(torch.clone, lambda it: it)):
        model = pair("gpt2", attn_pdrop=0.3)[0].train()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        with saving:
            loss = model(tokens, **given).last_hidden_state.sin().sum()
        loss.backward()
        found.append(model.get_input_embeddings().weight.grad)
    assert_same(*found)


@pytest.mark.usefixtures("compiler")
def test_checkpointed_layers_that_are_compiled_alone_take_rules(launched):
    tokens = torch.randint(8, 64, (1, 12), device=DEVICE)
    ours, eager = pair("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    for layer in ours.h:
        layer.compile(backend="eager", fullgraph=True)
    given = {"position_ids": torch.arange(6, device=DEVICE).repeat(1, 2), "use_cache": False}
    assert_same(*(it(tokens, **given).last_hidden_state for it in (ours, eager)))
    assert ["query_offsets" in it for it in launched] == [True, True]


@pytest.mark.usefixtures("compiler")
def test_compiled_code_may_read_a_mask(config):
    ours, theirs = masks(config, "window")
    assert torch.equal(torch.compile(lambda mask: ~mask, backend="eager")(ours), ~theirs)
