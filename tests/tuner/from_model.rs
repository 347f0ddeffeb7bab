//! From a model's config to a server that compiles nothing, and is about as fast as if each request were tuned.

use std::{fs, time::Duration};

use sdpa_tune::{
    OnMiss, Operand, Plan, Runtime,
    internals::{
        arch::Target,
        cuda::Stream,
        kernels::Config,
        verify::{DeviceTensors, Inputs},
        workload::{Workload, suite},
    },
};

use crate::sandbox::{Sandbox, finish};

/// The attention of Qwen3-32B.
const CONFIG: &str = r#"{
    "model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 5120,
    "head_dim": 128, "num_hidden_layers": 64, "max_position_embeddings": 40960, "torch_dtype": "bfloat16"
}"#;
const TUNING: Duration = Duration::from_secs(180);
const REQUESTS: usize = 2000;
/// Each sort of request twice.
const SAMPLE: usize = 16;

/// Prompts, chunks, speculative and single steps take turns, and so do paged calls and others.
fn request(turn: usize, random: &mut fastrand::Rng) -> Workload {
    let mut between = |low: f64, high: f64| (low * (high / low).powf(random.f64())).round() as u32;
    let len_q = [between(2.0, 8192.0), between(16.0, 2048.0), between(2.0, 8.0), 1][turn % 4];
    let len_k = len_q + if turn.is_multiple_of(4) { 0 } else { between(8.0, 30_000.0) };
    let batch = between(1.0, 256.0).min(32_768 / len_q).min(500_000 / len_k);
    let cache = match turn / 4 % 2 {
        0 => String::new(),
        _ => format!("lengths = 'spread'\npage = {}", random.choice([16, 16, 256]).unwrap()),
    };
    let table = format!(
        "[[problem]]\nbatch = {batch}\nlen_q = {len_q}\nlen_k = {len_k}\nheads = 16\nheads_kv = 2\n\
         head_dim = 128\ncausal = 'bottom-right'\n{cache}"
    );
    suite::parse(table.as_bytes(), "a request").unwrap().remove(0)
}

fn run(plan: &Plan, request: &Workload, stream: &Stream) {
    let inputs = Inputs::of_workload(request, 0).unwrap();
    let tensors = DeviceTensors::new(stream, &inputs, plan.workspace_bytes() as u64, false).unwrap();
    let addresses = tensors.addresses();
    // SAFETY: the tensors were made for this plan, and outlive the wait.
    unsafe { plan.executable().run(stream.raw(), &addresses) }.unwrap();
    let first_row = tensors.read(stream, &[(Operand::Out, 0..256)]).unwrap();
    let (values, _) = first_row[0].as_chunks();
    assert!(values.iter().all(|&it| half::bf16::from_le_bytes(it).is_finite()), "{request}");
}

/// `SDPA_TUNE_CACHE` must be empty or unset, for the time to count.
pub fn a_model_is_tuned_soon_and_then_served_from_its_bundle(target: Target) {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("config.json"), CONFIG).unwrap();
    let tuned = finish(&mut sandbox.command("--model config.json --tp 4 --db model.toml")).succeeded();
    eprintln!("{} shapes were tuned and bundled in {:.0?}", tuned.shapes().len(), tuned.took);

    let bundle = sandbox.path(&format!("out/{}.bundle", target.arch));
    let runtime = Runtime::builder().ignore_environment().bundle(bundle).on_miss(OnMiss::Fail);
    let (runtime, mut random) = (runtime.build().unwrap(), fastrand::Rng::with_seed(crate::seed()));
    let mut sample = Vec::new();
    let mut stream = None;
    for request in (0..REQUESTS).map(|turn| request(turn, &mut random)) {
        let plan = runtime.plan(&request.problem().unwrap()).unwrap();
        run(&plan, &request, stream.get_or_insert_with(|| Stream::new(plan.executable().device()).unwrap()));
        let config = Config::from_names(plan.family(), plan.knobs()).unwrap();
        sample.extend((sample.len() < SAMPLE).then(|| (request, config, plan.origin().to_string())));
    }
    assert_eq!(runtime.fallback_count(), 0);
    eprintln!("{REQUESTS} requests ran from the bundle");
    drop((stream, runtime));

    let [mean, _] = sandbox.behind_tuning(&sample);
    assert!(tuned.took <= TUNING && mean <= 1.05);
}
