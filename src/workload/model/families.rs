//! What the keys of a config mean in each family of models. Any other family is refused, as one key that is not
//! known here might change its attention.

use serde_json::Value;

use super::{
    config::Config,
    layers::{Keys, Layers, Reach, Role},
};
use crate::error::{Result, ensure};

const HEADS: &[&str] = &["num_attention_heads", "n_head", "n_heads", "num_heads"];
const HIDDEN: &[&str] = &["hidden_size", "n_embd", "n_embed", "dim", "d_model"];
const LAYERS: &[&str] = &["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
const POSITIONS: &[&str] = &["max_position_embeddings", "n_positions"];
const DROPOUTS: [&str; 4] =
    ["attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate"];
const HEADS_KV: &str = "num_key_value_heads";

/// Those that run their text model as it is.
pub const MULTIMODAL: &[&str] = &[
    "aya_vision",
    "clip",
    "cohere2_vision",
    "gemma3",
    "idefics3",
    "internvl",
    "internvl_chat",
    "kimi_k25",
    "kimi_vl",
    "lfm2_vl",
    "llama4",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "mistral3",
    "qwen2_5_vl",
    "qwen2_audio",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "siglip",
    "smolvlm",
    "voxtral",
];

/// Which layers have a window, where `layer_types` does not tell.
#[derive(Clone, Copy)]
enum Windows {
    Never,
    /// All, if there is a `sliding_window`.
    All,
    /// Under `use_sliding_window`, those from `max_window_layers` on.
    Late,
    /// All but the last of each so many.
    AllBut(u32),
    /// Only `layer_types` tells.
    Listed,
}

pub fn layers_of(config: &Config<'_>) -> Result<Vec<Layers>> {
    use Windows::{All, AllBut, Late, Listed, Never};
    let config = &config.with_defaults(defaults_of(config.model_type()));
    let grouped =
        |windows| decoder(config, Layers { heads_kv: heads_kv(config)?, ..plain(config)? }, windows);
    let mut layers = match config.model_type() {
        "llama" | "gemma" | "phi" | "olmo" | "olmo2" | "olmoe" | "granite" | "granitemoe" | "cohere"
        | "stablelm" | "glm" | "glm4" | "glm4_moe" | "seed_oss" | "apertus" | "ernie4_5" | "ernie4_5_moe"
        | "minimax_m2" | "qwen3_vl_text" | "qwen3_vl_moe_text" => grouped(Never)?,
        "mistral" | "mixtral" | "ministral" | "ministral3" | "phi3" | "phimoe" | "starcoder2" => {
            grouped(All)?
        }
        "qwen2" | "qwen3" | "qwen2_vl" | "qwen2_vl_text" | "qwen2_5_vl" | "qwen2_5_vl_text" => grouped(Late)?,
        "qwen3_moe" => grouped(if config.flag("use_sliding_window", false)? { All } else { Never })?,
        "qwen2_moe" | "smollm3" => {
            grouped(if config.flag("use_sliding_window", false)? { Listed } else { Never })?
        }
        "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text" => mostly_linear(config, grouped)?,
        "exaone4" => grouped(if config.get("sliding_window").is_some() { Listed } else { Never })?,
        "lfm2" => match config.list("full_attn_idxs")?.filter(|_| config.get("layer_types").is_none()) {
            Some(places) => vec![Layers { count: places.len() as u32, ..grouped(Never)?[0] }],
            None => grouped(Listed)?,
        },
        "cohere2" | "olmo3" => grouped(AllBut(4))?,
        "gemma3_text" => grouped(AllBut(6))?,
        "gemma2" => {
            let softcap = config.number("attn_logit_softcapping")?;
            grouped(AllBut(2))?.into_iter().map(|it| Layers { softcap, ..it }).collect()
        }
        "gpt_oss" => grouped(AllBut(2))?.into_iter().map(|it| Layers { sinks: true, ..it }).collect(),
        "llama4_text" => chunked(config, Layers { heads_kv: heads_kv(config)?, ..plain(config)? })?,
        "deepseek_v2" | "deepseek_v3" | "kimi_k2" | "glm4_moe_lite" => vec![latent(config)?],
        "gpt2" | "gptj" | "gpt_neox" | "opt" | "clip_text_model" => vec![plain(config)?],
        "gpt_bigcode" | "falcon" => vec![multi_query(config)?],
        "bloom" => vec![Layers { alibi: true, ..plain(config)? }],
        "bert" | "roberta" | "xlm-roberta" | "camembert" | "electra" | "albert" | "distilbert"
        | "siglip_text_model" => {
            vec![Layers { role: Role::Encoder, ..plain(config)? }]
        }
        "modernbert" => local_encoder(config)?,
        "vit" | "dinov2" | "clip_vision_model" => vec![vision(config, 1)?],
        "deit" => vec![vision(config, 2)?],
        "siglip_vision_model" => vec![vision(config, 0)?],
        "t5" | "mt5" => t5(config)?,
        "bart" | "mbart" | "marian" | "whisper" => encoder_decoder(config)?,
        "" => return Err(config.missing("model_type")),
        other => return Err(config.unknown("model_type", format_args!("\"{other}\""))),
    };
    check_nothing_else(config, &layers)?;
    layers.retain(|it| it.count > 0);
    ensure!(!layers.is_empty(), Invalid, "none of its layers has attention, which leaves nothing to tune");
    Ok(layers)
}

/// A nested config leaves these out where it has its family's default.
fn defaults_of(model_type: &str) -> &'static [(&'static str, u32)] {
    const HEAD_DIM: &str = "head_dim";
    const WINDOW: &str = "sliding_window";
    match model_type {
        "llama" => &[("num_attention_heads", 32), ("hidden_size", 4096), ("num_hidden_layers", 32)],
        "mistral" => &[
            ("num_attention_heads", 32),
            (HEADS_KV, 8),
            ("hidden_size", 4096),
            ("num_hidden_layers", 32),
            (WINDOW, 4096),
        ],
        "clip_text_model" => &[
            ("num_attention_heads", 8),
            ("hidden_size", 512),
            ("num_hidden_layers", 12),
            ("max_position_embeddings", 77),
        ],
        "siglip_text_model" => &[
            ("num_attention_heads", 12),
            ("hidden_size", 768),
            ("num_hidden_layers", 12),
            ("max_position_embeddings", 64),
        ],
        "clip_vision_model" => &[
            ("num_attention_heads", 12),
            ("hidden_size", 768),
            ("num_hidden_layers", 12),
            ("image_size", 224),
            ("patch_size", 32),
        ],
        "siglip_vision_model" => &[
            ("num_attention_heads", 12),
            ("hidden_size", 768),
            ("num_hidden_layers", 12),
            ("image_size", 224),
            ("patch_size", 16),
        ],
        "gemma" => &[(HEAD_DIM, 256)],
        "gemma2" => &[(HEAD_DIM, 256), (WINDOW, 4096), ("attn_logit_softcapping", 50)],
        "gemma3_text" => &[
            ("num_attention_heads", 8),
            (HEADS_KV, 4),
            (HEAD_DIM, 256),
            ("num_hidden_layers", 26),
            (WINDOW, 4096),
        ],
        "gpt_oss" => &[(HEAD_DIM, 64), (WINDOW, 128)],
        "ministral" => &[(WINDOW, 4096)],
        "qwen3" | "qwen3_vl_text" | "ministral3" | "glm" | "glm4" | "seed_oss" | "ernie4_5"
        | "minimax_m2" => &[(HEAD_DIM, 128)],
        "llama4_text" => &[(HEAD_DIM, 128), ("attention_chunk_size", 8192)],
        "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text" => {
            &[(HEAD_DIM, 256), ("full_attention_interval", 4)]
        }
        _ => &[],
    }
}

