//! One decode step of two sequences on a paged KV cache, on GPU 0.

use sdpa_tune::{DType, Problem, Runtime, Tensors, half::bf16};

const HEADS: usize = 4;
const DIM: usize = 64;
const PAGES: usize = 8;
const PAGE_SIZE: usize = 16;

pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    // At start-up: describe the call, and plan it. The shape is Q's (batch, heads, length, head dim).
    let runtime = Runtime::new(0)?;
    let problem = Problem::builder(DType::Bf16, [2, HEADS, 1, DIM]).heads_kv(1);
    let problem = problem.paged(PAGES, PAGE_SIZE).len_k(2 * PAGE_SIZE).key_lengths().build()?;
    let plan = runtime.plan(&problem)?;

    // The engine owns all memory. Here Q and K are zeros, and each value is the number of its page.
    let stream = runtime.context().default_stream();
    let values: Vec<_> = (0..PAGES as u8).flat_map(|page| [bf16::from(page); PAGE_SIZE * DIM]).collect();
    let (k, v) = (stream.alloc_zeros::<bf16>(values.len())?, stream.clone_htod(&values)?);
    let q = stream.alloc_zeros::<bf16>(2 * HEADS * DIM)?;
    let mut out = stream.alloc_zeros::<bf16>(q.len())?;
    let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes())?;

    // In each step: run it. The first sequence is on page 7, and the second on pages 2 and 4.
    let (table, lengths) = (stream.clone_htod(&[7, -1, 2, 4])?, stream.clone_htod(&[10, 32])?);
    let tensors = Tensors::new(&q, &k, &v, &mut out).page_table(&table).key_lengths(&lengths);
    plan.run(&stream, tensors.workspace(&mut workspace))?;

    // All scores are equal, so each sequence gets the mean of its values.
    let out = stream.clone_dtoh(&out)?;
    assert_eq!([out[0].to_f32(), out[HEADS * DIM].to_f32()], [7.0, 3.0]);
    Ok(())
}
