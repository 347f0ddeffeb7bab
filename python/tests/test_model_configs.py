"""`--model` reads configs as transformers writes them, and its bundle serves that model."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForCausalLM

import sdpa_tune.transformers
from sdpa_tune.torch import _calls, _devices, stats
from support import DEVICE

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "intermediate_size": 8}
TEXT = SIZES | {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"sliding_window": 5}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 1}
LATENT = {
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "kv_lora_rank": 32,
    "q_lora_rank": 8,
}
IMAGES = SIZES | {"image_size": 32, "patch_size": 8}
TWO_SIDES = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 3, "encoder_attention_heads": 4}
TWO_SIDES |= {"decoder_attention_heads": 2, "vocab_size": 16, "pad_token_id": 0}

FAMILIES = {
    **dict.fromkeys(
        ["llama", "gemma", "phi", "olmo2", "granite", "cohere", "stablelm", "glm4", "qwen3"], GROUPED
    ),
    **dict.fromkeys(
        ["mistral", "mixtral", "phi3", "starcoder2", "gemma2", "cohere2", "olmo3", "exaone4"], WINDOWED
    ),
    **dict.fromkeys(["gpt2", "gpt_neox", "opt", "gpt_bigcode", "bert", "roberta", "electra"], TEXT),
    **dict.fromkeys(["vit", "dinov2", "deit", "clip_vision_model"], IMAGES),
    "qwen2": WINDOWED | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 2},
    "gemma3_text": WINDOWED | {"num_hidden_layers": 7},
    "gpt_oss": WINDOWED | {"num_local_experts": 4},
    "deepseek_v3": TEXT | LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 4},
    "modernbert": TEXT | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "bart": TWO_SIDES,
}


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "sdpa_tune", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def understood(folder: Path) -> list[dict]:
    return json.loads(command("explain", "--gpu", "sm_90", "--json", "--train", "--model", folder))["layers"]


def seen_in_a_run(config) -> Counter:
    """The heads, head dims, causality, window, softcap and sinks of each call."""
    calls: Counter = Counter()

    def spy(
        module, query, key, value, attention_mask, softcap=None, s_aux=None, sliding_window=None, **others
    ):
        is_causal = module.is_causal if others.get("is_causal") is None else others["is_causal"]
        # An encoder passes the window as FlashAttention counts it.
        window = sliding_window and sliding_window - (not is_causal)
        sizes = (query.shape[1], key.shape[1], query.shape[3], value.shape[3])
        calls[(*sizes, is_causal, window, softcap, s_aux is not None)] += 1
        return query.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None

    AttentionInterface.register("spy", spy)
    model = AutoModel.from_config(config, attn_implementation="spy").eval()
    inputs = {"input_ids": torch.ones(1, 9, dtype=torch.long), "pixel_values": torch.zeros(1, 3, 32, 32)}
    with torch.no_grad():
        model(inputs[model.main_input_name])
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_are_those_that_the_model_runs(family: str, tmp_path: Path) -> None:
    config = AutoConfig.for_model(family, **FAMILIES[family])
    config.save_pretrained(tmp_path)
    expected: Counter = Counter()
    for it in understood(tmp_path):
        window = None if it["reach"] == "full" else it["reach"]["window"]
        sizes = (it["heads"], it["heads_kv"], it["head_dim"], it["head_dim_v"])
        expected[(*sizes, it["role"] == "causal", window, it["softcap"], it["sinks"])] += it["count"]
    assert expected == seen_in_a_run(config)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama4", [(12, 40, 8, 128, "full"), (36, 40, 8, 128, {"chunk": 8192})]),
        ("qwen3_next", [(12, 16, 2, 256, "full")]),
        ("qwen2_5_vl", [(80, 64, 8, 128, "full")]),
        ("gemma3", [(4, 8, 4, 256, "full"), (22, 8, 4, 256, {"window": 4096}), (12, 12, 12, 64, "full")]),
        ("clip", [(12, 8, 8, 64, "full"), (12, 12, 12, 64, "full")]),
        ("falcon", [(32, 71, 1, 64, "full")]),
        ("bloom", [(2, 8, 8, 8, "full")]),
        ("distilbert", [(6, 12, 12, 64, "full")]),
        ("t5", [(6, 8, 8, 64, "full")] * 3),
        ("whisper", [(4, 6, 6, 64, "full")] * 3),
    ],
)
def test_a_default_config_has_its_published_sizes(family: str, expected: list, tmp_path: Path) -> None:
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    layers = understood(tmp_path)
    assert [
        (it["count"], it["heads"], it["heads_kv"], it["head_dim"], it["reach"]) for it in layers
    ] == expected


def test_the_bundle_of_a_config_serves_generation_with_no_miss(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    config = AutoConfig.for_model("mistral", **WINDOWED | {"num_hidden_layers": 1, "dtype": "bfloat16"})
    config.save_pretrained(tmp_path)
    command("bundle", "--gpu", "sm_90", "--model", tmp_path, "--out", bundle := tmp_path / "model.bundle")
    monkeypatch.setenv("SDPA_TUNE_BUNDLE", str(bundle))
    monkeypatch.setenv("SDPA_TUNE_ON_MISS", "fail")
    for module, name in [(_devices, "_runtimes"), (_calls, "_planned"), (_calls, "_recent")]:
        monkeypatch.setattr(module, name, {})
    model = AutoModelForCausalLM.from_config(config, attn_implementation=sdpa_tune.transformers.register())
    model = model.to(DEVICE).eval()
    stats(reset=True)
    tokens = torch.randint(3, 16, (2, 9), device=DEVICE)
    padded = torch.arange(9, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)
    for mask in (torch.ones_like(padded), padded):
        model.generate(
            tokens, attention_mask=mask.long(), min_new_tokens=3, max_new_tokens=3, do_sample=False
        )
    counts = stats()
    assert (counts.served, counts.handed_over, counts.fallbacks) == (6, {}, 0)
