//! About how long a config takes. A lone warp waits for each block, so too few splits leave memory idle;
//! too many cost a second launch, or a last wave that is mostly empty.

use crate::{
    arch::Target,
    kernels::{
        arguments::keys_in_reach,
        estimate::{Memory, PADDED_SHARE, is_padded, overlapped},
        portions::Portions,
        warp_kernel::WarpKernel,
    },
    problem::{DType, Problem},
};

const START_US: f32 = 1.4;
/// A block's arithmetic: a fixed part, and one for each element of K and V in half precision.
const BLOCK_US: f32 = 0.14;
const ELEMENT_US: f32 = 2.9e-5;
/// For each doubling of the teams, and each column of V.
const MERGE_US: f32 = 0.0043;
/// The second launch, and each partial result that it reads for a row.
const COMBINE_US: f32 = 1.9;
const PART_US: f32 = 0.01;
/// What splits that follow key lengths cost more, even where none is needed.
const PORTIONS_US: f32 = 2.6;
const SM_BYTES_PER_US: f32 = 71e3;
/// As many as the registers of the narrowest kernels allow.
const WARPS_PER_SM: u32 = 16;
/// The share of a wave's time that is lost as the last of several drains.
const DRAIN: f32 = 0.04;
const CROWDING: f32 = 0.45;
/// So many splits on an SM keep memory busy. Each further one scatters its reads, and costs a share of its rate.
const AMPLE_SPLITS: f32 = 4.0;
const SCATTERING: f32 = 0.015;
/// A bound on key lengths may be far too large, so a config must also suit sequences of so many keys.
const FEW_KEYS: u32 = 1024;

pub fn microseconds(kernel: &WarpKernel, problem: &Problem, target: &Target) -> f32 {
    let keys = keys_in_reach(problem);
    let portions = Portions::of(problem, kernel.tiling(), [kernel.splits(), kernel.teams], target);
    let portions_us = if portions.is_some_and(|it| it.may_split()) { PORTIONS_US } else { 0.0 };
    let at_bound = portions_us + with_keys(kernel, [kernel.splits(), keys], problem, target);
    if !problem.rules.key_lengths || keys <= FEW_KEYS {
        return at_bound;
    }
    let splits = kernel.splits().min(FEW_KEYS / kernel.block_k);
    (at_bound * (portions_us + with_keys(kernel, [splits, FEW_KEYS], problem, target))).sqrt()
}

fn with_keys(kernel: &WarpKernel, [splits, keys]: [u32; 2], problem: &Problem, target: &Target) -> f32 {
    let key_elements = (problem.head_dim() + problem.head_dim_v()) as f32;
    let tiles = kernel.teams_per_split(problem) as f32;
    let share = if is_padded(problem) { PADDED_SHARE } else { 1.0 };
    let bytes = tiles * share * keys as f32 * key_elements * problem.k.dtype.bytes() as f32;
    let memory = Memory::holding(bytes);

    let effort = match problem.k.dtype {
        DType::F32 => 4.0,
        dtype if dtype.is_fp8() => 2.0,
        _ => 1.0,
    };
    let block_us = BLOCK_US
        + ELEMENT_US * effort * kernel.block_k as f32 * key_elements
        + memory.latency_us / (kernel.stages - 1) as f32;
    let split_us = keys.div_ceil(kernel.block_k).div_ceil(splits) as f32 * block_us;
    let merge_us = MERGE_US * (kernel.teams.ilog2() * problem.head_dim_v()) as f32;

    let (parts, sm_count) = (splits / kernel.teams, target.sm_count as f32);
    let (thread_blocks, slots) = (tiles * parts as f32, sm_count * resident(kernel, problem, target) as f32);
    let wave_us = |count: f32| {
        let each = bytes / thread_blocks;
        let fullest_sm_us = (count / sm_count).ceil() * each / SM_BYTES_PER_US;
        let surplus = (count * kernel.teams as f32 / sm_count - AMPLE_SPLITS).clamp(0.0, AMPLE_SPLITS);
        let scattered = if memory.is_cached || is_padded(problem) { 1.0 } else { 1.0 + SCATTERING * surplus };
        START_US
            + merge_us
            + overlapped([split_us, fullest_sm_us, scattered * count * each / memory.bytes_per_us])
    };
    let full_waves = (thread_blocks / slots).ceil() - 1.0;
    let drain = if full_waves > 0.0 { DRAIN } else { 0.0 };
    let waves_us = (full_waves + drain) * wave_us(slots) + wave_us(thread_blocks - full_waves * slots);
    if parts > 1 {
        // Partial results are written and read in fp32.
        let part_bytes = 8.0 * problem.rows() as f32 * problem.head_dim_v() as f32;
        return waves_us + COMBINE_US + parts as f32 * (PART_US + part_bytes / memory.bytes_per_us);
    }
    // A launch that starts beside one like it gets the slots that are free. If those are too few for
    // all its thread blocks, it ends up crowded on some of the SMs.
    let spare = slots / thread_blocks - 1.0;
    waves_us * if spare < 1.0 { 1.0 + CROWDING * spare.clamp(0.0, 0.5) } else { 1.0 }
}

/// The thread blocks that an SM holds at once.
fn resident(kernel: &WarpKernel, problem: &Problem, target: &Target) -> u32 {
    let by_memory = target.arch.blocks_in_shared(kernel.shared_bytes(problem));
    by_memory.min(WARPS_PER_SM / (kernel.teams * kernel.warps)).max(1)
}
