//! Results of the scores' shape, or summed from it: `templates/kernels/score_sums.cu`.

use super::{
    parts::Destination,
    pass::Assembly,
    pieces::{Pieces, Work, head_share},
    prepared::Prepared,
};
use crate::{
    arch::Target,
    error::{Result, ensure},
    kernels::{
        arguments::{Arguments, Geometry, Tiling},
        mask::MaskSource,
        portable::covering,
    },
    plan::{Program, Value},
    problem::{BatchAxes, DType, Dropout, Layout, Operand, Problem},
};

/// In the order of the kernel's own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Function {
    Weights,
    MaskGradient,
    DeltaTerms,
}

struct Sums {
    function: Function,
    operand: Operand,
    /// Summed over its axes of size 1.
    layout: Layout,
    factor: f32,
    prepared: Prepared,
}

/// Adds the steps that write the weights, after those of a forward call that returns them.
pub fn add_weights(problem: &Problem, target: &Target, program: &mut Program) -> Result<()> {
    let Some(&layout) = problem.layout(Operand::Weights) else { return Ok(()) };
    let factor = Dropout::of(problem.dropout()).gain * head_share(problem, layout.sizes[1]);
    let sums = Sums {
        function: Function::Weights,
        operand: Operand::Weights,
        layout,
        factor,
        prepared: Prepared::none(),
    };
    sums.add(problem, target, program)
}

impl Assembly<'_> {
    /// Completes delta where the weights have a gradient. It must come before any pass.
    pub fn add_delta_terms(&mut self) -> Result<()> {
        let problem = self.problem;
        if problem.layout(Operand::WeightsGrad).is_none() {
            return Ok(());
        }
        let layout =
            Layout::new(DType::F32, [problem.batch(), problem.heads(), problem.len_q(), 1], [0; 4], 4);
        let (factor, prepared) = (Dropout::of(problem.dropout()).gain, self.prepared);
        let sums =
            Sums { function: Function::DeltaTerms, operand: Operand::Workspace, layout, factor, prepared };
        sums.add(problem, self.target, &mut self.program)
    }

    fn add_sinks_gradient(&mut self) {
        const THREADS: u32 = 1024;
        let problem = self.problem;
        if !problem.options.sinks || problem.heads() == 0 {
            return;
        }
        let groups_a_head =
            if problem.is_packed() { self.prepared.groups } else { problem.len_q().div_ceil(16) };
        let mut arguments = Arguments::new();
        arguments.sequences(problem);
        arguments.constants.push(("Element", problem.dtype().into()));
        arguments.params.extend(self.prepared.params());
        arguments.params.extend([
            ("sinks", Value::tensor(Operand::Sinks, &problem.tensor(Operand::Sinks))),
            ("sinks_grad", Value::tensor(Operand::SinksGrad, &problem.tensor(Operand::SinksGrad))),
            ("heads", Value::count(problem.heads())),
            ("groups", Value::count(problem.batch() * groups_a_head)),
            ("groups_a_head", Value::Divisor(groups_a_head.max(1))),
        ]);
        let geometry =
            Geometry { blocks: problem.heads(), threads: THREADS, shared_bytes: THREADS / 8, wants_l1: true };
        self.program.steps.push(arguments.launch("sum_sinks", self.target, geometry));
    }

    /// Adds the gradients of the sinks and of the mask, as far as they are wanted, and ends the call.
    pub fn finish(mut self) -> Result<Program> {
        self.add_sums_of_parts();
        self.add_sinks_gradient();
        if let Some(&layout) = self.problem.layout(Operand::MaskGrad) {
            let prepared = self.prepared;
            let sums = Sums {
                function: Function::MaskGradient,
                operand: Operand::MaskGrad,
                layout,
                factor: 1.0,
                prepared,
            };
            sums.add(self.problem, self.target, &mut self.program)?;
        }
        if let Some(listed) = self.listed {
            listed.fill_gaps(self.problem, self.target, &mut self.program);
        }
        Ok(self.program)
    }
}

