//! The `portable` family: any layout, head dim and GPU, and fp32.

use super::{
    Config, Family, Knob,
    arguments::vary,
    config::{SWITCH, knobs},
    mask,
    warp_kernel::WarpKernel,
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    plan::Program,
    problem::{DType, Problem},
};

pub struct Portable;

knobs! {
    /// Query rows in a tile.
    block_q: u32 = &[64, 16, 32, 128, 256],
    /// Keys in a block.
    block_k: u32 = &[64, 16, 32, 128],
    /// Rows that one warp owns. With 32, each value read from shared memory is used twice.
    warp_rows: u32 = &[16, 32],
    /// Buffers that pieces of K and V pass through.
    stages: u32 = &[2, 3, 4],
    /// Tiles in a thread block: for short queries, several heads.
    teams: u32 = &[1, 2, 4],
    /// A mask tensor is scanned first, so that hidden blocks are skipped.
    scan: bool = SWITCH,
}

impl Knobs {
    fn kernel(&self) -> WarpKernel {
        WarpKernel {
            warps: self.block_q / self.warp_rows,
            row_tiles: self.warp_rows / 16,
            block_k: self.block_k,
            stages: self.stages,
            teams: self.teams,
            scan: self.scan,
            packing: None,
        }
    }
}

/// The smallest tile that covers `length`, within `16..=most`.
fn covering(length: u32, most: u32) -> u32 {
    length.next_power_of_two().clamp(16, most)
}

impl Family for Portable {
    fn name(&self) -> &'static str {
        "portable"
    }

    fn knobs(&self) -> &'static [Knob] {
        Knobs::ALL
    }

    fn supports(&self, problem: &Problem, _: &Target) -> Result<()> {
        ensure!(!problem.k.dtype.is_fp8(), Unsupported, "portable takes no fp8 K and V");
        Ok(())
    }

    fn default_config(&self, problem: &Problem, target: &Target) -> Config {
        let fills_gpu = problem.rows() >= 256 * u64::from(target.sm_count);
        let narrow = problem.head_dim().max(problem.head_dim_v()) * problem.dtype().bytes() <= 256;
        let block_q = covering(problem.len_q(), if fills_gpu || !narrow { 128 } else { 64 });
        let mut knobs = Knobs {
            block_q,
            block_k: covering(
                problem.len_k(),
                if problem.dtype() == DType::F32 || !narrow { 32 } else { 64 },
            ),
            warp_rows: if block_q == 128 && problem.head_dim_v() <= 64 { 32 } else { 16 },
            stages: 3,
            teams: 1,
            scan: mask::scan_pays(problem),
        };
        // The smallest of these fits every head dim on every GPU.
        while knobs.kernel().check(problem, target).is_err() {
            match knobs {
                Knobs { stages: 3.., .. } => knobs.stages = 2,
                Knobs { block_k: 64.., .. } => knobs.block_k = 32,
                Knobs { warp_rows: 32, .. } => knobs.warp_rows = 16,
                Knobs { block_q: 64.., .. } => knobs.block_q /= 2,
                Knobs { block_k: 32, .. } => knobs.block_k = 16,
                Knobs { block_q: 32, .. } => knobs.block_q = 16,
                _ => break,
            }
        }
        knobs.into_config(&Self)
    }

    fn search_space(&self, problem: &Problem, target: &Target) -> Vec<Config> {
        let mut space = vec![Knobs::of(&self.default_config(problem, target))];
        // Warp products reach half the rate of warpgroup products, so they compete only while latency rules.
        if super::hopper::serves_large(problem, target) {
            return Vec::new();
        }
        let (block_q, block_k) = (covering(problem.len_q(), 128), covering(problem.len_k(), 64));
        vary(&mut space, &[block_q, (block_q / 2).max(16)], |knobs, value| knobs.block_q = value);
        vary(&mut space, &[block_k, (block_k / 2).max(16)], |knobs, value| knobs.block_k = value);
        vary(&mut space, &[16, 32], |knobs, value| knobs.warp_rows = value);
        vary(&mut space, &[2, 3], |knobs, value| knobs.stages = value);
        if problem.len_q() <= 64 {
            vary(&mut space, &[1, 2, 4], |knobs, value| knobs.teams = value);
        }
        vary(&mut space, mask::scan_choices(problem), |knobs, value| knobs.scan = value);
        space.into_iter().map(|knobs| knobs.into_config(&Self)).collect()
    }

    fn program(&self, problem: &Problem, config: &Config, target: &Target) -> Result<Program> {
        let knobs = Knobs::of(config);
        ensure!(knobs.block_q >= knobs.warp_rows, Unsupported, "block_q is smaller than warp_rows");
        knobs.kernel().program(problem, target)
    }
}
