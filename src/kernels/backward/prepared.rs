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

/// The fp32 sums of dQ, if a pass adds to any.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    /// Of each query.
    pub width: u32,
    /// In a packed batch, shorter sequences have none.
    pub shortest: u32,
    /// The pass clears them itself.
    pub are_cleared_late: bool,
}

#[derive(Clone, Copy)]
pub struct Prepared {
    statistics: Address,
    /// Of one head.
    pub groups: u32,
    counters: Address,
    /// For dQ to be added to.
    pub sums: Address,
    /// Zeros for a pass that clears the sums itself, one for each group.
    pub flags: Address,
}

impl Prepared {
    /// For a kernel that reads forward's own statistics.
    pub fn none() -> Self {
        let nowhere = Operand::Workspace.into();
        Self { statistics: nowhere, groups: 0, counters: nowhere, sums: nowhere, flags: nowhere }
    }

    /// The groups of 16 rows that a head has in the workspace, which are whole blocks. Each sequence of a packed
    /// batch starts a group, and eight more stay empty.
    fn groups(problem: &Problem, block_q: u32) -> u32 {
        let spare = if problem.is_packed() { problem.sequences() + 8 } else { 0 };
        (problem.len_q().div_ceil(16) + spare).next_multiple_of(block_q / 16)
    }

    /// Sums of dQ pad each sequence, which must not outweigh the tokens.
    pub fn pads_little(problem: &Problem) -> bool {
        Self::groups(problem, 16) <= 3 * problem.len_q().div_ceil(16) + 256
    }

    /// Adds the step.
    pub fn new(
        problem: &Problem,
        block_q: u32,
        sums: Sums,
        target: &Target,
        program: &mut Program,
    ) -> Result<Self> {
        const THREADS: u32 = 256;
        let groups = Self::groups(problem, block_q);
        let all = u64::from(problem.batch() * problem.heads()) * u64::from(groups);
        ensure!(
            all < 1 << 30 && groups < 1 << 27,
            Unsupported,
            "it has {all} tiles of 16 rows, more than a launch can number"
        );
        let prepared = Self {
            statistics: program.reserve(all * u64::from(GROUP_BYTES)),
            groups,
            counters: program.reserve(4 * u64::from(COUNTERS)),
            sums: program.reserve(all * 64 * u64::from(sums.width)),
            flags: program.reserve(all * 4 * u64::from(sums.are_cleared_late)),
        };
        if all == 0 {
            return Ok(prepared);
        }

        let (dtype, out_grad) = (problem.dtype(), problem.tensor(Operand::OutGrad));
        let aligned = problem.out.vector_bytes() == 16 && out_grad.vector_bytes() == 16;
        let lanes = if aligned && problem.head_dim_v() * dtype.bytes() <= 32 { 2 } else { 8 };
        let heads = if problem.is_packed() { 1 << (problem.heads() | lanes | 4).trailing_zeros() } else { 1 };
        let units = all as u32 / heads;
        let mut arguments = Arguments::new();
        arguments.constants.extend([
            ("Element", dtype.into()),
            ("VECTOR", if aligned { 16 } else { dtype.bytes() }.into()),
            ("LANES", lanes.into()),
            ("HEADS", heads.into()),
        ]);
        arguments.sequences(problem);
        arguments.params.extend(prepared.params());
        arguments.params.extend([
            ("out", Value::tensor(Operand::Out, &problem.out)),
            ("out_grad", Value::tensor(Operand::OutGrad, &out_grad)),
            ("lse_grad", Value::Pointer(Operand::LseGrad.into())),
            ("counters", Value::Pointer(prepared.counters)),
            ("counter_count", Value::count(COUNTERS)),
            ("sums", Value::Pointer(prepared.sums)),
            ("sums_width", Value::count(if sums.are_cleared_late { 0 } else { sums.width })),
            ("flags", Value::Pointer(prepared.flags)),
            ("has_flags", Value::Int(sums.are_cleared_late.into())),
            ("units", Value::count(units)),
            ("heads", Value::count(problem.heads())),
            ("heads_divisor", Value::Divisor(problem.heads())),
            ("shortest", Value::count(sums.shortest)),
            ("head_dim_v", Value::count(problem.head_dim_v())),
        ]);
        let blocks = units.div_ceil(THREADS / lanes / 16);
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