impl Sums {
    fn add(&self, problem: &Problem, target: &Target, program: &mut Program) -> Result<()> {
        if self.layout.is_empty() {
            return Ok(());
        }
        // Summed over its keys, dP cancels out of a row's dS, unless a sink takes a share.
        let cancels = self.layout.sizes[3] != problem.len_k() && !problem.options.sinks;
        let needs_dp = self.function == Function::MaskGradient && !cancels;
        let work = Work {
            by_keys: false,
            makes_dqk: false,
            makes_dv: false,
            adds_dq: false,
            is_wide: false,
            needs_dp,
            rows_stay: false,
        };
        let (rows, columns) = (covering(problem.len_q(), 64), covering(problem.len_k(), 64));
        let pieces =
            Pieces { work, rows, columns, warp_rows: 16, stages: 2, chunks: 1 }.fitted(problem, target);
        let tiling = Tiling::by_queries(pieces.rows, pieces.columns);

        let lengths = [problem.batch(), problem.heads(), problem.len_q(), problem.len_k()];
        let counts = [lengths[0], lengths[1], tiling.row_blocks(problem), tiling.column_blocks(problem)];
        let is_summed = [0, 1, 2, 3].map(|axis| self.layout.sizes[axis] != lengths[axis]);
        let [mut kept, mut summed] = [false, true]
            .map(|wanted| [0, 1, 2, 3].map(|axis| if is_summed[axis] == wanted { counts[axis] } else { 1 }));
        // The batch alone may be summed in part.
        let [kept_batches, summed_batches] = match self.function {
            Function::MaskGradient => problem.mask_grad_entries().firsts_and_repeats(),
            _ => [BatchAxes::flat(problem.batch(), 1), BatchAxes::flat(1, 0)],
        };
        (kept[0], summed[0]) = (kept_batches.entries(), summed_batches.entries());
        let [blocks, steps] = [kept, summed].map(|counts| counts.into_iter().fold(1, u32::saturating_mul));
        ensure!(
            blocks.max(steps) < 1 << 30,
            Unsupported,
            "{:?} takes more tiles than a launch can number; split the batch",
            self.operand
        );
        // Delta is added to in place.
        let most_splits = if self.function == Function::DeltaTerms { 1 } else { steps / 4 };
        let splits = (4 * target.sm_count / blocks).min(most_splits).max(1);
        let parts = splits * if is_summed[2] { pieces.threads() / 32 } else { 1 };
        let destination = Destination::new(self.operand, self.layout, parts, program)?;

        let mut arguments = Arguments::for_recomputing(problem, tiling);
        MaskSource::new(problem, false, target, program)?.attach(tiling, program, &mut arguments)?;
        arguments.constants.extend([
            ("Element", problem.dtype().into()),
            ("Result", destination.dtype().into()),
            ("HEAD_DIM_V", problem.head_dim_v().into()),
            ("MAKES_DQK", false.into()),
            ("MAKES_DV", false.into()),
            ("FUNCTION", (self.function as u32).into()),
            ("SUMS_ROWS", is_summed[2].into()),
            ("SUMS_COLUMNS", is_summed[3].into()),
            ("ALIGNED", destination.is_aligned().into()),
        ]);
        let divisor = |count: u32| Value::Divisor(count.max(1));
        arguments.params.extend(self.prepared.params());
        arguments.params.extend([
            ("result", destination.tensor()),
            ("lse_grad", Value::Pointer(Operand::LseGrad.into())),
            ("factor", Value::Float(self.factor)),
            ("batches", Value::count(self.layout.sizes[0])),
            ("steps", Value::count(steps)),
            ("splits", divisor(splits)),
            ("kept_batches", Value::Batch(kept_batches)),
            ("summed_batches", Value::Batch(summed_batches)),
            ("kept_heads", divisor(kept[1])),
            ("kept_rows", divisor(kept[2])),
            ("kept_columns", divisor(kept[3])),
            ("summed_heads", divisor(summed[1])),
            ("summed_rows", divisor(summed[2])),
            ("summed_columns", divisor(summed[3])),
        ]);
        let geometry = pieces.attach(problem, blocks * splits, &mut arguments);
        program.steps.push(arguments.launch("score_sums", target, geometry));
        Destination::finish(&[destination], target, program);
        Ok(())
    }
}
