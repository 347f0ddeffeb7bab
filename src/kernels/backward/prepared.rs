//! The first step of backward, and where it leaves its results.

use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::arguments::{Arguments, Geometry},
    plan::{Address, Program, Value},
    problem::{Operand, Problem},
};

/// The size of the statistics of 16 rows in `templates/attention/statistics.cuh`.
pub const GROUP_BYTES: u32 = 192;
/// One for each pass.
const COUNTERS: u32 = 3;

#[derive(Clone, Copy)]
pub struct Prepared {
    statistics: Address,
    /// Of one head.
    groups: u32,
    counters: Address,
    /// Zeros for dQ to be added to.
    pub sums: Address,
}

impl Prepared {
    /// For a kernel that reads forward's own statistics.
    pub fn none() -> Self {
        let nowhere = Operand::Workspace.into();
        Self { statistics: nowhere, groups: 0, counters: nowhere, sums: nowhere }
    }

    /// Adds the step. Each head's rows are padded to whole blocks, and each has `sums_width` sums.
    pub fn new(
        problem: &Problem,
        block_q: u32,
        sums_width: u32,
        target: &Target,
        program: &mut Program,
    ) -> Result<Self> {
        const THREADS: u32 = 256;
        let groups = problem.len_q().next_multiple_of(block_q) / 16;
        let all = u64::from(problem.batch() * problem.heads()) * u64::from(groups);
        ensure!(all < 1 << 30, Unsupported, "it has {all} tiles of 16 rows, more than a launch can number");
        let prepared = Self {
            statistics: program.reserve(all * u64::from(GROUP_BYTES)),
            groups,
            counters: program.reserve(4 * u64::from(COUNTERS)),
            sums: program.reserve(all * 64 * u64::from(sums_width)),
        };
        if all == 0 {
            return Ok(prepared);
        }

        let (dtype, out_grad) = (problem.dtype(), problem.tensor(Operand::OutGrad));
        let aligned = problem.out.vector_bytes() == 16 && out_grad.vector_bytes() == 16;
        let lanes = if aligned && problem.head_dim_v() * dtype.bytes() <= 32 { 2 } else { 8 };
        let mut arguments = Arguments::new();
        arguments.constants.extend([
            ("Element", dtype.into()),
            ("VECTOR", if aligned { 16 } else { dtype.bytes() }.into()),
            ("LANES", lanes.into()),
        ]);
        arguments.params.extend(prepared.params());
        arguments.params.extend([
            ("out", Value::tensor(Operand::Out, &problem.out)),
            ("out_grad", Value::tensor(Operand::OutGrad, &out_grad)),
            ("lse_grad", Value::Pointer(Operand::LseGrad.into())),
            ("counters", Value::Pointer(prepared.counters)),
            ("counter_count", Value::count(COUNTERS)),
            ("sums", Value::Pointer(prepared.sums)),
            ("sums_width", Value::count(sums_width)),
            ("groups", Value::count(all as u32)),
            ("heads", Value::count(problem.heads())),
            ("heads_divisor", Value::Divisor(problem.heads())),
            ("len_q", Value::count(problem.len_q())),
            ("head_dim_v", Value::count(problem.head_dim_v())),
        ]);
        let blocks = (all as u32).div_ceil(THREADS / lanes / 16);
        let geometry = Geometry { blocks, threads: THREADS, shared_bytes: 0, wants_l1: true };
        program.steps.push(arguments.launch("prepare_backward", target, geometry));
        Ok(prepared)
    }

    /// For `statistics.cuh`.
    pub fn params(&self) -> [(&'static str, Value); 3] {
        [
            ("stats", Value::Pointer(Operand::Stats.into())),
            ("prepared", Value::Pointer(self.statistics)),
            ("stats_groups", Value::Divisor(self.groups.max(1))),
        ]
    }

    /// A counter that starts at zero, where there are rows.
    pub fn counter(&self, pass: usize) -> Address {
        assert!(pass < COUNTERS as usize);
        Address { offset: self.counters.offset + 4 * pass as u64, ..self.counters }
    }
}
