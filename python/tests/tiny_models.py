"""Tiny models of any type in `transformers`, with random weights, and inputs for them."""

import copy
import dataclasses
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from sdpa_tune.transformers import register
from support import DEVICE

LENGTH, VOCABULARY, MAX_PARAMETERS = 12, 128, 3_000_000

# The first pattern that a setting's whole name matches gives its value. Nearly every head has 16 elements.
SIZES = {
    r".*vocab(ulary)?_size.*|hash_bucket_size|ngram_.*size.*": VOCABULARY,
    r"mamba_(n|num)_heads": 4,
    r"mamba_d_head": 16,
    r"(.*_)?(heads|n_head|nhead)": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|d_rel": 16,
    r".*(experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|selected_experts)": 2,
    r"(.*_)?shared_experts|n_groups?|topk_group|mamba_n_groups|(first_k_dense_replace|num_dense_layers)": 1,
    r".*(experts|expert_num)": 4,
    r"(.*_)?(num|n)_(.*_)?(layers?|blocks)|(en|de)coder_layers|depths?|layers": 2,
    r"sliding_window(_size)?|attention_chunk_size|keep_window_size": 5,
    r"local_attention|index_block_size|index_kpool": 4,
    r"index_topk|num_frames|frames_per_clip": 8,
    r"max_source_positions": 32,
    r"index_topk_blocks": 2,
    r".*(hidden_(size|dim)|_rank|intermediate_(size|dim)|ffn_(dim|size)|embed(ding)?s?_(dim|size)).*": 32,
    r".*(d_model|d_ff|dff|n_embd|n_inner|d_inner|d_embed|emb_dim|projection_dim|mlp_dim|lru_width)|dim": 32,
    r".*(conv_dim|_channels|num_filters|condition_dim|d_ssm|adapter_in_dim|output_dim|d_latents)": 32,
    r"(.*_)?(state_size|d_state|chunk_size)": 8,
    r"(max_position_embeddings|n_positions|max_seq_len|max_target_positions)": 128,
}
# What no pattern can tell.
ATTENTION_SECOND = {"attn_layer_period": 2, "attn_layer_offset": 1}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 100}},
    "codegen": {"n_embd": 64, "n_head": 4},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "embedding_gemma2_text": {"global_head_dim": 16},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "glm4v_text": SECTIONS,
    "glm_image_text": SECTIONS,
    "glm_ocr_text": SECTIONS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": ATTENTION_SECOND,
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "minimax_m3_vl_text": {"layer_types": None, "sparse_attention_config": {"sparse_attention_freq": [1, 0]}},
    "mobilebert": {"intra_bottleneck_size": 32},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "paddleocr_vl_text": SECTIONS,
    "qwen2_5_vl_text": SECTIONS,
    "qwen2_vl_text": SECTIONS,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
}
TOO_SLOW = ("grounding-dino", "mm-grounding-dino", "sam3_tracker_video", "slanext")


def model_types():
    """The name of a model class for each type that has one. That of `AutoModel` wins."""
    names = {}
    tables = [it for name, it in vars(modeling_auto).items() if re.fullmatch(r"MODEL_.*MAPPING_NAMES", name)]
    for table in tables:
        for kind, name in table.items():
            names.setdefault(kind, name if isinstance(name, str) else name[0])
    return dict(sorted(names.items()))


def tiny_config(kind, **changes):
    usual = transformers.CONFIG_MAPPING[kind]()
    return type(usual)(**_shrunk(usual) | changes)


def _shrunk(config):
    names = [it.name for it in dataclasses.fields(config) if it.name not in ("id2label", "label2id")]
    settings = {name: vars(config)[name] for name in names if name in vars(config)}
    layers = _kept_layers(settings)
    for name, value in settings.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value) | {"model_type": value.model_type}
        elif isinstance(value, (list, tuple)) and layers and len(value) == layers[0]:
            settings[name] = [value[index] for index in layers[1]]
        elif layers and name in ("num_hidden_layers", "num_layers", "n_layer", "n_layers"):
            settings[name] = len(layers[1])
        elif name == "rope_parameters" and value:
            settings[name] = _shrunk_rope(value)
        elif type(value) is int:
            settings[name] = _shrunk_number(name, value, settings)
        elif isinstance(value, (list, tuple)) and all(type(it) is int for it in value):
            settings[name] = [_shrunk_number(name, it, settings) for it in value]
        elif value is None and name in ("head_dim", "num_key_value_heads"):
            settings[name] = _shrunk_number(name, 16, settings)
    return settings | SETTINGS.get(config.model_type, {})


def _kept_layers(settings):
    """How many layers there are, and the first of each type."""
    types = (
        settings.get("layer_types") or settings.get("layers_block_type") or settings.get("mlp_layer_types")
    )
    if not types:
        return None
    firsts = sorted({types.index(it) for it in types})
    return len(types), firsts if len(firsts) > 1 else [0, len(types) - 1]


