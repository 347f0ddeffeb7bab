//! dQ from `portable-backward`'s pass by keys, which spares two of seven products and a second reading of all inputs.

use super::{
    pass::Assembly,
    pieces::Pieces,
    prepared::{Prepared, Sums},
};
use crate::{
    kernels::arguments::{Arguments, Geometry},
    plan::Value,
    problem::{Operand, Problem},
};

#[derive(Clone, Copy)]
pub struct OnePass {
    pieces: Pieces,
    /// Whether a block's dQ is whole and is stored at once. Otherwise it is added to sums, in no fixed order.
    is_whole: bool,
}

impl OnePass {
    pub fn new(problem: &Problem, pieces: Pieces, scan: bool) -> Self {
        // A block that no tile visits would keep what its dQ held before.
        let sees_a_key = |query| !problem.rules.visible(query, problem.len_q(), problem.len_k()).is_empty();
        let may_skip = scan && problem.mask.is_some() || problem.rules.key_lengths || problem.is_packed();
        let visits_all = !may_skip && sees_a_key(0) && sees_a_key(problem.len_q() - 1);
        Self { pieces, is_whole: problem.len_k() <= pieces.rows && visits_all }
    }

    pub fn repeats_its_bits(&self) -> bool {
        self.is_whole
    }

    pub fn sums(&self, problem: &Problem) -> Sums {
        Sums { width: if self.is_whole { 0 } else { self.pieces.widths(problem)[0] }, ..Sums::default() }
    }

    pub fn attach(&self, problem: &Problem, prepared: &Prepared, arguments: &mut Arguments) {
        let (q_grad, [chunk, _]) = (problem.tensor(Operand::QGrad), self.pieces.widths(problem));
        let (warps, groups) = (self.pieces.threads() / 32, self.pieces.columns / 16);
        // Warps take parts of 16 queries by so many columns in turns, and load dS anew for each.
        let cost = |columns: &u32| (groups * chunk / columns).div_ceil(warps) * (columns + 16);
        let columns = [96, 80, 64, 48, 32, 16]
            .into_iter()
            .filter(|&it| chunk.is_multiple_of(it) && (it <= 64 || self.pieces.work.is_wide))
            .min_by_key(cost);
        arguments.constants.extend([
            ("DQ_COLUMNS", columns.expect("a chunk is a multiple of 16").into()),
            ("DQ_IS_WHOLE", self.is_whole.into()),
            ("DQ_ALIGNED", q_grad.has_aligned_fours().into()),
        ]);
        arguments.params.extend([
            ("q_grad", Value::tensor(Operand::QGrad, &q_grad)),
            ("sums", Value::Pointer(prepared.sums)),
        ]);
    }

    /// Adds the step that rounds the sums, if there are any.
    pub fn finish(&self, assembly: &mut Assembly<'_>) {
        const WARPS: u32 = 4;
        if self.is_whole {
            return;
        }
        let (problem, prepared) = (assembly.problem, assembly.prepared);
        let (q_grad, groups) =
            (problem.tensor(Operand::QGrad), problem.batch() * problem.heads() * prepared.groups);
        let mut arguments = Arguments::new();
        arguments.sequences(problem);
        arguments.constants.extend([
            ("Element", problem.dtype().into()),
            ("HEAD_DIM", problem.head_dim().into()),
            ("CHUNK", self.pieces.widths(problem)[0].into()),
            ("ALIGNED", q_grad.has_aligned_fours().into()),
        ]);
        arguments.params.extend([
            ("q_grad", Value::tensor(Operand::QGrad, &q_grad)),
            ("sums", Value::Pointer(prepared.sums)),
            ("scale", Value::Float(problem.scale)),
            ("groups", Value::count(groups)),
            ("stats_groups", Value::Divisor(prepared.groups)),
            ("heads", Value::Divisor(problem.heads())),
        ]);
        let geometry =
            Geometry { blocks: groups.div_ceil(WARPS), threads: 32 * WARPS, shared_bytes: 0, wants_l1: true };
        assembly.program.steps.push(arguments.launch("round_queries", assembly.target, geometry));
    }
}
