"""The back end for `transformers`, beside each model's own eager attention."""

import copy
import io
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune import UnsupportedError
from sdpa_tune.torch import stats
from support import BF16, DEVICE, FP32, assert_same, plain, small

transformers = pytest.importorskip("transformers")
from sdpa_tune.transformers import _masks, register  # noqa: E402
from tiny_models import build, model_types, pair, tiny_config  # noqa: E402

DECODER = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": DECODER,
    # A window in every other layer, and a softcap.
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    # Sinks. It refuses any back end with "sdpa" in its name.
    "gpt_oss": DECODER
    | {
        "sliding_window": 5,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "experts_implementation": "eager",
    },
}
ENCODER = {key: value for key, value in DECODER.items() if key not in ("head_dim", "num_key_value_heads")}
OTHERS: dict[str, dict[str, Any]] = {
    "bloom": {"vocab_size": 64, "hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "splinter": ENCODER,
    "olmoe": ENCODER
    | {"sliding_window": 5, "num_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
}


def models(kind: str, maker: Any = transformers.AutoModelForCausalLM) -> list[Any]:
    config = transformers.AutoConfig.for_model(kind, **(CONFIGS | OTHERS)[kind])
    ours, eager = (
        maker.from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE)
        for name in (register(), "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return [ours, eager]


def batch(padding: int) -> tuple[Tensor, Tensor]:
    real = torch.arange(12, device=DEVICE) >= torch.tensor([[0], [padding]], device=DEVICE)
    return torch.randint(2, 64, (2, 12), device=DEVICE) * real, real


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", CONFIGS)
def test_training(kind: str, padding: int, planned: list[Any]) -> None:
    (tokens, real), found = batch(padding), []
    for model in models(kind):
        logits = model(tokens, attention_mask=real).logits[real]
        found.append((logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))))
    assert_same(*found)
    assert stats().served == 2
    assert {(call["heads_k"], call["heads_v"]) for call, _ in planned} == {(2, 2)}
    if (kind, padding) == ("llama", 0):
        assert {(call["causal"], call.get("mask")) for call, _ in planned} == {("top-left", None)}


@pytest.mark.parametrize(("cache", "padding"), [("dynamic", 0), ("dynamic", 4), ("static", 0), ("static", 4)])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generation(kind: str, cache: str, padding: int) -> None:
    tokens, real = batch(padding)
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "disable_compile": True,
    }
    runs = [
        it.eval().generate(tokens, attention_mask=real, cache_implementation=cache, **options)
        for it in models(kind)
    ]
    assert_same(runs[0].logits, runs[1].logits)
    assert stats().served == 6


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gpt2"])
def test_the_weights_lie_on_the_path_to_the_loss(kind, checkpointed):
    """The last does not tell its layers that they are asked for."""
    (tokens, _), found = batch(0), []
    for model in pair(kind, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0):
        if checkpointed:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
        output = model(tokens, output_attentions=True, use_cache=False)
        assert len(output.attentions) == 2
        for weights in output.attentions:
            weights.retain_grad()
        output.last_hidden_state.sin().sum().backward()
        wanted = [*output.attentions, model.get_input_embeddings().weight]
        found.append((output.attentions, [it.grad / it.grad.abs().max() for it in wanted]))
    assert_same(*found)


def test_weights_are_not_computed_once_no_longer_asked_for(planned):
    (tokens, _), (ours, _) = batch(0), pair("gpt2")
    ours(tokens, output_attentions=True)
    ours(tokens)
    assert [call.get("weights") for call, _ in planned] == ["per-head", None]


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_weights_softcaps_and_sinks_where_the_kernels_do_not_serve(kind):
    for padding in (0, 4):
        # On the right, as eager attention turns a row of float64's lowest number into NaN.
        (tokens, real), found = (it.flip(1) for it in batch(padding)), []
        for model in models(kind):
            output = model.double()(tokens, attention_mask=real, output_attentions=True)
            grads = torch.autograd.grad(output.logits[real].square().mean(), list(model.parameters()))
            found.append((output.logits[real], [it.transpose(1, 2)[real] for it in output.attentions], grads))
        assert_same(*found)
    assert (stats().served, stats().handed_over) == (0, {"a tensor is float64": 4})


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("kind", "padding"), [("llama", 0), ("llama", 4), ("gemma2", 4)])
def test_a_compiled_model(kind, padding):
    (tokens, real), (ours, eager) = batch(padding), models(kind)
    mask = real if padding else None
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same(
        *(model(tokens, attention_mask=mask, use_cache=False).logits[real] for model in (compiled, eager))
    )
    assert stats().served == 2


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("asked", ["attentions", "hidden_states"])
def test_a_model_that_collects_outputs_in_one_graph(asked):
    (tokens, _), (ours, eager) = batch(0), pair("gpt2")
    options = {f"output_{asked}": True, "use_cache": False}
    # The first call installs the hooks, which cannot be compiled.
    ours(tokens, **options)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same(*(model(tokens, **options)[asked] for model in (compiled, eager)))


