//! What the families' estimates of time share.
//!
//! An estimate tells how well a config's tiles fit a shape and fill the GPU, which changes with every
//! length and batch size. Most constants are rounded fits to the tuner's times of all candidates on an
//! H100 and an H200; for `portable` and backward, on an H100. Those for fp32, fp8, masks and a lone
//! consumer are set by judgement. It only ranks configs, and is never shown or stored.

use super::arguments::{Tiling, group};
use crate::{arch::Target, problem::Problem};

/// A mask's contents and the key lengths are unknown at dispatch. This is the mean share of its keys that
/// a batch entry is taken to keep.
pub const PADDED_SHARE: f32 = 0.625;

/// The launch that merges splits of the keys.
pub const COMBINE_US: f32 = 2.5;

pub fn is_padded(problem: &Problem) -> bool {
    problem.rules.key_lengths || problem.mask.is_some_and(|mask| mask.strides[2] == 0)
}

/// Where a call's operands are, if it is repeated.
#[derive(Clone, Copy)]
pub struct Memory {
    pub bytes_per_us: f32,
    pub latency_us: f32,
    /// In L2.
    pub is_cached: bool,
}

impl Memory {
    pub fn holding(bytes: f32) -> Self {
        const L2_BYTES: f32 = 40e6;
        match bytes < L2_BYTES {
            true => Self { bytes_per_us: 5.3e6, latency_us: 0.48, is_cached: true },
            false => Self { bytes_per_us: 3.7e6, latency_us: 0.88, is_cached: false },
        }
    }

    /// Of a kernel that writes about as much as it reads.
    pub fn streaming_us(bytes: f32) -> f32 {
        1.36 * bytes / Self::holding(bytes).bytes_per_us
    }
}

/// The time of things that run side by side: the longest, and a little more where others come close.
pub fn overlapped<const N: usize>(times: [f32; N]) -> f32 {
    times.iter().map(|&time| f64::from(time).powi(4)).sum::<f64>().sqrt().sqrt() as f32
}

/// The jobs of one launch over the scores, and their lengths in steps.
#[derive(Clone, Copy)]
pub struct Walks {
    pub jobs: f32,
    pub mean: f32,
    pub longest: f32,
    /// The share of a tile's rows that exist.
    pub filled: f32,
}

impl Walks {
    pub fn of(problem: &Problem, tiling: Tiling, splits: u32) -> Self {
        /// Tiles of a head that are looked at. The others lie between them.
        const SAMPLES: u32 = 8;
        let (len_q, len_k, Tiling { block_q, block_k, .. }) = (problem.len_q(), problem.len_k(), tiling);
        let blocks = |tile: u32| {
            let [first, last] = [tile * block_q, ((tile + 1) * block_q).min(len_q) - 1]
                .map(|row| problem.rules.visible(row, len_q, len_k));
            last.end.div_ceil(block_k).saturating_sub(first.start / block_k) as f32
        };
        let (tiles, key_tiles) = (len_q.div_ceil(block_q), len_k.div_ceil(block_k));
        let samples = tiles.min(SAMPLES);
        let sampled: f32 = (0..samples).map(|it| blocks((2 * it + 1) * tiles / (2 * samples))).sum();
        let (mean, longest) = (sampled / samples as f32, blocks(tiles - 1));
        let (mean, longest, rows) = match tiling.key_heads {
            Some(heads) => {
                let turned = (group(problem, heads) * tiles) as f32 / key_tiles as f32;
                (mean * turned, longest * turned, len_k)
            }
            None => (mean, longest, len_q),
        };
        let kept = if is_padded(problem) { PADDED_SHARE } else { 1.0 };
        Self {
            jobs: tiling.tiles(problem) as f32 * splits as f32,
            mean: kept * mean / splits as f32,
            longest: (longest / splits as f32).ceil(),
            filled: rows.next_multiple_of(16) as f32 / rows.next_multiple_of(tiling.tile_rows()) as f32,
        }
    }
}

/// What a launch asks of the GPU. Launches that run side by side add up.
#[derive(Clone, Copy)]
pub struct Load {
    /// The jobs for each SM, and how long each keeps it busy on average.
    jobs: f32,
    job_us: f32,
    longest_us: f32,
}

impl Load {
    /// Of these launches together, which move `bytes` to and from memory.
    pub fn microseconds(loads: &[Self], bytes: f32, problem: &Problem) -> f32 {
        /// Where jobs differ in length, the last SM ends this many of them after the mean SM.
        const UNEVEN_TAIL: f32 = 0.35;
        let busy_us = match loads {
            [only] if !problem.is_uneven() => only.jobs.ceil() * only.job_us,
            _ => {
                let tail = loads.last().map_or(0.0, |it| UNEVEN_TAIL * it.jobs.min(1.0) * it.job_us);
                loads.iter().map(|it| it.jobs * it.job_us).sum::<f32>() + tail
            }
        };
        let longest_us = loads.iter().map(|it| it.longest_us).fold(0.0, f32::max);
        overlapped([busy_us.max(longest_us), Memory::streaming_us(bytes)])
    }

    pub fn of(walks: Walks, target: &Target, job_us: f32, longest_us: f32) -> Self {
        Self { jobs: walks.jobs / target.sm_count as f32, job_us, longest_us }
    }
}
