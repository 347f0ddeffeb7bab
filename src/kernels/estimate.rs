//! What the families' estimates of time share.
//!
//! An estimate tells how well a config's tiles fit a shape and fill the GPU, which changes with every
//! length and batch size. Most constants are rounded fits to the tuner's times of all candidates on an
//! H100 and an H200; those for fp32, fp8, masks and a lone consumer are set by judgement. It only ranks
//! configs, and is never shown or stored.

use crate::problem::Problem;

/// A mask's contents and the key lengths are unknown at dispatch. This is the mean share of its keys that
/// a batch entry is taken to keep.
pub const PADDED_SHARE: f32 = 0.625;

pub fn is_padded(problem: &Problem) -> bool {
    problem.rules.key_lengths || problem.mask.is_some_and(|mask| mask.strides[2] == 0)
}

/// Where a call's operands are, if it is repeated.
#[derive(Clone, Copy)]
pub struct Memory {
    pub bytes_per_us: f32,
    pub latency_us: f32,
}

impl Memory {
    pub fn holding(bytes: f32) -> Self {
        const L2_BYTES: f32 = 40e6;
        match bytes < L2_BYTES {
            true => Self { bytes_per_us: 5.3e6, latency_us: 0.48 },
            false => Self { bytes_per_us: 3.7e6, latency_us: 0.88 },
        }
    }
}

/// The time of things that run side by side: the longest, and a little more where others come close.
pub fn overlapped<const N: usize>(times: [f32; N]) -> f32 {
    times.iter().map(|&time| f64::from(time).powi(4)).sum::<f64>().sqrt().sqrt() as f32
}
