//! Batches whose sequences lie end to end.

use candle_core::{DType::BF16, Device, Result, Tensor, Var, cuda_backend::WrapErr};
use sdpa_tune_candle::{
    sdpa_tune::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
    *,
};

use crate::{reference::*, support::*};

/// Fewer queries than keys, no queries, more queries than keys, no keys, one token, and then unused rows.
const QUERIES: [u32; 6] = [0, 20, 20, 55, 58, 59];
const KEYS: [u32; 6] = [0, 45, 50, 70, 70, 71];
const MAX_Q: usize = 35;
const MAX_K: usize = 45;

fn batch() -> Result<([Tensor; 3], Tensor, Tensor)> {
    // A view that starts within its storage.
    let offsets = |ends: [u32; 6]| Tensor::new(&[[9; 6], ends], gpu())?.get(1);
    Ok((inputs(&[62], &[75], BF16)?, offsets(QUERIES)?, offsets(KEYS)?))
}

#[test]
fn each_sequence_is_as_if_alone() -> Result<()> {
    let (inputs, queries, keys) = batch()?;
    check_training(&inputs, &|it| CAUSAL.packed(it, &QUERIES, &KEYS), &|[q, k, v]| {
        flash_attn_varlen(q, k, v, &queries, &keys, MAX_Q, MAX_K, SCALE, true)
    })?;
    check_forward(&inputs, &|it| PLAIN.packed(it, &QUERIES, &KEYS), &|[q, k, v]| {
        flash_attn_varlen(q, k, v, &queries, &keys, usize::MAX, usize::MAX, SCALE, false)
    })
}

#[test]
fn windows_and_alibi_go_by_the_position_in_a_sequence() -> Result<()> {
    let ((inputs, queries, keys), slopes) = (batch()?, Tensor::new(&SLOPES, gpu())?);
    let check =
        |rules: Rules, ours: Attend| check_forward(&inputs, &|it| rules.packed(it, &QUERIES, &KEYS), ours);
    let (left, right) = (Some(9), Some(3));
    check(Rules { left, right, ..PLAIN }, &|[q, k, v]| {
        flash_attn_varlen_windowed(q, k, v, &queries, &keys, MAX_Q, MAX_K, SCALE, left, right)
    })?;
    check(Rules { slopes: Some(&SLOPES), ..CAUSAL }, &|[q, k, v]| {
        flash_attn_varlen_alibi(q, k, v, &slopes, &queries, &keys, MAX_Q, MAX_K, SCALE, true)
    })?;
    check(Rules { left, right, slopes: Some(&SLOPES), softcap: None }, &|[q, k, v]| {
        flash_attn_varlen_alibi_windowed(q, k, v, &slopes, &queries, &keys, MAX_Q, MAX_K, SCALE, left, right)
    })
}

#[test]
fn all_options_have_gradients_together() -> Result<()> {
    let ((inputs, queries, keys), slopes) = (batch()?, Tensor::new(&SLOPES, gpu())?);
    let (left, right, slopes) = (Some(9), Some(3), Some(&slopes));
    let rules = Rules { left, right, slopes: Some(&SLOPES), softcap: Some(2.0) };
    check_training(&inputs, &|it| rules.packed(it, &QUERIES, &KEYS), &|[q, k, v]| {
        flash_attn_varlen_alibi_windowed_softcap(
            q, k, v, slopes, &queries, &keys, MAX_Q, MAX_K, SCALE, left, right, 2.0,
        )
    })
}

#[test]
fn one_projection_and_one_tensor_of_offsets_serve_all() -> Result<()> {
    let (fused, offsets) = (random(5, &[62, 8, DIM], BF16)?, Tensor::new(&QUERIES, gpu())?);
    let split = |it: &Tensor| each(&[(0, 4), (4, 2), (6, 2)], |&(first, heads)| it.narrow(1, first, heads));
    let [q, k, v] = split(&fused.to_device(gpu())?)?;
    let out = flash_attn_varlen(&q, &k, &v, &offsets, &offsets, MAX_Q, MAX_Q, SCALE, true)?;
    check_output(&split(&fused)?, &|it| CAUSAL.packed(it, &QUERIES, &QUERIES), &out)
}

#[test]
fn bad_offsets_cannot_pass_for_right() -> Result<()> {
    let (inputs, queries, _) = batch()?;
    let [q, k, v] = on_gpu(&inputs)?;
    for (keys, max_k) in
        [([0, 45, 40, 70, 70, 71], MAX_K), ([0, 45, 50, 70, 70, u32::MAX], MAX_K), (KEYS, 44)]
    {
        let out =
            flash_attn_varlen(&q, &k, &v, &queries, &Tensor::new(&keys, gpu())?, MAX_Q, max_k, SCALE, true)?;
        assert!(values(&out)?.iter().all(|it| it.is_nan()), "{keys:?}");
    }
    Ok(())
}

/// A capture gets only the work of its stream, and fails if the host waits for that.
#[test]
fn a_graph_replays_a_call_on_other_offsets() -> Result<()> {
    let device = Device::new_cuda_with_stream(0)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    // SAFETY: this device's tensors stay on its one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    let inputs = inputs(&[62], &[75], BF16)?;
    let [q, k, v] = each(&inputs, |it| it.to_device(&device))?;
    let (queries, keys) = (Tensor::new(&QUERIES, &device)?, Var::new(&[0u32; 6], &device)?);
    let attend = || flash_attn_varlen(&q, &k, &v, &queries, &keys, MAX_Q, MAX_K, SCALE, true);
    let out = Var::from_tensor(&attend()?)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
    out.set(&attend()?)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).w()?.unwrap();

    keys.set(&Tensor::new(&KEYS, &device)?)?;
    assert!(values(&out)?.iter().all(|&it| it == 0.0), "the captured call has run already");
    graph.launch().w()?;
    check_output(&inputs, &|it| CAUSAL.packed(it, &QUERIES, &KEYS), &out)
}
