//! What engines with types and contexts of their own pass.

use sdpa_tune::{cudarc::driver::CudaContext, float8::F8E4M3};

use super::*;

pub fn unsigned_lengths_and_fp8_slices_are_taken() -> Outcome {
    let runtime = Runtime::new(0)?;
    let stream = runtime.context().default_stream();
    let step = Problem::builder(DType::Bf16, [2, 1, 1, 64]).len_k(8).key_lengths();
    let plan = |dtype| runtime.plan(&step.clone().allow_lowp_kv(dtype, 1.0, 1.0).build()?);
    let positions: Vec<_> = (0..2 * 8 * 64).map(|at| F8E4M3::from_f32((at / 64 % 8) as f32)).collect();
    let (zeros, kv, lengths) =
        (stream.alloc_zeros::<bf16>(128)?, stream.clone_htod(&positions)?, stream.clone_htod(&[3_u32, 8])?);
    let (mut out, mut workspace) = (stream.alloc_zeros::<bf16>(128)?, stream.alloc_zeros::<u8>(1 << 20)?);
    let mut run = |plan: Plan| {
        plan.run(
            &stream,
            Tensors::new(&zeros, &kv, &kv, &mut out).key_lengths(&lengths).workspace(&mut workspace),
        )
    };
    assert!(run(plan(DType::F8E5M2)?).unwrap_err().to_string().contains("is a slice of F8E4M3"));
    run(plan(DType::F8E4M3)?)?;
    assert_near(&stream, &out, |at| [1.0, 3.5][at / 64])
}

pub fn a_raw_context_stays_its_owners() -> Outcome {
    let context = CudaContext::new_non_primary(0, 0)?;
    // SAFETY: the context outlives the runtime.
    let runtime = unsafe { Runtime::builder().raw_context(context.cu_ctx().cast()) }.build()?;
    assert_eq!(runtime.context().cu_ctx(), context.cu_ctx());
    let mut buffers = Buffers::new(&runtime)?;
    buffers.run(&runtime.plan(&causal().build()?)?)?;
    buffers.check_causal()?;
    drop((buffers, runtime));
    Ok(context.synchronize()?)
}