@pytest.mark.usefixtures("compiler")
def test_weights_of_layers_that_are_compiled_alone():
    (tokens, _), (ours, eager) = batch(0), pair("gpt2")
    for block in ours.h:
        block.compile(backend="eager")
    assert_same(*(it(tokens, output_attentions=True, use_cache=False).attentions for it in (ours, eager)))


@pytest.mark.usefixtures("compiler")
def test_other_hooks_leave_a_compiled_layer_whole():
    def unchanged(*arguments):
        return None

    (tokens, _), (ours, eager) = batch(0), pair("gpt2")
    for block in ours.h:
        block.attn.register_forward_hook(unchanged)
        block.attn.register_forward_hook(partial(unchanged, 0))
        block.compile(backend="eager", fullgraph=True)
    assert_same(*(it(tokens, use_cache=False).last_hidden_state for it in (ours, eager)))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_checkpointed_passes_with_and_without_weights_share_a_backward(kind):
    (tokens, _), found = batch(0), []
    for model in pair(kind, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        outputs = [model(tokens, output_attentions=it, use_cache=False) for it in (False, True, False)]
        sum(it.last_hidden_state.sin().mean() for it in outputs).backward()
        found.append(model.get_input_embeddings().weight.grad)
    assert_same(*found)


@pytest.mark.filterwarnings("ignore:.*never calls")
@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", ["bloom", "splinter"])
def test_a_model_that_is_not_written_for_sdpa(kind: str, padding: int) -> None:
    """The first adds the mask to its own scores. The second does not say that it is not causal."""
    (tokens, real), (ours, eager) = batch(padding), models(kind, transformers.AutoModel)
    assert_same(*(it.eval()(tokens, attention_mask=real).last_hidden_state[real] for it in (ours, eager)))


def test_a_window_in_the_config_alone_is_no_rule() -> None:
    tokens, _ = batch(0)
    assert_same(*(model(tokens).logits for model in models("olmoe")))


def call(*tensors: Tensor | None, **keywords: Any) -> Any:
    layer = torch.nn.Module()
    return transformers.AttentionInterface()[register()](layer, *tensors, **keywords)[0].transpose(1, 2)


def test_a_position_bias_joins_the_mask() -> None:
    tensors, bias, seen = (
        small(),
        torch.randn(1, 3, 9, 14, device=DEVICE),
        torch.rand(2, 1, 9, 14, device=DEVICE) < 0.7,
    )
    for mask in (seen, seen.float().log()):
        assert_same(
            call(*tensors, mask, position_bias=bias), plain(FP32, *tensors, bias + seen.float().log())
        )
    assert_same(call(*tensors, None, position_bias=bias), plain(FP32, *tensors, bias, is_causal=True))


def test_a_mask_of_another_precision():
    tensors, bias = small(), torch.randn(2, 1, 9, 14, device=DEVICE).to(BF16)
    assert_same(call(*tensors, bias), plain(FP32, *tensors, bias))


def on_mask(layer, hook):
    layer.register_forward_pre_hook(lambda _, __, given: hook(given["attention_mask"]), with_kwargs=True)


def test_a_hook_that_edits_the_mask_unseen_by_pytorch():
    def hide_a_key(mask):
        mask.data[..., 6:, 5] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min

    (tokens, real), both = batch(4), models("llama")
    before = both[0](tokens, attention_mask=real).logits[real]
    for model in both:
        on_mask(model.model.layers[1].self_attn, hide_a_key)
    ours, eager = (model(tokens, attention_mask=real).logits[real] for model in both)
    assert_same(ours, eager)
    assert not torch.allclose(ours, before, atol=1e-2)


def test_a_mask_can_be_saved_and_loaded():
    (tokens, real), (ours, _), masks, file = batch(4), models("llama"), [], io.BytesIO()
    on_mask(ours.model.layers[1].self_attn, masks.append)
    ours(tokens, attention_mask=real)
    torch.save(masks[0], file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), masks[0])