def _shrunk_number(name, value, settings):
    if re.fullmatch(r".*_token_(id|index)", name):
        return value if value < 8 else VOCABULARY - 1 - value % 16
    if (
        name in ("image_size", "crop_size")
        and type(settings.get("patch_size")) is int
        and "depths" not in settings
    ):
        return 4 * settings["patch_size"]
    if name == "image_size":
        return min(value, 224 if "depths" in settings else 64)
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    return size if value > 1 and "head" in name else min(size, value)


def _shrunk_rope(rope):
    rope = {name: _shrunk_rope(it) if isinstance(it, dict) else it for name, it in rope.items()}
    return rope | {"mrope_section": [2, 3, 3]} if "mrope_section" in rope else rope


def pair(kind, model_class=None, **changes):
    """The same model on our back end and on eager attention."""
    model_class = getattr(transformers, model_class or model_types()[kind])
    config = tiny_config(kind, **changes)
    return [build(model_class, config, name).to(DEVICE) for name in (register(), "eager")]


def build(model_class, config, implementation):
    """Stops a model that turns out large before it has touched much memory."""
    count = 0

    def count_parameter(module, name, parameter):
        nonlocal count
        count += parameter.numel()
        if count > MAX_PARAMETERS:
            raise MemoryError(f"too large at {type(module).__name__}.{name} {tuple(parameter.shape)}")

    config = copy.deepcopy(config)
    config._attn_implementation, config._experts_implementation = implementation, "eager"
    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        model = model_class(config)
    # The usual weights are so small, and some gates so shut, that attention would hardly show.
    with torch.no_grad():
        for it in model.parameters():
            if it.is_floating_point() and it.numel():
                it.add_(torch.randn_like(it), alpha=it[0].numel() ** -0.5 if it.dim() > 1 else 0.2)
    return model.float().eval()


class NothingQuadratic(torch.overrides.TorchFunctionMode):
    """Fails if a plain tensor is made with two axes of this length."""

    def __init__(self, length):
        super().__init__()
        self.length = length

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert type(result) is not torch.Tensor or result.shape.count(self.length) < 2, f"quadratic: {func}"
        return result


def inputs_of(model, padded):
    """What the model's signature asks for, and which tokens are real."""
    asks, config = inspect.signature(model.forward).parameters, model.config
    generator = torch.Generator().manual_seed(1)
    positions = torch.arange(LENGTH)
    real = torch.stack([positions >= 3, positions < LENGTH - 4]) | (not padded)
    given = {}

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def setting(*names, otherwise):
        configs = (getattr(config, "vision_config", config), getattr(config, "encoder_config", config))
        found = (getattr(it, name, None) for it in configs for name in names)
        return next((it for it in found if it is not None), otherwise)

    main = model.main_input_name
    if "input_ids" in asks and (main == "input_ids" or "pixel_values" in asks):
        given |= {"input_ids": torch.randint(8, 64, (2, LENGTH), generator=generator), "attention_mask": real}
        # Some models pool at this token, or else at the first, which is padding.
        if type(last := getattr(config.get_text_config(), "eos_token_id", None)) is int:
            given["input_ids"][:, 7] = last
    if "grid_thw" in asks and "input_ids" not in given:
        patch = setting("in_channels", otherwise=3) * setting("temporal_patch_size", otherwise=1)
        given[next(iter(asks))] = normal(40, patch * config.patch_size**2)
        given["grid_thw"] = torch.tensor([[1, 4, 4], [1, 4, 6]])
    elif "pixel_values" in asks and (not given or "return_loss" in asks):
        size = setting("image_size", otherwise=64)
        size = (size, size) if isinstance(size, int) else size
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        given["pixel_values"] = normal(2, *frames, setting("num_channels", otherwise=3), *size)
    elif "input_values" in asks and not given:
        given |= {"input_values": normal(2, 400 * LENGTH), "attention_mask": real.repeat_interleave(400, 1)}
    elif "input_features" in asks and not given:
        bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", otherwise=80)
        if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
            given["input_features"] = normal(2, bins, 2 * config.max_source_positions)
        else:
            given["input_features"] = normal(2, 8 * LENGTH, bins)
            given["attention_mask"] = real.repeat_interleave(8, 1)
    elif "pixel_values_videos" in asks and not given:
        size = setting("image_size", "crop_size", otherwise=64)
        given["pixel_values_videos"] = normal(2, setting("num_frames", otherwise=2), 3, size, size)
    if "bbox" in asks:
        given["bbox"] = torch.randint(9, (2, LENGTH, 4), generator=generator).cumsum(-1)
    if "decoder_input_ids" in asks:
        given["decoder_input_ids"] = torch.randint(8, 64, (2, LENGTH), generator=generator)
        given["decoder_attention_mask"] = real
    given = {name: it.long() if it.dtype == torch.bool else it for name, it in given.items() if name in asks}
    return {name: it.to(model.device) for name, it in given.items()}, real.to(model.device)
