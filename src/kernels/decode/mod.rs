//! The `decode` family: few queries on many keys, fp8 K and V, and any cache.

mod cache;
mod estimate;

use super::{
    Config, Family, Knob,
    arguments::{keys_in_reach, sharing_heads, vary},
    config::{SWITCH, knobs},
    fp32::HopperFp32,
    hopper::{self, Hopper},
    invariant, mask,
    schedule::{is_decoding, usual_rows},
    warp_kernel::{Packing, WarpKernel, can_prefetch},
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::Program,
    problem::Problem,
};

pub struct Decode;

const MAX_SPLITS: u32 = 256;
/// Of a head in one tile.
const MOST_QUERIES: u32 = 128;
const USUAL_TILES_PER_SM: &[u32] = &[2, 3, 4, 8, 16];
/// Keys in a block, and stages.
const USUAL_PIPELINE: (u32, u32) = (32, 3);
const TEAMS: &[u32] = &[1, 2, 4];

knobs! {
    /// Keys in a block.
    block_k: u32 = &[32, 16, 64],
    /// Buffers that pieces of K and V pass through.
    stages: u32 = &[4, 2, 3, 6, 8],
    /// Keys are split until each SM has about this many tiles.
    tiles_per_sm: u32 = &[4, 1, 2, 3, 6, 8, 12, 16, 32],
    /// Splits that share a thread block, and merge without a second launch.
    teams: u32 = TEAMS,
    /// Keys of each split that L2 fetches while the kernel before still runs.
    prefetch_keys: u32 = &[0, 16, 32, 64],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
}

fn packed_rows(problem: &Problem) -> u32 {
    sharing_heads(problem) * problem.len_q()
}

fn is_long_cache(problem: &Problem) -> bool {
    problem.len_k() >= 512 && problem.len_k() / 8 >= problem.len_q()
}

/// Whether warpgroup products have the call to themselves. `hopper` splits keys too, but for those of a packed batch.
fn is_for_hopper(problem: &Problem, target: &Target) -> bool {
    let is_tall =
        if problem.is_on_cache() { !is_decoding(problem) } else { problem.typical().len_q() > MOST_QUERIES };
    // 8-bit products split no keys but a cache's.
    let needs_splits = problem.is_fp8()
        && !problem.is_on_cache()
        && is_long_cache(&problem.typical())
        && problem.rows() < 32 * u64::from(target.sm_count);
    let is_for_fp32 = || HopperFp32.supports(problem, target).is_ok() && HopperFp32.suits(problem, target);
    is_tall && (is_for_fp32() || !needs_splits && Hopper.supports(problem, target).is_ok())
}

/// Both are worth timing there. A team of several warps is bound by its products, and on a cache TMA
/// keeps long walks fed.
fn is_likely_behind_hopper(problem: &Problem, target: &Target) -> bool {
    let is_likely = match problem.is_on_cache() {
        // Widening is more accurate, and keeps up with memory.
        _ if problem.is_fp8() => false,
        // A lone warp is slow over a whole stretch.
        true if problem.is_invariant() && problem.sequences() * problem.heads_kv() < 4 * target.sm_count => {
            true
        }
        true => usual_rows(problem) > 16 || problem.max_lengths()[1] > 2048,
        false => !problem.is_packed() && !problem.rules.key_lengths && hopper::rows_to_tile(problem) > 64,
    };
    is_likely && Hopper.supports(problem, target).is_ok()
}

impl Knobs {
    /// A team is as tall as the packed rows, so that K and V are read once, as far as that fits.
    fn kernel(&self, problem: &Problem, target: &Target) -> WarpKernel {
        let packing = Packing { heads: sharing_heads(problem), splits: 1, prefetch_keys: self.prefetch_keys };
        let problem = &problem.typical();
        let mut kernel = WarpKernel {
            warps: packed_rows(problem).div_ceil(16).next_power_of_two().min(8),
            dim_splits: 1,
            row_tiles: 1,
            block_k: self.block_k,
            stages: self.stages,
            teams: self.teams,
            scan: self.scan,
            packing: Some(packing),
        };
        kernel.lower_to_fit(problem, target);
        let wanted = u64::from(self.tiles_per_sm * target.sm_count) / kernel.teams_per_split(problem);
        let keys = keys_in_reach(problem);
        // A second launch costs as much as a few blocks.
        let worthwhile = if keys <= 128 { 1 } else { keys.div_ceil(self.block_k).min(MAX_SPLITS) };
        let splits = ((wanted as u32).min(worthwhile) / self.teams).max(1) * self.teams;
        WarpKernel { packing: Some(Packing { splits, ..packing }), ..kernel }
    }
}

