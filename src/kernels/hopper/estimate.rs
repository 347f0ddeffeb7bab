//! About how long a config takes: its tiles' work, padding included, in waves over the SMs.
//!
//! Work is counted in keys: what one consumer does for one key of a block.

use super::Knobs;
use crate::{
    arch::Target,
    kernels::estimate::{COMBINE_US, Memory, PADDED_SHARE, is_padded, overlapped},
    problem::Problem,
};

const START_US: f32 = 2.0;
/// The time of a key: for each column of a head, and for the softmax.
const COLUMN_US: f32 = 2.35e-5;
const SOFTMAX_US: f32 = 2e-3;
/// What transposing V and merging stretches add.
const FP8_PACE: f32 = 1.2;
const BLOCK_KEYS: f32 = 12.0;
/// What a consumer saves of a block that it sits out.
const IDLE_SAVING: f32 = 0.6;
/// Where tiles differ in length, the last SM ends this many mean tiles after the mean SM.
const UNEVEN_TAIL: f32 = 0.7;
/// Tiles of a head that are looked at. The others lie between them.
const SAMPLES: u32 = 8;

pub fn microseconds(knobs: &Knobs, problem: &Problem, target: &Target) -> f32 {
    // Of 16 bits.
    let columns = ((problem.head_dim().next_multiple_of(16) + problem.head_dim_v()) * problem.k.dtype.bytes())
        as f32
        / 4.0;
    let is_narrow = columns <= 64.0;
    // More consumers hide more of each other's softmax, and read K and V less often.
    let pace = match knobs.groups() {
        1 => 2.0,
        2 if is_narrow => 1.24,
        2 => 1.18,
        3 => 1.0,
        _ => 0.91,
    };
    let stalls = [
        (knobs.groups() == 1, 90.0),
        (!knobs.chain && !is_narrow, 12.0),
        (knobs.q_stages == 1 && !knobs.q_regs, 65.0),
        (!knobs.o_shared, 25.0),
    ];
    let tile_keys = 90.0 + stalls.iter().filter(|(applies, _)| *applies).map(|(_, keys)| keys).sum::<f32>();
    let key_us = knobs.groups() as f32 * (COLUMN_US * columns + SOFTMAX_US);
    let pace = if problem.is_fp8() { FP8_PACE * pace } else { pace };
    let tile_us = |blocks: f32| key_us * (tile_keys + pace * blocks * (knobs.block_k as f32 + BLOCK_KEYS));

    let pack = knobs.packed_heads(problem);
    let (heads, last) = (
        problem.batch() * problem.heads() / pack,
        problem.len_q().saturating_sub(1) / (knobs.block_q / pack),
    );
    let (samples, last_blocks) = (last.min(SAMPLES), blocks(knobs, problem, last));
    let middle_of = |sample: u32| ((2 * sample + 1) * last) / (2 * samples);
    let sampled: f32 = (0..samples).map(|sample| blocks(knobs, problem, middle_of(sample))).sum();
    let mean_blocks = (last_blocks + sampled * last as f32 / samples.max(1) as f32) / (last + 1) as f32;
    let splits = knobs.splits(problem, target) as f32;
    let waves = splits * heads as f32 * (last + 1) as f32 / target.sm_count as f32;
    let tile_us = |blocks: f32| tile_us(if splits > 1.0 { (blocks / splits).ceil() } else { blocks });
    let work_us = if problem.is_uneven() {
        let longest = last_blocks.max(blocks(knobs, problem, last.saturating_sub(1)));
        // In a single wave, no tile waits for another.
        let turns = if waves <= 1.0 { 1.0 } else { waves + UNEVEN_TAIL };
        tile_us(longest).max(tile_us(mean_blocks) * turns)
    } else {
        tile_us(mean_blocks) * waves.ceil()
    };

    let rows = problem.rows() as f32 + (problem.batch() * problem.k.sizes[1]) as f32 * problem.len_k() as f32;
    let bytes = 4.0 * columns * rows;
    let bytes_per_us = Memory::holding(bytes).bytes_per_us;
    // Partial results are written and read in fp32.
    let part_bytes = 8.0 * splits * problem.rows() as f32 * problem.head_dim_v() as f32;
    let combine_us = COMBINE_US + part_bytes / bytes_per_us;
    let us = START_US + overlapped([work_us, bytes / bytes_per_us]);
    if splits > 1.0 { us + combine_us } else { us }
}

/// The blocks of a head's tile, less what its consumers save by sitting some out.
fn blocks(knobs: &Knobs, problem: &Problem, tile: u32) -> f32 {
    let pack = knobs.packed_heads(problem);
    let (len_q, len_k, first_row) = (problem.len_q(), problem.len_k(), tile * knobs.block_q / pack);
    let first_key = problem.rules.visible(first_row, len_q, len_k).start;
    let start = first_key - first_key % if pack > 1 { 16 } else { knobs.block_k };
    let up_to = |end_row: u32| {
        let end = problem.rules.visible(end_row.min(len_q).saturating_sub(1), len_q, len_k).end;
        end.saturating_sub(start).div_ceil(knobs.block_k).max(1) as f32
    };
    let all = up_to(first_row + knobs.block_q / pack);
    if is_padded(problem) {
        return PADDED_SHARE * (all - 1.0) + 0.5 * (1.0 + PADDED_SHARE);
    }
    if problem.mask.is_some() {
        // Most masks with a row for each query are causal, and many hide the early keys as well.
        let end = (first_row + knobs.block_q).min(len_q) + len_k.saturating_sub(len_q);
        return all.min(end.div_ceil(knobs.block_k) as f32 - 0.5 * (first_row / knobs.block_k) as f32);
    }
    if knobs.groups() <= 2 && problem.rules.keys_after().is_none() || knobs.tiles_per_sm > 0 {
        return all;
    }
    let own = |row: u32| if row < len_q { up_to(row + 64 / pack) } else { 1.0 };
    let idle: f32 = (0..knobs.groups()).map(|group| all - own(first_row + 64 / pack * group)).sum();
    all - IDLE_SAVING * idle / knobs.groups() as f32
}

#[cfg(test)]
mod tests {
    use crate::{
        Causal, DType, Problem,
        arch::{Arch, Target},
        kernels::{self, Config},
    };

    /// On an H200, the shorter tiles took 1.36 and 1.44 times as long.
    #[test]
    fn causal_tiles_that_fit_one_wave_are_ahead_of_those_that_need_two() {
        for [batch, len_q, len_k] in [[5, 301, 301], [49, 24, 861]] {
            let call = Problem::builder(DType::Bf16, [batch, 16, len_q, 128]).heads_kv(2).len_k(len_k);
            let problem = call.causal(Causal::BottomRight).build().unwrap();
            let [short, tall] = ["block_q=128 block_k=128", "block_q=192 block_k=64"].map(|tiles| {
                let config: Config =
                    format!("hopper {tiles} q_stages=2 o_shared chain pack=8").parse().unwrap();
                kernels::estimate(&problem, &config, &Target::typical(Arch::SM_90)).unwrap()
            });
            assert!(short > 1.05 * tall, "{problem}: {short}, {tall}");
        }
    }
}
