//! About how long a launch on warp products takes, in fp16 or bf16.
//!
//! A warp's instructions take turns with those of the SM's other warps. Where the SM has few, their latency rules.

use super::estimate::{Load, Walks};
use crate::{arch::Target, problem::Problem};

// A warp's time, for each: term of a product, element of an operand, and score.
const PRODUCT_US: f32 = 2e-6;
const OPERAND_US: f32 = 1.1e-5;
const SCORE_US: f32 = 4.7e-5;
const GRADIENT_US: f32 = 7.5e-5;
/// What dropout or a mask adds to a score.
const DRAW_US: f32 = 2.4e-4;
// For each element of a block: copying it, and making and adding its dQ.
const COPY_US: f32 = 1.1e-5;
const DQ_US: f32 = 2.9e-4;
const ADDING_US: f32 = 7.5e-5;
const STEP_US: f32 = 0.065;
// Once in a job: for each element of the tile, and each score of a block at its edge.
const ROW_US: f32 = 1.2e-4;
const EDGE_US: f32 = 8e-5;
const STEP_LATENCY_US: f32 = 0.145;
const JOB_LATENCY_US: f32 = 0.5;
/// What others gain of the time of a warp that has no rows.
const IDLE_SAVING: f32 = 0.35;
const OTHER_REGISTERS: f32 = 23.0;

/// One thread block's step, and its job's start and end.
pub struct WarpWork {
    pub warps: u32,
    pub warp_rows: u32,
    pub columns: u32,
    /// The warps that share those.
    pub column_warps: u32,
    /// The sum of the depths or widths of a step's products.
    pub depth: u32,
    /// Of those, the part for which a warp's own rows are loaded too.
    pub loaded_depth: u32,
    /// Of each column: what is copied into shared memory.
    pub column_width: u32,
    /// Of each column, for a block's dQ: the width of that product, and whether it is added to sums.
    pub dq: (u32, bool),
    pub is_backward: bool,
    /// Of a thread, for its fragments.
    pub registers: u32,
    pub shared_bytes: u32,
}

impl WarpWork {
    pub fn load(&self, walks: Walks, problem: &Problem, target: &Target) -> Load {
        let [warps, rows, columns, sharers] =
            [self.warps, self.warp_rows, self.columns / self.column_warps, self.column_warps]
                .map(|it| it as f32);
        let (dq_width, adds_dq) = (self.dq.0 as f32, f32::from(self.dq.1));
        let score_us = if self.is_backward { GRADIENT_US } else { SCORE_US }
            + f32::from(problem.dropout() > 0.0 || problem.mask.is_some()) * DRAW_US;
        let products = PRODUCT_US * rows * columns * (self.depth as f32 + dq_width);
        let operands = columns * self.depth as f32 + rows * self.loaded_depth as f32;
        let computing = products + OPERAND_US * operands + score_us * rows * columns;
        let copies = COPY_US * self.column_width as f32 + dq_width * (DQ_US + adds_dq * ADDING_US);
        let step_us = STEP_US + copies * columns * sharers / warps;
        let ends_us = ROW_US * rows * self.depth as f32 / sharers + EDGE_US * rows * columns;

        let busy = 1.0 - IDLE_SAVING * (1.0 - walks.filled);
        // A warp with two fragments has products to issue while it waits for others.
        let waiting = if self.warp_rows > 16 && !self.is_backward { 0.7 } else { 1.0 };
        let job_us = |sharing: f32, steps: f32| {
            // An SM has four schedulers.
            let crowd = sharing * warps / 4.0;
            let time = |own: f32, mean: f32, latency: f32| (crowd * mean).hypot(own * waiting + latency);
            time(ends_us, busy * ends_us, JOB_LATENCY_US)
                + steps * time(computing + step_us, busy * computing + step_us, STEP_LATENCY_US)
        };
        let jobs = (walks.jobs / target.sm_count as f32).ceil();
        let sharing = self.resident(target).min(jobs);
        let last_wave_us = if jobs % sharing > 0.0 { job_us(jobs % sharing, walks.mean) } else { 0.0 };
        let all_us = (jobs / sharing).floor() * job_us(sharing, walks.mean) + last_wave_us;
        // The longest job outlasts those beside it.
        Load::of(walks, target, all_us / jobs, job_us(0.5 * (1.0 + sharing), walks.longest))
    }

    /// The thread blocks that an SM holds.
    fn resident(&self, target: &Target) -> f32 {
        let registers = (1.03 * self.registers as f32 + OTHER_REGISTERS).min(255.0);
        let by_registers = (2048.0 / registers / self.warps as f32).floor();
        let by_memory = target.arch.blocks_in_shared(self.shared_bytes);
        by_registers.min(by_memory as f32).max(1.0)
    }
}
