//! The kernel's shared memory.

use super::{Knobs, producer::TASK_BYTES, stretch};
use crate::{
    arch::Arch,
    kernels::{arguments::SharedMemory, invariant, packed::JOB_BYTES},
    plan::Constant,
    problem::Problem,
};

const BIAS_STAGES: u32 = 2;
/// More than all that follows the tiles.
const SMALL_BYTES: u32 = 1024;

impl Knobs {
    /// Appends the offsets, and returns the size.
    pub(super) fn lay_out(&self, problem: &Problem, constants: &mut Vec<(&'static str, Constant)>) -> u32 {
        let tile_bytes = |rows: u32, row_bytes: u32| rows * row_bytes.next_multiple_of(128);
        let [of_k, of_v] =
            [problem.head_dim(), problem.head_dim_v()].map(|dim| dim * problem.k.dtype.bytes());
        let [q_bytes, k_bytes, v_bytes] = [(self.block_q, of_k), (self.block_k, of_k), (self.block_k, of_v)]
            .map(|it| tile_bytes(it.0, it.1));
        let bias_bytes = if self.bias_shared { tile_bytes(self.block_q, 2 * self.block_k) } else { 0 };
        // An 8-bit V only passes through its buffers, on its way to being transposed.
        let (v_stages, transposed_bytes) = if problem.is_fp8() {
            (self.stages - 1, self.block_k.next_power_of_two() * of_v)
        } else {
            (self.stages, 0)
        };
        let (task_bytes, producer_warps) = match problem.is_packed() || self.tiles_per_sm > 0 {
            _ if problem.is_on_cache() => (TASK_BYTES, self.cache_producer(problem).warps()),
            true => (JOB_BYTES, 1),
            false => (16, 1),
        };
        let mut shared = SharedMemory::default();
        constants.extend([
            ("Q_BYTES", q_bytes.into()),
            ("K_BYTES", k_bytes.into()),
            ("V_BYTES", v_bytes.into()),
            ("V_STAGES", v_stages.into()),
            ("BIAS_BYTES", bias_bytes.into()),
            ("BIAS_STAGES", BIAS_STAGES.into()),
            ("Q_AT", shared.take(self.q_stages * q_bytes)),
            ("K_AT", shared.take(self.stages * k_bytes)),
            ("V_AT", shared.take(v_stages * v_bytes)),
            ("TRANSPOSED_AT", shared.take(self.stages * transposed_bytes)),
        ]);
        let panels = self.output_panels(problem, shared.bytes);
        constants.extend([
            ("O_PANELS", panels.into()),
            ("O_AT", shared.take(panels * tile_bytes(self.block_q, 1))),
            ("BIAS_AT", shared.take(BIAS_STAGES * bias_bytes)),
            ("TASKS_AT", shared.take(task_bytes * self.q_stages)),
            ("Q_BARRIERS_AT", shared.take(16 * self.q_stages)),
            ("K_BARRIERS_AT", shared.take(16 * self.stages)),
            ("V_BARRIERS_AT", shared.take(16 * v_stages)),
            ("BIAS_BARRIERS_AT", shared.take(16 * BIAS_STAGES)),
        ]);
        if problem.is_fp8() {
            constants.push(("TRANSPOSED_BARRIERS_AT", shared.take(16 * self.stages)));
            constants.push(("HAS_VALUES_AT", shared.take(16)));
        }
        constants.push(("BLOCKS_AT", shared.take(4 * producer_warps * self.stages)));
        shared.bytes
    }

    /// Those that the output passes through, and as many more as fit and the fp32 sums of earlier stretches need.
    fn output_panels(&self, problem: &Problem, taken: u32) -> u32 {
        let of_output = if self.o_shared { problem.head_dim_v().div_ceil(64) } else { 0 };
        let of_sums = if invariant::is_stretched(problem, stretch(problem)) {
            problem.head_dim_v().div_ceil(32)
        } else {
            0
        };
        let spare = Arch::SM_90.shared_bytes().saturating_sub(taken + SMALL_BYTES) / (128 * self.block_q);
        of_output.max(of_sums.min(spare))
    }
}
