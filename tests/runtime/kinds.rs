//! Kinds: what a bundle covers, what falls back, and what a first call sets compiling.

use std::{fs, path::Path};

use sdpa_tune::{OnMiss, RuntimeBuilder};

use super::*;

const KIND: &str = "--heads 4 --heads-kv 2 --head-dim 64 --batch 2 --len-q 200 --causal";

fn call([batch, len_q, len_k]: [usize; 3]) -> ProblemBuilder {
    Problem::builder(DType::Bf16, [batch, 4, len_q, 64]).heads_kv(2).len_k(len_k).causal(Causal::BottomRight)
}

/// Prompts, chunks, speculative and single steps.
fn requests() -> impl Iterator<Item = [usize; 3]> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..400).map(move |turn| {
        let [batch, queries, keys] =
            [8.0, 12.0, 15.0].map(|doublings| (doublings * random.f64()).exp2() as usize);
        let queries = [queries, queries, 1 + queries % 8, 1][turn % 4];
        [batch, queries, if turn % 4 == 0 { queries } else { queries + keys }]
    })
}

fn never_compiling(flags: &str, folder: &Path) -> Result<Runtime, Failed> {
    let path = folder.join("kind.bundle");
    let line = format!("sdpa-tune bundle {KIND} {flags} --out");
    let line = line.split_whitespace().map(Path::new).chain([path.as_path()]).map(Path::as_os_str);
    assert_eq!(sdpa_tune::command_line(env::current_exe().ok(), line), 0);
    Ok(Runtime::builder().bundle(path).on_miss(OnMiss::Fail).build()?)
}

pub fn a_bundle_serves_every_size_of_its_kind_as_nvrtc_would() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (bundled, compiling) = (never_compiling("", folder.path())?, Runtime::new(0)?);
    let target = Device::open(0)?.target();
    for sizes in requests() {
        let problem = call(sizes).build()?;
        let config = |plan: Plan| kernels::Config::from_names(plan.family(), plan.knobs()).unwrap();
        let [ours, theirs] = [bundled.plan(&problem)?, compiling.plan(&problem)?].map(config);
        // The bundle's own shape joins its set, so the two may pick other configs of the same speed.
        let [our_us, their_us] =
            [&ours, &theirs].map(|it| kernels::estimate(&problem, it, &target).unwrap_or(0.0));
        assert!(
            ours.knobs_apart(&theirs).is_some() && our_us <= 1.05 * their_us + 1.0,
            "{problem}: {ours}, not {theirs}"
        );
    }
    assert_eq!(bundled.fallback_count(), 0);
    let miss = bundled.plan(&call([2, 200, 200]).softcap(50.0).build()?).unwrap_err().to_string();
    assert!(miss.contains("differs in softcap") && !miss.contains("BLOCK_Q"), "{miss}");
    Ok(())
}

pub fn a_fallback_is_told_and_counted() -> Outcome {
    let folder = tempfile::tempdir()?;
    let runtime = never_compiling("--sizes-only", folder.path())?;
    assert!(!runtime.plan(&call([2, 200, 200]).build()?)?.origin().is_fallback());
    for count in 1..=2 {
        let plan = runtime.plan(&call([1, 16, 20_000]).build()?)?;
        assert!(
            plan.origin().is_fallback() && plan.origin().to_string().starts_with("a fallback"),
            "{}",
            plan.origin()
        );
        assert_eq!(runtime.fallback_count(), count);
    }
    Ok(())
}

fn cached_kernels(folder: &Path) -> Vec<std::ffi::OsString> {
    let names =
        fs::read_dir(folder.join("kernels")).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut names: Vec<_> = names.filter(|name| name.len() == 64).collect();
    names.sort();
    names
}

pub fn a_first_call_sets_the_rest_of_its_kind_compiling() -> Outcome {
    let [ahead, lazy, whole] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let runtime = |folder: &Path| -> RuntimeBuilder { Runtime::builder().cache(folder) };
    let suite = whole.path().join("suite.toml");
    fs::write(&suite, format!("[[problem]]\ncall = {}", call([1, 9, 9]).build()?))?;
    runtime(whole.path()).warm_up(suite).build()?;
    let all = cached_kernels(whole.path());

    runtime(lazy.path()).compile_threads(0).build()?.plan(&call([1, 9, 9]).build()?)?;
    assert!(cached_kernels(lazy.path()).len() == 1 && all.len() > 5);

    let (runtime, start) = (runtime(ahead.path()).compile_threads(4).build()?, Instant::now());
    runtime.plan(&call([1, 9, 9]).build()?)?;
    while cached_kernels(ahead.path()) != all {
        assert!(start.elapsed() < Duration::from_secs(120), "{:?}", cached_kernels(ahead.path()));
        thread::sleep(Duration::from_millis(20));
    }
    requests().try_for_each(|sizes| runtime.plan(&call(sizes).build()?).map(drop))?;
    assert_eq!(cached_kernels(ahead.path()), all);
    Ok(())
}

pub fn a_padded_batch_sets_the_kernels_of_an_unpadded_one_compiling() -> Outcome {
    let [ahead, lazy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let unpadded = Problem::builder(DType::Bf16, [1, 4, 700, 64]).causal(Causal::TopLeft).build()?;
    Runtime::builder().cache(lazy.path()).compile_threads(0).build()?.plan(&unpadded)?;
    let needed = cached_kernels(lazy.path());
    assert!(!needed.is_empty());

    let (runtime, start) =
        (Runtime::builder().cache(ahead.path()).compile_threads(4).build()?, Instant::now());
    let padded = Problem::builder(DType::Bf16, [3, 4, 90, 64]).mask(DType::Bool);
    runtime.plan(&padded.strides(Operand::Mask, [90 * 90, 0, 90, 1]).build()?)?;
    while !needed.iter().all(|it| cached_kernels(ahead.path()).contains(it)) {
        assert!(start.elapsed() < Duration::from_secs(120), "{needed:?} never came");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}
