//! Causal attention with grouped heads, on GPU 0.

use std::{error::Error, process::ExitCode};

use sdpa_tune::{Causal, DType, Problem, Runtime, Tensors, half::bf16};

const HEADS: usize = 8;
const HEADS_KV: usize = 2;
const LENGTH: usize = 256;
const DIM: usize = 64;

fn attend() -> Result<(), Box<dyn Error>> {
    let runtime = Runtime::new(0)?;
    let shape = [1, HEADS, LENGTH, DIM];
    let problem = Problem::builder(DType::Bf16, shape).heads_kv(HEADS_KV).causal(Causal::TopLeft).build()?;
    let plan = runtime.plan(&problem)?;
    println!("{} kernel, from {}", plan.family(), plan.origin());

    // Every score is 0 and each value is its key's position, so query `i` gets their mean, `i / 2`.
    let stream = runtime.context().default_stream();
    let q = stream.alloc_zeros::<bf16>(HEADS * LENGTH * DIM)?;
    let k = stream.alloc_zeros::<bf16>(HEADS_KV * LENGTH * DIM)?;
    let positions: Vec<_> = (0..k.len()).map(|index| bf16::from_f32((index / DIM % LENGTH) as f32)).collect();
    let v = stream.clone_htod(&positions)?;
    let mut out = stream.alloc_zeros::<bf16>(q.len())?;
    let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;

    plan.run(&stream, Tensors::new(&q, &k, &v, &mut out).workspace(&mut workspace))?;

    let out = stream.clone_dtoh(&out)?;
    for query in [0, 1, 100, LENGTH - 1] {
        println!("query {query}: {} (expected {})", out[query * DIM], query as f32 / 2.0);
    }
    Ok(())
}

fn main() -> ExitCode {
    attend()
        .inspect_err(|cause| eprintln!("error: {cause}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