/// Settings that turn a known family into something else.
fn check_nothing_else(config: &Config<'_>, layers: &[Layers]) -> Result<()> {
    let is_encoder = layers.iter().all(|it| it.role == Role::Encoder);
    let switches = ["use_bidirectional_attention", "add_cross_attention"].into_iter();
    for key in switches.chain(is_encoder.then_some("is_decoder")) {
        if config.flag(key, false)? {
            return Err(config.unknown(key, true));
        }
    }
    if !is_encoder && !config.flag("is_causal", true)? {
        return Err(config.unknown("is_causal", false));
    }
    if let Some(kind) = config.get("position_embedding_type").filter(|it| is_encoder && *it != "absolute") {
        return Err(config.unknown("position_embedding_type", kind));
    }
    let stretched =
        ["dual_chunk_attention_config", "index_topk"].into_iter().find(|key| config.get(key).is_some());
    stretched.map_or(Ok(()), |key| Err(config.unknown(key, "being set")))
}

/// Causal layers in which each head has its own K and V.
fn plain(config: &Config<'_>) -> Result<Layers> {
    let layers = with_heads(config, config.size(HEADS)?, config.size(LAYERS)?)?;
    Ok(Layers { keys: config.size_if_any(POSITIONS)?.map_or(Keys::Any, Keys::UpTo), ..layers })
}

