//! `python/tests/test_model_configs.py` compares the families with transformers itself. These are the older and
//! shorter forms that published configs have.

use serde_json::{Value, json};

use super::*;
use crate::{error::ErrorKind, kind::Kind};

fn understood(config: &Value) -> Vec<String> {
    Model::parse(&config.to_string()).unwrap().layers.iter().map(Layers::to_string).collect()
}

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn qwen3() -> Value {
    json!({
        "model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 5120,
        "head_dim": 128, "num_hidden_layers": 64, "max_position_embeddings": 40960, "sliding_window": null,
        "use_sliding_window": false, "max_window_layers": 64, "torch_dtype": "bfloat16",
    })
}

fn usage() -> Usage {
    Usage {
        dtype: DType::Bf16,
        kv_dtype: None,
        pages: Vec::new(),
        max_len: None,
        max_batch: 256,
        train: false,
    }
}

#[test]
fn configs_with_no_layer_types_are_read_by_their_familys_rule() {
    let unused = with(qwen3(), json!({ "sliding_window": 4096, "max_window_layers": 60 }));
    assert_eq!(understood(&unused), ["64 causal layers: 64 heads on 8, head dim 128"]);
    assert_eq!(
        understood(&with(unused, json!({ "use_sliding_window": true })))[1],
        "4 causal layers: 64 heads on 8, head dim 128, a window of 4096"
    );
    let text = json!({ "model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024 });
    assert_eq!(
        understood(&json!({ "model_type": "gemma3", "text_config": text })),
        [
            "5 causal layers: 8 heads on 4, head dim 256",
            "29 causal layers: 8 heads on 4, head dim 256, a window of 1024"
        ]
    );
    let llava = json!({ "model_type": "llava", "text_config": { "model_type": "llama" }, "vision_config": { "model_type": "other" } });
    assert_eq!(understood(&llava), ["32 causal layers: 32 heads, head dim 128"]);
    assert_eq!(Model::parse(&llava.to_string()).unwrap().left_out, ["vision_config"]);
}

#[test]
fn what_is_not_certain_is_refused_by_name() {
    for (changes, words) in [
        (json!({ "model_type": "mamba2" }), "`model_type` \"mamba2\" is not known"),
        (json!({ "model_type": "paligemma", "text_config": qwen3() }), "\"paligemma\" is not known"),
        (json!({ "model_type": null }), "no `model_type`"),
        (json!({ "num_attention_heads": null }), "no `num_attention_heads`"),
        (json!({ "num_attention_heads": [8, 16] }), "`num_attention_heads` is [8,16]"),
        (json!({ "num_attention_heads": 0 }), "must be 1 or more"),
        (json!({ "layer_types": ["full_attention", "sparse"] }), "`layer_types` \"sparse\""),
        (json!({ "layer_types": ["sliding_attention"] }), "no `sliding_window`"),
        (json!({ "layer_types": ["linear_attention"] }), "none of its layers"),
        (json!({ "is_causal": false }), "`is_causal` false"),
        (
            json!({ "model_type": "llava", "text_config": { "model_type": "qwen2" } }),
            "no `text_config.num_key_value_heads`",
        ),
    ] {
        let refusal = Model::parse(&with(qwen3(), changes).to_string()).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    assert!(["", "[]", "{"].iter().all(|text| Model::parse(text).unwrap_err().kind() == ErrorKind::File));
    assert!(Model::parse(&format!("\u{feff}{:#}", qwen3()).replace('\n', "\r\n")).is_ok());
}

#[test]
fn tensor_parallelism_shares_out_the_heads_and_repeats_few_of_k_and_v() {
    let shard = |gpus| Model::parse(&qwen3().to_string()).unwrap().sharded(gpus);
    let heads = |gpus| shard(gpus).map(|it| (it.layers[0].heads, it.layers[0].heads_kv)).unwrap();
    assert_eq!([1, 4, 16].map(heads), [(64, 8), (16, 2), (4, 1)]);
    assert!(shard(3).unwrap_err().to_string().contains("give another --tp"));
}

#[test]
fn the_shapes_keep_within_the_limits_and_have_the_same_kinds_under_any() {
    let model = Model::parse(&qwen3().to_string()).unwrap().sharded(4).unwrap();
    let kinds = |workloads: &[Workload]| -> std::collections::BTreeSet<_> {
        workloads.iter().map(|it| Kind::of(&it.problem().unwrap())).collect()
    };
    let usual = model.workloads(&usage()).unwrap();
    let small = model.workloads(&Usage { max_len: Some(1000), max_batch: 3, ..usage() }).unwrap();
    assert!(usual.len() <= 60 && usual.iter().all(|it| !it.backward), "{}", usual.len());
    assert!(small.iter().all(|it| it.len_k <= 1000 && it.batch <= 3));
    assert_eq!(kinds(&small), kinds(&usual));
    for (max_len, max_batch) in [(1, 1), (7, 1 << 20), (1 << 20, 2)] {
        let trained = model.workloads(&Usage { max_len: Some(max_len), max_batch, train: true, ..usage() });
        assert!(trained.unwrap().iter().any(|it| it.backward));
    }
}
