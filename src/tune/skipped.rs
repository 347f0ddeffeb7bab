//! How much of a score matrix its masks hide.

use rayon::prelude::*;

use crate::{
    problem::{DType, Operand},
    reference::{RowFunctions, SWALLOWING_SIZE, Sequences},
    verify::{Inputs, lowest},
};

const CELL: u32 = 64;

/// The share of 64×64 cells in which the rules, and `with_scan` the mask too, leave no key visible. Kernels
/// whose tiles are larger skip somewhat less.
pub fn share_of_cells_skipped(inputs: &Inputs, with_scan: bool) -> f64 {
    let problem = &inputs.problem;
    let varies = |axis: usize| problem.mask.is_some_and(|mask| mask.strides[axis] != 0);
    let batches = if varies(0) || problem.rules.key_lengths { problem.batch() } else { 1 };
    let heads = if varies(1) { problem.heads() } else { 1 };
    let [batches, heads, bands] = [batches, heads, problem.len_q().div_ceil(CELL)].map(u64::from);
    let live = (0..batches * heads * bands).into_par_iter().map(|at| {
        let [batch, head, band] =
            [at / bands / heads, at / bands % heads, at % bands].map(|index| index as u32);
        live_cells(inputs, with_scan, [batch, head, band])
    });
    let cells = (batches * heads * bands) as f64 * f64::from(problem.len_k().div_ceil(CELL));
    1.0 - live.sum::<u64>() as f64 / cells
}

/// Of the cells that a band of 64 queries runs through.
fn live_cells(inputs: &Inputs, with_scan: bool, [batch, head, band]: [u32; 3]) -> u64 {
    let problem = &inputs.problem;
    let (len_q, len_k) = (problem.len_q(), problem.len_k());
    let sequences = Sequences::of(problem, inputs, batch).unwrap_or_default();
    let mut live = vec![false; len_k.div_ceil(CELL) as usize];
    for query in band * CELL..len_q.min((band + 1) * CELL) {
        let Some(sequence) = sequences.of_query(query) else { continue };
        let visible = sequence.visible(problem, query);
        let mark = |key: u32| live[(key / CELL) as usize] = true;
        match inputs.tensors.get(&Operand::Mask).filter(|_| with_scan) {
            None if with_scan && problem.has_mask_of_functions() => {
                let mut functions = RowFunctions::new(problem, inputs, sequence, [batch, head, query]);
                for key in visible {
                    let cell = &mut live[(key / CELL) as usize];
                    *cell = *cell || functions.keeps(key);
                }
            }
            None => visible.clone().step_by(CELL as usize).chain(visible.clone().next_back()).for_each(mark),
            Some(mask) => {
                let (values, dtype) = (mask.row([batch, head, query], visible.end), mask.layout().dtype);
                let floor = hidden_up_to(dtype, visible.clone().map(|key| values[key as usize]));
                visible.filter(|&key| values[key as usize] > floor).for_each(mark);
            }
        }
        if !live.contains(&false) {
            break;
        }
    }
    live.into_iter().map(u64::from).sum()
}

/// The largest value that hides a key in this row. A finite fill hides only beside an unfilled key.
fn hidden_up_to(dtype: DType, mut row: impl Iterator<Item = f32>) -> f32 {
    let fill = lowest(dtype).max(-SWALLOWING_SIZE as f32);
    match dtype {
        DType::Bool => 0.0,
        _ if row.any(|value| value > fill) => fill,
        _ => f32::NEG_INFINITY,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Outline;

    fn share(mask: &str, causal: bool) -> f64 {
        let causal = causal.then_some(crate::Causal::TopLeft);
        let workload =
            Outline { mask: mask.parse().unwrap(), causal, ..Outline::new(DType::F16, [2, 2, 256, 8]) };
        share_of_cells_skipped(&Inputs::of_workload(&workload.into(), 0).unwrap(), true)
    }

    #[test]
    fn a_mask_function_skips_cells_only_with_a_scan() {
        let call = crate::Problem::builder(DType::F16, [2, 2, 256, 8]).keep("j <= i".parse().unwrap());
        let inputs = Inputs::random_with(&call.build().unwrap(), 0, Default::default());
        assert_eq!([false, true].map(|it| share_of_cells_skipped(&inputs, it)), [0.0, 6.0 / 16.0]);
    }

    #[test]
    fn a_rule_and_its_tensor_skip_the_same_cells() {
        assert_eq!(share("none", true), 6.0 / 16.0);
        assert_eq!(share("window:2", false), 9.0 / 16.0);
        assert_eq!(share("key-lengths", false), 3.0 / 8.0);
        for fill in ["", ":additive", ":min"] {
            assert_eq!(share(&format!("causal-tensor{fill}"), false), 6.0 / 16.0);
            assert_eq!(share(&format!("window-tensor:2{fill}"), false), 9.0 / 16.0);
            assert_eq!(share(&format!("padding{fill}"), false), 3.0 / 8.0);
        }
    }

    #[test]
    fn dense_tensors_skip_only_what_the_rules_do() {
        for mask in ["all-true", "random", "bias"] {
            assert_eq!((share(mask, false), share(mask, true)), (0.0, 6.0 / 16.0));
        }
    }

    #[test]
    fn a_row_of_nothing_but_finite_fills_attends_to_them() {
        // The first batch entry has 64 keys, which the last three bands' windows do not reach.
        assert_eq!(share("window:1+padding:additive", false), 27.0 / 32.0);
        assert_eq!(share("window:1+padding:min", false), 24.0 / 32.0);
    }
}
