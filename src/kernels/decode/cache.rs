//! The family on a cache, where the device splits the keys.

use super::{Knobs, TEAMS, USUAL_PIPELINE};
use crate::{
    arch::Target,
    kernels::{
        arguments::{sharing_heads, vary},
        invariant,
        schedule::{is_decoding, usual_rows},
        warp_kernel::{Packing, WarpKernel},
    },
    problem::Problem,
};

pub fn kernel(knobs: &Knobs, problem: &Problem, target: &Target) -> WarpKernel {
    let heads = sharing_heads(problem);
    // A pair of warps holds a wide latent row, so that its scores are computed once.
    let dim_splits = if problem.is_latent() && problem.head_dim_v() > 256 { 2 } else { 1 };
    let mut kernel = WarpKernel {
        warps: usual_rows(problem).div_ceil(16).clamp(1, 8 / dim_splits).next_power_of_two(),
        dim_splits,
        row_tiles: 1,
        block_k: knobs.block_k,
        stages: knobs.stages,
        teams: knobs.teams,
        scan: false,
        packing: Some(Packing { heads, splits: knobs.teams, prefetch_keys: 0 }),
    };
    kernel.lower_to_fit(problem, target);
    kernel
}

/// As many teams as leave an SM three thread blocks, so that one's start hides behind the others' loads. But where
/// each SM gets only a job or a few, and their lengths differ, the longest needs an SM to itself to keep up.
pub fn rule_of_thumb(problem: &Problem, target: &Target) -> Knobs {
    let with = |(block_k, stages), teams| Knobs {
        block_k,
        stages,
        teams,
        tiles_per_sm: 4,
        prefetch_keys: 0,
        scan: false,
    };
    if problem.is_invariant() {
        return with((invariant::BLOCK_K, 2), 1);
    }
    let fits = |knobs: &Knobs| kernel(knobs, problem, target).check(problem, target).is_ok();
    let jobs = problem.sequences().saturating_mul(problem.heads_kv());
    let blocks = if (target.sm_count / 2..4 * target.sm_count).contains(&jobs) { 1 } else { 3 };
    let is_small = |knobs: &Knobs| {
        blocks * kernel(knobs, problem, target).shared_bytes(problem) <= target.arch.shared_bytes()
    };
    let shared = TEAMS.iter().rev().map(|&teams| with(USUAL_PIPELINE, teams)).filter(is_small);
    let alone = [USUAL_PIPELINE, (32, 2)].map(|pipeline| with(pipeline, 1));
    shared.chain(alone).find(fits).unwrap_or(with((16, 2), 1))
}

pub fn space(problem: &Problem, target: &Target) -> Vec<Knobs> {
    let mut space = vec![rule_of_thumb(problem, target)];
    let pipelines = [(16, 4), (32, 2), USUAL_PIPELINE, (32, 4), (32, 6), (64, 2), (64, 3)];
    vary(&mut space, &pipelines, |knobs, pipeline| (knobs.block_k, knobs.stages) = pipeline);
    vary(&mut space, if is_decoding(problem) { TEAMS } else { &[1] }, |knobs, value| knobs.teams = value);
    space
}
