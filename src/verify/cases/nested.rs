//! Batches of several axes, as tensors of rank 5 and 6 have.

use super::{Case, Sizes, layout::ALL, masks::marked};
use crate::{
    problem::{
        DType::{Bf16, Bool},
        Operand::{self, K, Mask, MaskGrad, V},
    },
    verify::{case::Storage, tensor::lowest},
};

/// Of each axis, from the outermost: its size, and its stride in batch entries.
type Axes<'a> = &'a [[usize; 2]];

const SWAPPED: Axes = &[[2, 1], [3, 2]];
const SHARED_BY_THE_OUTER: Axes = &[[2, 0], [3, 1]];
const SHARED_BY_THE_INNER: Axes = &[[2, 1], [3, 0]];
const OWN_IN_THE_MIDDLE: Axes = &[[2, 0], [2, 1], [2, 0]];
const SHARED_IN_THE_MIDDLE: Axes = &[[2, 2], [2, 0], [2, 1]];

/// Call it once the strides are settled.
pub fn nested(case: Case, operands: &[Operand], axes: Axes) -> Case {
    let Ok(problem) = case.problem() else { return case };
    let layouts = operands.iter().filter_map(|&it| Some((it, problem.layout(it)?)));
    layouts.fold(case, |case, (operand, layout)| {
        let axes: Vec<_> =
            axes.iter().map(|&[size, entries]| [size, entries * layout.strides[0] as usize]).collect();
        case.change(|it| it.batch_axes(operand, &axes))
    })
}

pub fn cases(shape: Sizes) -> Vec<Case> {
    let shape = Sizes { heads: 2, len_q: shape.len_q.min(70), len_k: 144, ..shape };
    let batch =
        |name, axes: Axes| shape.case(name).set(|it| it.shape[0] = axes.iter().map(|it| it[0]).product());
    let stored = |name, operands, axes| nested(batch(name, axes), operands, axes);
    // Each entry hides other cells.
    let is_visible =
        |[batch, _, query, key]: [u32; 4]| (batch + key / 64) % 4 != 1 && (query + key + batch) % 7 != 0;
    let masked = |name, dtype, axes| {
        let case = marked(batch(name, axes).change(|it| it.mask(dtype)), lowest(Bf16), is_visible);
        nested(case.stored(&[Mask], Storage::broadcast(&[1])), &[Mask], axes)
    };
    let biased = |name, axes| nested(batch(name, axes).change(|it| it.mask(Bf16)), &[Mask], axes);
    let mut cases = vec![
        stored("swapped", ALL, SWAPPED),
        stored("three_axes", ALL, &[[2, 1], [2, 2], [2, 4]]),
        stored("keys_shared_by_the_inner_axis", &[K, V], SHARED_BY_THE_INNER),
        masked("bool_for_each_window", Bool, SHARED_BY_THE_OUTER),
        masked("bool_for_the_middle_axis", Bool, OWN_IN_THE_MIDDLE),
        masked("min_and_key_lengths", Bf16, SHARED_BY_THE_INNER).with_key_lengths(&[144, 70, 5, 130]),
    ];
    if !shape.is_backward {
        return [cases, vec![biased("bias_for_each_pair", SHARED_BY_THE_INNER)]].concat();
    }
    let trained = |name, axes, grad_shape| biased(name, axes).change(|it| it.mask_grad(grad_shape));
    cases.extend([
        trained("bias_summed_over_the_inner_axis", SHARED_BY_THE_INNER, [2, 2, 70, 144]),
        trained("bias_summed_over_the_outer_axis_and_queries", SHARED_BY_THE_OUTER, [3, 2, 1, 144]),
        trained("bias_summed_around_the_middle_axis", OWN_IN_THE_MIDDLE, [2, 2, 70, 144]),
        nested(
            trained("bias_summed_over_the_middle_axis", SHARED_IN_THE_MIDDLE, [4, 2, 70, 144]),
            &[MaskGrad],
            &[[2, 1], [2, 2]],
        ),
    ]);
    cases
}