impl Family for Decode {
    fn name(&self) -> &'static str {
        "decode"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["scan"], &["teams"]]
    }

    fn has_close_rule_of_thumb(&self) -> bool {
        true
    }

    /// A growing cache passes many records. It compiles few kernels if all have the rule of thumb's pipeline.
    fn serves_other_shapes(&self, config: &Config) -> bool {
        let Knobs { block_k, stages, .. } = Knobs::of(config);
        (block_k, stages) == USUAL_PIPELINE
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        ensure!(
            !problem.is_invariant()
                || problem.is_on_cache()
                || invariant::as_cache(problem, target).is_some(),
            Unsupported,
            "decode takes an invariant call only where it can split its keys"
        );
        let typical = problem.typical();
        ensure!(
            problem.is_on_cache()
                || typical.len_q() <= MOST_QUERIES
                || is_long_cache(&typical)
                || problem.k.dtype.is_fp8(),
            Unsupported,
            "decode takes up to {MOST_QUERIES} queries unless K and V are fp8 or eight times as long, not {}",
            typical.len_q()
        );
        Ok(())
    }

    fn suits(&self, problem: &Problem, target: &Target) -> bool {
        if is_for_hopper(problem, target) || is_likely_behind_hopper(problem, target) {
            return false;
        }
        let problem = &problem.typical();
        let tiles = problem.batch() * problem.heads() * problem.len_q().div_ceil(MOST_QUERIES);
        let needs_splits = problem.len_q() <= 32 || 2 * tiles <= target.sm_count;
        problem.is_on_cache()
            || problem.k.dtype.is_fp8() && Hopper.supports(problem, target).is_err()
            || problem.len_q() <= 4
            || is_long_cache(problem) && needs_splits
    }

    /// One pipeline, with the splits that should end first.
    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        if problem.is_on_cache() {
            return cache::rule_of_thumb(problem, target).into_config(&Self);
        }
        let scan = mask::scan_pays(problem);
        let prefetch_keys = if can_prefetch(problem, scan, target) { 16 } else { 0 };
        let (block_k, stages) = USUAL_PIPELINE;
        let usual = Knobs { block_k, stages, tiles_per_sm: 4, teams: 1, prefetch_keys, scan };
        let fits = |kernel: &WarpKernel| kernel.check(problem, target).is_ok();
        let usual = if fits(&usual.kernel(problem, target)) {
            usual
        } else {
            Knobs { block_k: 16, stages: 2, ..usual }
        };
        let mut choices = vec![usual];
        vary(&mut choices, TEAMS, |knobs, value| knobs.teams = value);
        choices.retain(|knobs| knobs.teams == 1 || fits(&knobs.kernel(problem, target)));
        vary(&mut choices, USUAL_TILES_PER_SM, |knobs, value| knobs.tiles_per_sm = value);
        let typical = problem.typical();
        let time = |knobs: &Knobs| estimate::microseconds(&knobs.kernel(problem, target), &typical, target);
        choices.into_iter().min_by_key(|knobs| time(knobs).to_bits()).unwrap_or(usual).into_config(&Self)
    }

    fn estimate(&self, problem: &Problem, config: &Config, target: &Target) -> Option<f32> {
        let kernel = (!problem.is_on_cache()).then(|| Knobs::of(config).kernel(problem, target))?;
        Some(estimate::microseconds(&kernel, &problem.typical(), target))
    }

    fn with_other_splits(&self, config: &Config) -> Vec<Config> {
        let with = |&tiles_per_sm| Knobs { tiles_per_sm, ..Knobs::of(config) }.into_config(&Self);
        USUAL_TILES_PER_SM.iter().map(with).collect()
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let mut space = vec![Knobs::of(&self.default_config(problem, target))];
        let is_short =
            !problem.is_on_cache() && !self.suits(problem, target) && problem.max_lengths()[1] <= 128;
        if is_for_hopper(problem, target) || is_short {
            return Vec::new();
        }
        if problem.is_on_cache() {
            return cache::space(problem, target).into_iter().map(|knobs| knobs.into_config(&Self)).collect();
        }
        let pipelines = [(16, 4), USUAL_PIPELINE, (32, 4), (64, 3)];
        vary(&mut space, &pipelines, |knobs, (block_k, stages)| {
            (knobs.block_k, knobs.stages) = (block_k, stages)
        });
        vary(&mut space, USUAL_TILES_PER_SM, |knobs, value| knobs.tiles_per_sm = value);
        vary(&mut space, TEAMS, |knobs, value| knobs.teams = value);
        vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
        vary(&mut space, &[0, 16, 32, 64], |knobs, value| knobs.prefetch_keys = value);
        space.retain(|knobs| knobs.prefetch_keys == 0 || can_prefetch(problem, knobs.scan, target));
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        if problem.is_on_cache() {
            return cache::kernel(&Knobs::of(config), problem, target).program_on_cache(problem, target);
        }
        Knobs::of(config).kernel(problem, target).program(problem, target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arch::Arch, problem::DType, workload::Outline};

    /// The rule of thumb's splits and launches for one query of each of so many heads.
    fn plan(heads: u32, len_k: u32) -> (u32, usize) {
        let problem = Outline { len_k, ..Outline::new(DType::Bf16, [1, heads, 1, 64]) }.problem().unwrap();
        let target = Target::typical(Arch::SM_90);
        let kernel = Knobs::of(&Decode.default_config(&problem, &target)).kernel(&problem, &target);
        (kernel.splits(), kernel.program(&problem, &target).unwrap().launches().count())
    }

    #[test]
    fn a_long_cache_keeps_several_warps_of_every_sm_loading() {
        for heads in [4, 8, 50, 133, 200, 300] {
            let (splits, _) = plan(heads, 32768);
            assert!(heads * splits >= 3 * 132, "{splits} splits of {heads} heads");
        }
    }

    #[test]
    fn a_packed_step_needs_no_stated_maximum() {
        let step = Problem::builder(DType::Bf16, [1, 32, 256, 128]).heads_kv(8).len_k(1 << 20).packed(256);
        for builder in [step.clone(), step.clone().max_lengths(1, 4096), step.max_lengths(129, 4096)] {
            let config =
                crate::kernels::default_config(&builder.build().unwrap(), &Target::typical(Arch::SM_90));
            assert_eq!(config.unwrap().family().name(), "decode");
        }
    }

    #[test]
    fn many_queries_on_a_long_cache_fill_the_gpu_too() {
        for (dtype, arch, family) in [
            (DType::Bf16, "sm_90", "hopper"),
            (DType::F32, "sm_90", "decode"),
            (DType::Bf16, "sm_80", "decode"),
        ] {
            let target = Target::typical(arch.parse().unwrap());
            for (heads, len_q, len_k, dim) in
                [(4, 129, 131_072, 128), (1, 512, 50176, 64), (2, 1000, 16384, 256)]
            {
                let problem = Problem::builder(dtype, [1, heads, len_q, dim]).len_k(len_k).build().unwrap();
                let config = crate::kernels::default_config(&problem, &target).unwrap();
                let program = crate::kernels::program(&problem, &config, &target).unwrap();
                let blocks = program.launches().next().unwrap().blocks;
                assert!(
                    config.family().name() == family && 4 * blocks >= 3 * target.sm_count,
                    "{problem}: {config}"
                );
            }
        }
    }

    #[test]
    fn a_group_that_fills_a_warpgroup_goes_to_hopper() {
        let chunk = |len_q| Problem::builder(DType::Bf16, [49, 16, len_q, 128]).heads_kv(2).len_k(861);
        for (builder, family) in [
            (chunk(24), "hopper"),
            (chunk(2), "decode"),
            (chunk(6).paged(999, 16), "hopper"),
            (chunk(1).paged(999, 16), "decode"),
        ] {
            let config =
                crate::kernels::default_config(&builder.build().unwrap(), &Target::typical(Arch::SM_90));
            assert_eq!(config.unwrap().family().name(), family, "{builder:?}");
        }
    }

    #[test]
    fn a_short_cache_of_many_heads_needs_no_second_launch() {
        assert_eq!([57, 72, 112].map(|heads| plan(heads, 512)), [(4, 1); 3]);
    }
}