fn with_heads(config: &Config<'_>, heads: u32, count: u32) -> Result<Layers> {
    let head_dim = match config.size_if_any(&["head_dim", "d_kv"])? {
        Some(stated) => stated,
        None => config.size(HIDDEN)? / heads,
    };
    let rates = DROPOUTS.map(|key| config.number(key)).into_iter().collect::<Result<Vec<_>>>()?;
    let dropout = rates.into_iter().flatten().next().is_some_and(|rate| rate > 0.0);
    Ok(Layers { count, heads, heads_kv: heads, head_dim, head_dim_v: head_dim, dropout, ..Layers::default() })
}

fn heads_kv(config: &Config<'_>) -> Result<u32> {
    // Configs of these families are older than the key.
    let may_lack = config.has(HEADS_KV) || ["llama", "phi", "olmo"].contains(&config.model_type());
    config.size(&[&[HEADS_KV][..], if may_lack { HEADS } else { &[] }].concat())
}

fn decoder(config: &Config<'_>, all: Layers, windows: Windows) -> Result<Vec<Layers>> {
    let window = || config.size(&["sliding_window"]).map(Reach::Window);
    if let Some(types) = config.list("layer_types")? {
        return listed(config, all, types, window);
    }
    let windowed = match windows {
        Windows::Never => 0,
        Windows::All => config.size_if_any(&["sliding_window"])?.map_or(0, |_| all.count),
        Windows::Late
            if !config.flag("use_sliding_window", false)? || config.get("sliding_window").is_none() =>
        {
            0
        }
        Windows::Late => {
            let first = config.count_if_any("max_window_layers")?;
            all.count.saturating_sub(first.ok_or_else(|| config.missing("max_window_layers"))?)
        }
        Windows::AllBut(usual) => {
            all.count - all.count / config.size_if_any(&["sliding_window_pattern"])?.unwrap_or(usual)
        }
        Windows::Listed => return Err(config.missing("layer_types")),
    };
    divided(all, windowed, window)
}

/// `local` of the layers have a shorter reach.
fn divided(all: Layers, local: u32, reach: impl Fn() -> Result<Reach>) -> Result<Vec<Layers>> {
    let reach = if local > 0 { reach()? } else { Reach::Full };
    Ok(vec![Layers { count: all.count - local, ..all }, Layers { count: local, reach, ..all }])
}

fn listed(
    config: &Config<'_>,
    all: Layers,
    types: &[Value],
    reach: impl Fn() -> Result<Reach>,
) -> Result<Vec<Layers>> {
    let local = if config.model_type() == "llama4_text" { "chunked_attention" } else { "sliding_attention" };
    let (attending, others) = (["full_attention", local], ["linear_attention", "conv"]);
    if let Some(odd) = types.iter().find(|it| attending.iter().chain(&others).all(|name| *it != name)) {
        return Err(config.unknown("layer_types", odd));
    }
    let [full, local] = attending.map(|name| types.iter().filter(|it| *it == name).count() as u32);
    divided(Layers { count: full + local, ..all }, local, reach)
}

