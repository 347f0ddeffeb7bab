//! The partial results that splits of the keys leave, and the step that merges them.

use super::arguments::{Arguments, Geometry};
use crate::{
    arch::Target,
    plan::{Address, Program, Value},
    problem::Problem,
};

pub struct Partials {
    pub columns: u32,
    values: Address,
    stats: Address,
}

impl Partials {
    /// With `count` for each row. A lone one is the result itself.
    pub fn new(problem: &Problem, count: u32, columns: u32, program: &mut Program) -> Self {
        Self::with_room(if count > 1 { problem.rows() * u64::from(count) } else { 0 }, columns, program)
    }

    pub fn with_room(rows: u64, columns: u32, program: &mut Program) -> Self {
        let [values, stats] = [4 * u64::from(columns), 8].map(|row_bytes| program.reserve(rows * row_bytes));
        Self { columns, values, stats }
    }

    pub fn attach(&self, arguments: &mut Arguments) {
        arguments.constants.push(("PART_COLUMNS", self.columns.into()));
        arguments.params.extend([
            ("partials", Value::Pointer(self.values)),
            ("partial_stats", Value::Pointer(self.stats)),
        ]);
    }

    /// What any kernel that merges them needs.
    pub fn for_merging(&self, problem: &Problem) -> Arguments {
        let mut arguments = Arguments::new();
        arguments.sequences(problem);
        arguments.output(problem);
        self.attach(&mut arguments);
        arguments.output_scale(problem);
        arguments.params.extend([
            ("queries", Value::Divisor(problem.len_q())),
            ("heads", Value::Divisor(problem.heads())),
        ]);
        arguments
    }

    /// Adds the step, if there is anything to merge. Keys are split only where tiles are few, so rows and threads
    /// fit 32 bits here.
    pub fn combine(&self, count: u32, problem: &Problem, target: &Target, program: &mut Program) {
        const THREADS: u32 = 128;
        if count == 1 {
            return;
        }
        let sharers = count.div_ceil(4).next_power_of_two().min(32);
        let mut arguments = self.for_merging(problem);
        arguments.params.extend([
            ("rows", Value::count(problem.rows() as u32)),
            ("splits", Value::count(count)),
            ("sharers", Value::Divisor(sharers)),
        ]);
        let blocks = (problem.rows() as u32 * (self.columns / 4) * sharers).div_ceil(THREADS);
        let geometry = Geometry { blocks, threads: THREADS, shared_bytes: 0, wants_l1: false };
        program.steps.push(arguments.launch("combine_splits", target, geometry));
    }
}
