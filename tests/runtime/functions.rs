//! Score and mask functions, as a server with only a bundle has them.

use sdpa_tune::{Expr, OnMiss};

use super::*;

/// Every score is 0 before its function, and each value is its key's position.
pub fn a_bundle_serves_any_numbers_tables_and_lengths() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("functions.bundle");
    let line = "sdpa-tune bundle --dtype fp32 --batch 1 --heads 1 --len-q 8 --head-dim 16 \
        --score s+log(table0[j]) --table fp32[8] --keep j<number0 --number 8 --out";
    let line = line.split_whitespace().map(std::ffi::OsStr::new).chain([path.as_os_str()]);
    assert_eq!(sdpa_tune::command_line(env::current_exe().ok(), line), 0);
    let runtime = Runtime::builder().bundle(path).on_miss(OnMiss::Fail).build()?;
    let stream = runtime.context().default_stream();

    for (keys, kept) in [(8, 3), (70, 50)] {
        let problem = Problem::builder(DType::F32, [1, 1, keys, 16])
            .score(Expr::score() + Expr::table(0, [Expr::key()]).log())
            .table(DType::F32, &[keys])
            .keep(Expr::key().less_than(Expr::number(0)))
            .number(kept);
        let plan = runtime.plan(&problem.build()?)?;
        let positions = |repeats| Vec::from_iter((0..keys * repeats).map(|at| (at / repeats) as f32));
        let (weights, values) = (stream.clone_htod(&positions(1))?, stream.clone_htod(&positions(16))?);
        let (zeros, mut out) = (stream.alloc_zeros::<f32>(16 * keys)?, stream.alloc_zeros::<f32>(16 * keys)?);
        let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(16))?;
        let refusal =
            plan.run(&stream, Tensors::new(&zeros, &zeros, &values, &mut out).workspace(&mut workspace));
        assert!(refusal.unwrap_err().to_string().to_lowercase().contains("table0"));
        let tensors = Tensors::new(&zeros, &zeros, &values, &mut out).table(0, &weights);
        plan.run(&stream, tensors.workspace(&mut workspace))?;
        // Σ j² / Σ j
        let (expected, found) = ((2 * kept - 1) as f32 / 3.0, stream.clone_dtoh(&out)?);
        assert!(found.iter().all(|it| (it - expected).abs() < 1e-3), "{found:?}");
    }
    assert_eq!(runtime.fallback_count(), 0);
    Ok(())
}
