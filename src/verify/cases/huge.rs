//! Counts past a grid's limits and offsets past 32 bits.

use super::{Case, DECODING, RAGGED, Shape};
use crate::problem::{
    DType::{Bf16, Bool},
    Layout,
    Operand::{self, K, Mask, Out, Q, V},
    Problem,
};

pub fn cases() -> Vec<Case> {
    let short = |name, batch, heads| Case::new(name, Problem::builder(Bf16, [batch, heads, 2, 64]).len_k(9));
    let mut cases = vec![
        short("70000_batch_entries", 70_000, 1),
        short("70000_heads", 1, 70_000),
        Case::new("mask_past_2_32", Problem::builder(Bf16, [1, 1, 66_000, 64]).mask(Bool)),
    ];
    // Named without `ragged`, the filter under which compute-sanitizer runs.
    for shape in [Shape { name: "prefill", ..RAGGED }, DECODING] {
        cases.extend([
            spread(shape.case("distant_query_batches"), &[Q, Out], 0),
            spread(shape.case("distant_query_rows"), &[Q, Out], 2),
            spread(shape.case("distant_key_heads"), &[K, V], 1),
            spread(shape.case("distant_key_rows"), &[K, V], 2),
            spread(shape.case("distant_mask_rows").change(|it| it.mask(Bool)), &[Mask], 2),
        ]);
    }
    cases.iter_mut().for_each(|case| case.is_huge = true);
    cases
}

/// Stretches one axis until its last index lies past 2³² elements.
fn spread(case: Case, operands: &[Operand], axis: usize) -> Case {
    let Ok(problem) = case.problem() else { return case };
    let layouts =
        operands.iter().filter_map(|&operand| problem.layout(operand).map(|layout| (operand, layout)));
    layouts.fold(case, |case, (operand, layout)| {
        let mut strides = Layout::contiguous_strides(layout.sizes);
        strides[axis] = ((9 << 29) / u64::from(layout.sizes[axis] - 1)).next_multiple_of(64);
        case.change(|it| it.strides(operand, strides.map(|stride| stride as usize)))
    })
}