def gemma4():
    """Its last layers take the keys of earlier ones, and need only the queries whose logits are kept."""
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    return pair("gemma4_text", "Gemma4ForCausalLM", num_kv_shared_layers=2, sliding_window=64, **layers)


def test_layers_that_keep_only_the_last_queries():
    tokens, _ = batch(0)
    assert_same(*(model(tokens, logits_to_keep=4).logits for model in gemma4()))


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}])
def test_generation_with_shared_keys(options):
    tokens = torch.arange(8, 16, device=DEVICE).repeat(1, 2)[:, :12]
    options = options | {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    assert_same(*(model.generate(tokens, max_new_tokens=4, **options).logits for model in gemma4()))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("doge", {}), ("umt5", {}), ("llama", {"is_causal": False}), ("bert", {"is_decoder": True})],
)
def test_a_missing_mask_is_not_guessed_at(kind, changes):
    """The first works on its mask, and the decoder of the second has not always said that it is causal."""
    tokens, _ = batch(0)
    more = {"decoder_input_ids": tokens} if kind == "umt5" else {}
    assert_same(*(model(tokens, **more).last_hidden_state for model in pair(kind, **changes)))


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "phi3", "olmo2", "gemma"])
def test_an_unpadded_decoder_needs_no_mask(kind, planned):
    pair(kind)[0](batch(0)[0])
    assert {(call["causal"], call.get("mask")) for call, _ in planned} == {("top-left", None)}


@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text"])
def test_a_model_that_selects_keys(kind):
    tokens, real = batch(3)
    both = pair(kind)
    assert both[0].layers[0].self_attn.indexer is not None
    assert_same(*(model(tokens, attention_mask=real).last_hidden_state[real] for model in both))
    assert stats().served == 2


def test_selected_keys_by_groups_of_heads_and_with_padding():
    tensors, indices = small(), torch.randint(-1, 14, (2, 3, 9, 4), device=DEVICE)
    seen = (indices.unsqueeze(-1) == torch.arange(14, device=DEVICE)).any(-2)
    assert_same(call(*tensors, None, is_causal=False, indices=indices), plain(FP32, *tensors, seen))


def test_blocks_of_an_unknown_size_are_not_ignored():
    with pytest.raises(UnsupportedError, match="Module passes `block_indices`.*load it with"):
        call(*small(), None, block_indices=torch.zeros(2, 1, 9, 1, device=DEVICE))


@pytest.mark.parametrize(("kind", "name"), [("sam", "SamModel"), ("gpt_neo", "GPTNeoModel")])
def test_a_model_that_cannot_take_a_back_end_is_refused(kind, name):
    remedy = "sdpa" if kind == "sam" else "eager"
    with pytest.raises(UnsupportedError, match=f'^{name} .*attn_implementation="{remedy}"'):
        pair(kind)


def test_a_model_that_never_calls_us_says_so_once():
    with pytest.warns(UserWarning, match="BloomForCausalLM never calls an attention back end") as said:
        models("bloom")
    assert sum("never calls" in str(it.message) for it in said) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*never calls")
        models("llama")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("sam", "sdpa"), ("gpt_neo", "eager"), ("bloom", "eager"), ("minimax_m3_vl_text", "sdpa")],
)
def test_models_on_other_back_ends_are_left_alone(kind, name):
    """Each of these is refused, warned of or changed on ours, and that has happened before it is built."""
    with warnings.catch_warnings(), suppress(UnsupportedError):
        warnings.simplefilter("ignore")
        pair(kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*never calls")
        model = build(getattr(transformers, model_types()[kind]), tiny_config(kind), name)
    assert {it.config._attn_implementation for it in model.modules() if hasattr(it, "config")} == {name}


def test_a_mask_is_made_from_positions_as_before_transformers_5_4(monkeypatch):
    monkeypatch.setattr(_masks, "sdpa_mask", lambda **given: given.get("allow_is_causal_skip", True))
    make = partial(_masks.make_mask, config=models("llama")[0].config, batch_size=2, kv_length=12)
    assert [make(cache_position=torch.arange(it)) for it in (12, 5, 1)] == [True, False, True]
