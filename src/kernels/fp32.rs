//! The `hopper-fp32` family: warpgroup products on the bf16 parts of fp32 numbers, on sm_90.

use super::{
    Config, Family, Knob,
    arguments::{
        Arguments, Geometry, Sections, SharedLayout, SharedMemory, Tiling, first_fitting, has_long_sides,
        vary,
    },
    config::{SWITCH, knobs},
    mask::{self, MaskSource},
    packed::{ANY_LENGTH, Jobs},
    warp_kernel::SECTION_BYTES,
};
use crate::{
    arch::{Arch, Target},
    error::{Result, ensure},
    plan::{Program, Value},
    problem::{DType, Operand, Problem},
};

pub struct HopperFp32;

knobs! {
    /// Query rows in a tile: 64 for each consumer warpgroup.
    block_q: u32 = &[128, 64],
    /// Keys in a block.
    block_k: u32 = &[64, 32],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
}

/// Of the three parts of a tile, as `fp32_tiles.cuh` lays them out.
pub(super) fn tile_bytes(rows: u32, dim: u32) -> u32 {
    3 * rows * 2 * dim.next_multiple_of(64)
}

/// What `fp32_tiles.cuh` needs of the tensors that it loads. `products.cuh` gives the same scores at these head dims.
pub(super) fn supports_operands(problem: &Problem, target: &Target, operands: &[Operand]) -> Result<()> {
    ensure!(target.arch == Arch::SM_90, Unsupported, "hopper-fp32 needs sm_90, not {}", target.arch);
    ensure!(problem.k.dtype == DType::F32, Unsupported, "hopper-fp32 takes fp32, not {}", problem.k.dtype);
    ensure!(!problem.is_on_cache(), Unsupported, "hopper-fp32 takes no cache");
    for dim in [problem.head_dim(), problem.head_dim_v()] {
        ensure!(
            (16..=128).contains(&dim),
            Unsupported,
            "hopper-fp32 takes head dims of 16 to 128, not {dim}"
        );
    }
    for &operand in operands {
        ensure!(
            problem.tensor(operand).vector_bytes() == 16,
            Unsupported,
            "hopper-fp32 needs contiguous rows aligned to 16 bytes, which {operand:?} lacks"
        );
    }
    Ok(())
}

/// Of a kernel with a loader, and a consumer for every 64 rows.
pub(super) fn geometry(tiling: Tiling, blocks: u32, shared_bytes: u32) -> Geometry {
    Geometry { blocks, threads: 128 + 2 * tiling.tile_rows(), shared_bytes, wants_l1: true }
}

/// Whether a usual query sees keys enough to fill much of a block, in a sequence that fills much of a tile.
pub(super) fn fills_tiles(problem: &Problem) -> bool {
    let typical = problem.typical();
    let (len_q, len_k) = (typical.len_q(), typical.len_k());
    typical.rules.visible(len_q / 2, len_q, len_k).len() > 32 && problem.mean_lengths()[0] > 32
}

impl Knobs {
    fn lay_out(&self, problem: &Problem) -> Option<SharedLayout> {
        first_fitting([(2, 2), (2, 1), (1, 1)].map(|(k_stages, v_stages)| {
            let mut shared = SharedMemory::default();
            let constants = vec![
                ("K_STAGES", k_stages.into()),
                ("V_STAGES", v_stages.into()),
                ("Q_AT", shared.take(tile_bytes(self.block_q, problem.head_dim()))),
                ("K_AT", shared.take(k_stages * tile_bytes(self.block_k, problem.head_dim()))),
                ("V_AT", shared.take(v_stages * tile_bytes(self.block_k, problem.head_dim_v()))),
                ("K_BARRIERS_AT", shared.take(16 * k_stages)),
                ("V_BARRIERS_AT", shared.take(16 * v_stages)),
            ];
            (shared.bytes, constants)
        }))
    }
}

impl Family for HopperFp32 {
    fn name(&self) -> &'static str {
        "hopper-fp32"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["scan", "block_q"], &[]]
    }

    fn for_backward(&self) -> &'static dyn Family {
        &super::backward::HopperFp32Backward
    }

    fn is_fastest_at_scale(&self) -> bool {
        true
    }

    fn is_far_ahead(&self, problem: &Problem, target: &Target) -> bool {
        self.suits(problem, target) && has_long_sides(problem)
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        supports_operands(problem, target, &[Operand::Q, Operand::K, Operand::V])
    }

    fn suits(&self, problem: &Problem, target: &Target) -> bool {
        let typical = problem.typical();
        let is_narrow = problem.widest_head_dim() <= 32;
        // The other family is half as fast, but splits keys where tiles leave SMs idle.
        let tiles = Tiling::by_queries(64, 64).tiles(&typical);
        let lacks_splits = typical.len_k() >= 512 && 3 * u64::from(tiles) < 2 * u64::from(target.sm_count);
        typical.len_q() > if is_narrow { 128 } else { 64 } && fills_tiles(problem) && !lacks_splits
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        let typical = problem.typical();
        let is_low = typical.len_q() <= 64 || Tiling::by_queries(64, 64).tiles(&typical) <= target.sm_count;
        Knobs { block_q: if is_low { 64 } else { 128 }, block_k: 64, scan: mask::scan_pays(problem) }
            .into_config(&Self)
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let mut space = vec![Knobs::of(&self.default_config(problem, target))];
        vary(&mut space, &[128, 64], |knobs, value| knobs.block_q = value);
        vary(&mut space, &[64, 32], |knobs, value| knobs.block_k = value);
        vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let (knobs, mut program) = (Knobs::of(config), Program::default());
        let tiling = Tiling::by_queries(knobs.block_q, knobs.block_k);
        let mut arguments = Arguments::for_attention(problem, tiling);
        let (shared_bytes, offsets) = knobs.lay_out(problem).expect("one stage always fits");
        arguments.constants.extend(offsets);

        let sections = Sections::new(SECTION_BYTES, target);
        let jobs = Jobs::new(problem, tiling, ANY_LENGTH, sections, target, &mut program)?;
        jobs.attach(problem, &mut arguments);
        MaskSource::new(problem, knobs.scan, target, &mut program)?.attach(
            tiling,
            &mut program,
            &mut arguments,
        )?;
        arguments.output_scale(problem);
        arguments.constants.push(("PACKS_HEADS", false.into()));
        let inputs = [Operand::Q, Operand::K, Operand::V];
        arguments.params.extend(inputs.map(|it| (it.name(), Value::tensor(it, &problem.tensor(it)))));
        program.steps.push(arguments.launch(
            "hopper_fp32_forward",
            target,
            geometry(tiling, jobs.tiles, shared_bytes),
        ));
        if let Some(listed) = jobs.listed {
            listed.fill_gaps(problem, target, &mut program);
        }
        Ok(program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ProblemBuilder, kernels};

    #[test]
    fn calls_that_would_leave_its_tiles_empty_stay_on_warp_products() {
        let is_chosen = |call: &ProblemBuilder| {
            let config = kernels::default_config(&call.build().unwrap(), &Target::typical(Arch::SM_90));
            config.unwrap().family().name().starts_with("hopper-fp32")
        };
        let long = Problem::builder(DType::F32, [32, 8, 4096, 64]);
        assert!(is_chosen(&long) && is_chosen(&long.clone().backward()));
        for sparse in [long.clone().len_k(16), long.window(8, 0)] {
            assert!(!is_chosen(&sparse) && !is_chosen(&sparse.backward()));
        }
        assert!(!is_chosen(&Problem::builder(DType::F32, [1, 8, 576, 64]).len_k(100_000)));
    }
}
