//! The `hopper-fp32-backward` family: gradients in fp32 on warpgroup products, on sm_90.

use super::{
    hopper::supports_gradients,
    pass::{Assembly, Deal, FEWEST_STEPS, Pass, TAIL_WAVES},
    prepared::{GROUP_BYTES, Sums},
};
use crate::{
    arch::Target,
    error::Result,
    kernels::{
        Config, Family, Knob,
        arguments::{Arguments, SharedLayout, SharedMemory, Tiling, first_fitting, has_long_sides, vary},
        config::{SWITCH, knobs},
        fp32::{fills_tiles, geometry, supports_operands, tile_bytes},
        mask,
        packed::ANY_LENGTH,
        warp_kernel::SECTION_BYTES,
    },
    plan::{Program, Value},
    problem::Problem,
};

pub struct HopperFp32Backward;

knobs! {
    /// The most queries or keys in a tile: 64 for each consumer warpgroup. A pass takes 64 if 128 do not fit.
    tile_rows: u32 = &[128, 64],
    /// Keys or queries in a block.
    block_columns: u32 = &[64, 32],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
}

impl Knobs {
    /// With the tallest tiles that fit.
    fn tiling(&self, pass: Pass, problem: &Problem) -> (Tiling, SharedLayout) {
        let tilings = [self.tile_rows, 64].map(|rows| pass.tiling(problem, rows, self.block_columns));
        let fitting = |tiling| Some((tiling, lay_out(pass, tiling, problem)?));
        tilings.into_iter().find_map(fitting).expect("one consumer always fits")
    }
}

/// Whether dK and dV fit the registers together.
fn is_narrow(problem: &Problem) -> bool {
    problem.widest_head_dim() <= 64
}

fn lay_out(pass: Pass, tiling: Tiling, problem: &Problem) -> Option<SharedLayout> {
    let (rows, columns) = (tiling.tile_rows(), tiling.block_columns());
    let (dim, dim_v) = (problem.head_dim(), problem.head_dim_v());
    first_fitting([(2, 2), (2, 1), (1, 1)].map(|(qk_stages, vdo_stages)| {
        let mut shared = SharedMemory::default();
        let constants = vec![
            ("QK_STAGES", qk_stages.into()),
            ("VDO_STAGES", vdo_stages.into()),
            ("ROW_QK_AT", shared.take(tile_bytes(rows, dim))),
            ("ROW_VDO_AT", shared.take(u32::from(pass.makes_dqk()) * tile_bytes(rows, dim_v))),
            ("COLUMN_QK_AT", shared.take(qk_stages * tile_bytes(columns, dim))),
            ("COLUMN_VDO_AT", shared.take(vdo_stages * tile_bytes(columns, dim_v))),
            ("STATS_AT", shared.take(qk_stages * columns / 16 * GROUP_BYTES)),
            ("QK_BARRIERS_AT", shared.take(16 * qk_stages)),
            ("VDO_BARRIERS_AT", shared.take(16 * vdo_stages)),
        ];
        (shared.bytes, constants)
    }))
}

fn attach_inputs(pass: Pass, problem: &Problem, arguments: &mut Arguments) {
    let names = ["row_qk", "row_vdo", "column_qk", "column_vdo"];
    let tensors = pass.inputs().map(|it| Value::tensor(it, &problem.tensor(it)));
    arguments.params.extend(names.into_iter().zip(tensors));
}

impl Family for HopperFp32Backward {
    fn name(&self) -> &'static str {
        "hopper-fp32-backward"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn decisive_knobs(&self) -> [&'static [&'static str]; 2] {
        [&["scan", "tile_rows"], &[]]
    }

    fn is_backward(&self) -> bool {
        true
    }

    fn is_fastest_at_scale(&self) -> bool {
        true
    }

    fn is_far_ahead(&self, problem: &Problem, target: &Target) -> bool {
        self.suits(problem, target) && has_long_sides(problem)
    }

    fn supports(&self, problem: &Problem, target: &Target) -> Result<()> {
        supports_operands(problem, target, &Pass::Queries.inputs())?;
        supports_gradients(problem)
    }

    fn suits(&self, problem: &Problem, _: &Target) -> bool {
        let typical = problem.typical();
        let shortest = if problem.widest_head_dim() <= 32 { 128 } else { 64 };
        typical.len_q().max(typical.len_k()) > shortest && fills_tiles(problem)
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        // Dropout and functions need the registers that a wider block takes.
        let is_plain = problem.dropout() == 0.0 && problem.functions.is_none();
        let tiles =
            [Pass::Queries, Pass::Keys].map(|it| it.tiling(problem, 64, 64).tiles(&problem.typical()));
        let is_low = tiles[0].saturating_add(tiles[1]) <= target.sm_count;
        Knobs {
            tile_rows: if is_low { 64 } else { 128 },
            block_columns: if is_plain && is_narrow(problem) && !is_low { 64 } else { 32 },
            scan: mask::scan_pays(problem),
        }
        .into_config(&Self)
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let mut space = vec![Knobs::of(&self.default_config(problem, target))];
        vary(&mut space, &[128, 64], |knobs, value| knobs.tile_rows = value);
        vary(&mut space, &[64, 32], |knobs, value| knobs.block_columns = value);
        vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let knobs = Knobs::of(config);
        let mut assembly = Assembly::new(problem, target, knobs.scan, knobs.block_columns, Sums::default())?;
        let passes = Vec::from_iter(Pass::all(problem, is_narrow(problem)));
        for &pass in &passes {
            let (tiling, (shared_bytes, offsets)) = knobs.tiling(pass, problem);
            let deal = Deal {
                tiling,
                slots: target.sm_count,
                passes: passes.len() as u32,
                takes_any_splits: true,
                section_bytes: SECTION_BYTES,
                tail_waves: TAIL_WAVES,
                lengths: ANY_LENGTH,
                fewest_steps: FEWEST_STEPS,
            };
            assembly.add_pass(pass, deal, |mut arguments, jobs| {
                arguments.constants.extend(offsets);
                attach_inputs(pass, problem, &mut arguments);
                arguments.launch("hopper_fp32_backward", target, geometry(tiling, jobs, shared_bytes))
            })?;
        }
        assembly.finish()
    }
}
