"""The back end for `transformers`, beside each model's own eager attention."""

import copy
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune import UnsupportedError
from sdpa_tune.torch import stats
from support import DEVICE, FP32, assert_same, plain, small

transformers = pytest.importorskip("transformers")
from sdpa_tune.transformers import register  # noqa: E402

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
    assert {problem.heads_kv for problem, _ in planned} == {(2, 2)}
    assert all(problem.mask_prepared == (problem.mask_dtype is not None) for problem, _ in planned)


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


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_weights_on_request(kind: str) -> None:
    tokens, _ = batch(0)
    assert_same(*(model(tokens, output_attentions=True).attentions for model in models(kind)))


@pytest.mark.usefixtures("compiler")
def test_a_compiled_model() -> None:
    (tokens, real), (ours, eager) = batch(4), models("llama")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same(
        *(model(tokens, attention_mask=real, use_cache=False).logits[real] for model in (compiled, eager))
    )
    assert stats().served == 2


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


def test_a_mask_that_a_model_changes_is_read_again() -> None:
    (tokens, real), (ours, _) = batch(4), models("llama")
    seen: list[Tensor] = []
    layer = ours.model.layers[0].self_attn
    layer.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["attention_mask"]), with_kwargs=True
    )
    ours(tokens, attention_mask=real)
    tensors, mask = small(len_q=12, len_k=12), seen[0].logical_not_()
    assert_same(call(*tensors, mask), plain(FP32, *tensors, mask))


def test_a_selection_of_keys_is_not_ignored() -> None:
    with pytest.raises(UnsupportedError, match="passes `indices`"):
        call(*small(), None, indices=torch.zeros(1))
