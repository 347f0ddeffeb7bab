//! Counts past a grid's limits and offsets past 32 bits.

use super::{BACKWARD, Case, DECODING, RAGGED, Sizes, masks::trained};
use crate::problem::{
    Causal,
    DType::{Bf16, Bool},
    Layout,
    Operand::{self, K, KGrad, Mask, MaskGrad, Out, OutGrad, Q, QGrad, V, VGrad},
    Problem, Weights,
};

fn short(name: &str, batch: usize, heads: usize) -> Case {
    Case::new(name, Problem::builder(Bf16, [batch, heads, 2, 64]).len_k(9))
}

pub fn cases() -> Vec<Case> {
    let weighed = |case: Case| case.change(|it| it.weights(Weights::PerHead));
    let mut cases = vec![
        weighed(short("70000_heads_of_weights", 1, 70_000)),
        spread(
            weighed(Sizes { name: "prefill", ..RAGGED }.case("distant_weight_rows")),
            &[Operand::Weights],
            2,
        ),
        short("70000_batch_entries", 70_000, 1),
        short("70000_heads", 1, 70_000),
        Case::new("mask_past_2_32", Problem::builder(Bf16, [1, 1, 66_000, 64]).mask(Bool)),
    ];
    for (name, page_keys, queries) in
        [("distant_pages", 16, 150), ("distant_small_pages", 2, 150), ("distant_steps", 16, 1)]
    {
        cases.push(
            spread(RAGGED.case(name).on_cache(page_keys, &[[queries, 700], [1, 90]]), &[K, V], 0)
                .named(name.to_owned()),
        );
    }
    // Named without `ragged`, the filter under which compute-sanitizer runs.
    for shape in [Sizes { name: "prefill", ..RAGGED }, DECODING] {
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

pub fn backward_cases() -> Vec<Case> {
    let shape = Sizes { heads: 4, ..BACKWARD };
    let turned = |case: Case| case.change(|it| it.backward());
    let biased = shape.case("distant_mask_rows").change(|it| it.mask(Bf16));
    let long = Sizes { len_q: 4100, len_k: 4100, ..shape };
    let mut cases = vec![
        turned(short("70000_batch_entries::backward", 70_000, 1)),
        turned(short("70000_heads::backward", 1, 70_000)),
        spread(shape.case("distant_query_batches"), &[Q, QGrad], 0),
        spread(shape.case("distant_query_rows"), &[Q, QGrad], 2),
        spread(shape.case("distant_output_rows"), &[Out, OutGrad], 2),
        spread(shape.case("distant_key_heads"), &[K, KGrad], 1),
        spread(shape.case("distant_value_rows"), &[V, VGrad], 2),
        spread(trained(biased, &[]), &[Mask, MaskGrad], 2),
        long.case_of("long_and_causal", Bf16, 128).change(|it| it.causal(Causal::BottomRight)),
        turned(Case::new("many_causal_heads::backward", Problem::builder(Bf16, [4, 13, 1024, 128])))
            .change(|it| it.causal(Causal::TopLeft).deterministic()),
    ];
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
