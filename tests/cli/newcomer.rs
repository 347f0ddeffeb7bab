//! A model's config, and the command line as it is first typed.

use super::*;

const QWEN3_32B: &str = r#"{
  "model_type": "qwen3", "head_dim": 128, "hidden_size": 5120, "max_position_embeddings": 40960,
  "num_attention_heads": 64, "num_hidden_layers": 64, "num_key_value_heads": 8, "torch_dtype": "bfloat16"
}"#;

fn with_model() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("config.json"), QWEN3_32B).unwrap();
    sandbox
}

#[test]
fn a_model_is_understood_bundled_and_verified() {
    let sandbox = with_model();
    let notes = sandbox.run("tune --gpu H100 --model . --tp 4 --max-len 8k --max-batch 64").succeeded().notes;
    assert!(
        notes.contains("qwen3, in bf16") && notes.contains("64 causal layers: 16 heads on 2, head dim 128"),
        "{notes}"
    );
    let verify = |flags| sandbox.run(&format!("bundle --verify out/sm_90.bundle {flags}"));
    // Limits bound what is tuned, and not what is served.
    for gpu in ["H100", "H200", "H20"] {
        verify(format!("--gpu {gpu} --model config.json --tp 4")).succeeded();
    }
    let trained = verify("--gpu H100 --model config.json --tp 4 --train".to_owned());
    assert!(trained.out.contains("differs in backward (true here, none there)"), "{}", trained.out);
    trained.refused("does not serve");
    sandbox.run("cache fill --gpu H100 --model config.json --tp 4 --kv-dtype fp8 --page 64").succeeded();
}

#[test]
fn a_model_is_bundled_as_invariant() {
    let sandbox = with_model();
    let model = "--gpu H100 --model . --tp 4 --max-len 1k --max-batch 1";
    sandbox.run(&format!("bundle {model} --invariant --sizes-only --out a.bundle")).succeeded();
    sandbox.run(&format!("bundle --verify a.bundle {model} --invariant --sizes-only")).succeeded();
    sandbox.run(&format!("bundle --verify a.bundle {model} --sizes-only")).refused("does not serve");
    sandbox.run(&format!("bundle {model} --invariant --dtype fp32 --out a.bundle")).refused("takes no fp32");
}

#[test]
fn a_model_that_cannot_be_used_is_refused_with_the_remedy() {
    let sandbox = with_model();
    fs::write(sandbox.path("other.json"), r#"{ "model_type": "rwkv" }"#).unwrap();
    for (flags, words) in [
        ("--model other.json", "other.json: the attention of `model_type` \"rwkv\" is not known"),
        ("--model absent.json", "cannot read absent.json"),
        ("--model config.json --tp 5", "give another --tp"),
        ("--model config.json --tp 0", "from 1 to"),
        ("--model config.json --heads 8", "--model gives the problems"),
        ("--train", "--model <FILE>"),
    ] {
        sandbox.run(&format!("--gpu sm_90 {flags}")).refused(words);
    }
}

#[test]
fn flags_take_their_usual_spellings() {
    let flags = "--len-q 16 --len-k 8k --causal bottom-right --softcap 50 --kv-dtype fp8 --mask window:4k";
    let explained = Sandbox::new().json(&format!("explain --gpu sm_103 {flags}"));
    assert_eq!(explained["shape"], "bf16/e4m3 b4 h16 s16x8192 d128 causal=bottom-right softcap window:4096");
}

#[test]
fn explain_assumes_a_products_own_sm_count() {
    for (gpu, words) in
        [("L4", "sm_89 with 58 SMs"), ("H20", "sm_90 with 78"), ("NVIDIA GeForce RTX 4090", "sm_89 with 128")]
    {
        let explained = finish(Sandbox::new().command("explain --gpu").arg(gpu)).succeeded().out;
        assert!(explained.contains(words), "{explained}");
    }
}

#[test]
fn likely_mistakes_get_a_warning() {
    let notes = |flags: &str| Sandbox::new().run(&format!("explain {flags}")).succeeded().notes;
    assert!(notes("--gpu H100 --len-q 1 --len-k 4k --causal").contains("lets its one query see one key"));
    assert!(notes("--gpu A10G").contains("sm_86 is unmeasured"));
    assert_eq!(notes("--gpu H100 --len-q 1 --len-k 4k --causal bottom-right"), "");
}

#[test]
fn a_table_keeps_within_the_terminal() {
    let table = finish(Sandbox::new().command(PROBLEM).env("COLUMNS", "80")).succeeded().out;
    assert!(table.lines().count() > 2 && table.lines().all(|line| line.chars().count() <= 80), "{table}");
}

#[test]
fn explain_and_verify_tell_of_a_bundle_that_has_only_sizes() {
    let (sandbox, steps) = (Sandbox::new(), PROBLEM.replace("2000", "16 --len-k 20000") + " bottom-right");
    let state = || {
        let explained =
            finish(sandbox.command(&format!("explain {steps} --json")).env("SDPA_TUNE_BUNDLE", "mine"));
        serde_json::from_str::<Value>(&explained.succeeded().out).unwrap()["bundle"].to_string()
    };
    sandbox.run(&format!("bundle {PROBLEM} --sizes-only --out mine")).succeeded();
    assert!(
        state().contains("only at other sizes") && state().contains("falls back to `hopper"),
        "{}",
        state()
    );
    assert!(
        sandbox.run("bundle --verify mine").succeeded().out.contains("1 shape at no other batch or length")
    );
    sandbox.run(&format!("bundle --verify mine {PROBLEM} --sizes-only")).succeeded();
    sandbox.run(&format!("bundle --verify mine {PROBLEM}")).refused("does not serve");

    sandbox.run("bundle --upgrade mine").succeeded();
    // No later write loses the kind.
    sandbox.run(&format!("bundle --gpu sm_90 {TINY} --sizes-only --out mine")).succeeded();
    sandbox.run(&format!("bundle --verify mine {steps}")).succeeded();
    assert!(state().contains("has this call's kernels"));
}