fn mostly_linear(
    config: &Config<'_>,
    grouped: impl Fn(Windows) -> Result<Vec<Layers>>,
) -> Result<Vec<Layers>> {
    let interval =
        if config.get("layer_types").is_some() { 1 } else { config.size(&["full_attention_interval"])? };
    Ok(grouped(Windows::Never)?.into_iter().map(|it| Layers { count: it.count / interval, ..it }).collect())
}

/// The layers with a rotary embedding attend within chunks.
fn chunked(config: &Config<'_>, all: Layers) -> Result<Vec<Layers>> {
    let chunk = || Ok(config.size_if_any(&["attention_chunk_size"])?.map_or(Reach::Full, Reach::Chunk));
    if let Some(types) = config.list("layer_types")? {
        return listed(config, all, types, chunk);
    }
    let turned = match config.list("no_rope_layers")?.filter(|it| !it.is_empty()) {
        Some(flags) => (flags.iter().filter(|it| *it == 1).count() as u32).min(all.count),
        None => all.count - all.count / config.size_if_any(&["no_rope_layer_interval"])?.unwrap_or(4),
    };
    divided(all, turned, chunk)
}

fn latent(config: &Config<'_>) -> Result<Layers> {
    let rotary = config.size(&["qk_rope_head_dim"])?;
    Ok(Layers {
        head_dim: config.size(&["qk_nope_head_dim"])? + rotary,
        head_dim_v: config.size(&["v_head_dim"])?,
        latent: Some([rotary, config.size(&["kv_lora_rank"])?]),
        ..plain(config)?
    })
}

fn multi_query(config: &Config<'_>) -> Result<Layers> {
    let all = plain(config)?;
    let heads_kv = match config.flag("new_decoder_architecture", false)? {
        true => config.size_if_any(&["num_kv_heads"])?.unwrap_or(all.heads),
        false if config.flag("multi_query", true)? => 1,
        false => all.heads,
    };
    Ok(Layers { heads_kv, alibi: config.flag("alibi", false)?, ..all })
}

fn local_encoder(config: &Config<'_>) -> Result<Vec<Layers>> {
    let all = Layers { role: Role::Encoder, ..plain(config)? };
    let window = || Ok(Reach::Window(config.size(&["local_attention"])? / 2));
    match config.list("layer_types")? {
        Some(types) => listed(config, all, types, window),
        None => divided(
            all,
            all.count - all.count.div_ceil(config.size(&["global_attn_every_n_layers"])?),
            window,
        ),
    }
}

/// It has so many tokens besides its patches.
fn vision(config: &Config<'_>, extra_tokens: u32) -> Result<Layers> {
    let side = config.size(&["image_size"])? / config.size(&["patch_size"])?;
    let tokens = side.saturating_mul(side).saturating_add(extra_tokens).clamp(1, 1 << 20);
    Ok(Layers { role: Role::Encoder, keys: Keys::Always(tokens), ..plain(config)? })
}

fn t5(config: &Config<'_>) -> Result<Vec<Layers>> {
    let encoder = Layers { role: Role::Encoder, bias: true, ..plain(config)? };
    let count = config.count_if_any("num_decoder_layers")?.unwrap_or(encoder.count);
    // Its cross-attention adds a bias of zeros.
    Ok(vec![
        encoder,
        Layers { role: Role::Causal, count, ..encoder },
        Layers { role: Role::Cross, count, ..encoder },
    ])
}

fn encoder_decoder(config: &Config<'_>) -> Result<Vec<Layers>> {
    let side = |heads, layers| with_heads(config, config.size(&[heads])?, config.size(&[layers])?);
    let (encoder, decoder) = (
        side("encoder_attention_heads", "encoder_layers")?,
        side("decoder_attention_heads", "decoder_layers")?,
    );
    let written = Keys::UpTo(config.size(&["max_target_positions", "max_position_embeddings"])?);
    let read = config.size_if_any(&["max_source_positions"])?.map_or(written, Keys::Always);
    Ok(vec![
        Layers { role: Role::Encoder, keys: read, ..encoder },
        Layers { keys: written, ..decoder },
        Layers { role: Role::Cross, keys: read, ..decoder },
    ])
}
