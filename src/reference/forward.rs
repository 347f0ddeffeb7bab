//! The output and the weights.

use rayon::prelude::*;

use super::{
    Elements, Number, Results, Row, Statistics, add_row, query_row,
    softmax::{Head, Score, by_head},
    summed_row,
};
use crate::problem::{Operand, Problem};

#[derive(Clone, Debug, Default)]
pub struct Attended {
    /// A row of averaged weights is complete only if it was computed for every head.
    pub results: Results,
    pub statistics: Vec<Statistics>,
}

/// Attention for the queries `rows`, among which those of one head should be neighbours.
pub fn attend(problem: &Problem, elements: &impl Elements, rows: &[Row]) -> Attended {
    let heads = by_head(problem, elements, rows, |head, rows| {
        let sequence = |row: Row| head.sequences.of_query(row[2]).map(|it| it.index);
        rows.par_iter().map(|&row| (sequence(row), attend_row(head, row))).collect::<Vec<_>>()
    });
    let mut attended = Attended::default();
    for (sequence, (out, weights, highest, statistics)) in heads.into_iter().flatten() {
        attended.results.entry(Operand::Out).or_default().insert(statistics.row, out);
        if let Some(sequence) = sequence.filter(|_| problem.options.max_scores) {
            let of_heads = attended.results.entry(Operand::MaxScores).or_default();
            let most = &mut of_heads.entry([sequence, statistics.row[1], 0]).or_insert(vec![highest])[0];
            *most = Number::new(most.exact.max(highest.exact), most.plain.max(highest.plain).into());
        }
        attended.statistics.push(statistics);
        if let Some(layout) = problem.layout(Operand::Weights) {
            add_row(&mut attended.results, Operand::Weights, summed_row(layout, statistics.row), &weights);
        }
    }
    if let Some(layout) = problem.layout(Operand::Weights) {
        let share = f64::from(layout.sizes[1]) / f64::from(problem.heads());
        let weights = attended.results.entry(Operand::Weights).or_default().values_mut().flatten();
        weights.for_each(|weight| *weight = weight.scaled(share).rounded(layout.dtype));
    }
    attended
}

/// The output, the weights, the largest score and the statistics.
fn attend_row(head: &Head<impl Elements>, row: Row) -> (Vec<Number>, Vec<Number>, Number, Statistics) {
    let (problem, dtype) = (head.problem, head.problem.dtype());
    let query = query_row(problem, head.elements, head.sequences.of_query(row[2]), row);
    let (scores, statistics) = head.softmax(row, &query);
    let mut out = vec![Number::ZERO; problem.head_dim_v() as usize];
    let mut weights =
        vec![Number::ZERO; problem.layout(Operand::Weights).map_or(0, |layout| layout.sizes[3] as usize)];
    for score in &scores {
        let weight = score.dropped(score.share, dtype);
        let add_multiple =
            if problem.may_have_fp8_weights() { Number::add_coarse_multiple } else { Number::add_multiple };
        add_multiple(weight, &head.keys[score.place].value, &mut out);
        weights.get_mut(score.place).into_iter().for_each(|it| *it = weight);
    }
    let v_scale = f64::from(problem.v_scale()) * head.of_head(Operand::VScales, row).unwrap_or(1.0);
    out.iter_mut().for_each(|sum| *sum = sum.scaled(v_scale).rounded(dtype));
    let most = |of: fn(&Score) -> f64| scores.iter().map(of).fold(f64::NEG_INFINITY, f64::max);
    (out, weights, Number::new(most(|it| it.exact), most(|it| it.plain)), statistics)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::problem::{Causal, DType, Dropout, ProblemBuilder, Weights};

    /// Every query is 1. Key `j` is `ln(j + 1)`, so it weighs `j + 1`; its value is `j + 100 · head`.
    struct Ramp {
        mask: [f32; 3],
        key_length: i32,
    }

    impl Elements for Ramp {
        fn row(&self, operand: Operand, [_, head, row]: Row, columns: Range<u32>) -> Vec<f32> {
            match operand {
                Operand::K => vec![(row as f32 + 1.0).ln()],
                Operand::V => vec![(row + 100 * head) as f32],
                Operand::Mask => columns.map(|key| self.mask[key as usize]).collect(),
                _ => vec![1.0],
            }
        }

        fn integer(&self, _: Operand, _: u32) -> i32 {
            self.key_length
        }

        fn seed(&self) -> [u64; 2] {
            [5, 7]
        }
    }

    fn three_keys() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [1, 4, 2, 1]).len_k(3)
    }

    #[track_caller]
    fn assert_output(builder: ProblemBuilder, ramp: Ramp, row: Row, expected: f64) {
        let found = attend(&builder.build().unwrap(), &ramp, &[row]).results[&Operand::Out][&row][0].exact;
        assert!((found - expected).abs() < 1e-6, "{found} is not {expected}");
    }

    #[test]
    fn rules_and_heads_choose_the_keys() {
        let ramp = |key_length| Ramp { mask: [0.0; 3], key_length };
        assert_output(three_keys(), ramp(0), [0, 0, 0], 8.0 / 6.0);
        assert_output(three_keys().heads_k_and_v(1, 2), ramp(0), [0, 2, 0], 100.0 + 8.0 / 6.0);
        assert_output(three_keys().causal(Causal::TopLeft), ramp(0), [0, 0, 1], 2.0 / 3.0);
        assert_output(three_keys().causal(Causal::BottomRight).key_lengths(), ramp(2), [0, 0, 1], 2.0 / 3.0);
        assert_output(three_keys().key_lengths(), ramp(99), [0, 0, 0], 8.0 / 6.0);
        assert_output(three_keys().key_lengths(), ramp(-1), [0, 1, 0], 0.0);
    }

    #[test]
    fn booleans_hide_and_floats_add() {
        let ramp = |mask| Ramp { mask, key_length: 0 };
        assert_output(three_keys().mask(DType::Bool), ramp([1.0, 0.0, 1.0]), [0, 0, 0], 6.0 / 4.0);
        assert_output(three_keys().mask(DType::F32), ramp([3_f32.ln(), 0.0, 0.0]), [0, 0, 0], 1.0);
        assert_output(three_keys().mask(DType::F32), ramp([f32::NEG_INFINITY; 3]), [0, 1, 0], 0.0);
        assert_output(three_keys().mask(DType::F32), ramp([f32::MIN; 3]), [0, 0, 0], 1.0);
    }

    #[test]
    fn the_cap_comes_before_the_mask_and_fp8_scales_apply() {
        let ramp = |mask| Ramp { mask, key_length: 0 };
        let capped = three_keys().softcap(1e-9).mask(DType::F32);
        assert_output(capped, ramp([0.0, 0.0, 2_f32.ln()]), [0, 0, 0], 5.0 / 4.0);
        let scaled = three_keys().allow_lowp_kv(DType::F8E4M3, 2.0, 0.5);
        assert_output(scaled, ramp([0.0; 3]), [0, 0, 0], 0.5 * 22.0 / 14.0);
    }

    #[test]
    fn alibi_lowers_keys_on_both_sides_of_the_diagonal_and_a_sink_takes_a_share() {
        // The slope and the sink are 1.
        let (ramp, e) = (|| Ramp { mask: [0.0; 3], key_length: 0 }, 1_f64.exp());
        assert_output(three_keys().alibi(), ramp(), [0, 0, 1], (2.0 + 6.0 / e) / (2.0 + 4.0 / e));
        let from_the_right = three_keys().alibi().diagonal(Causal::BottomRight);
        assert_output(from_the_right, ramp(), [0, 0, 0], (2.0 + 6.0 / e) / (2.0 + 4.0 / e));
        assert_output(three_keys().sinks(), ramp(), [0, 0, 0], 8.0 / (6.0 + e));
    }

    #[test]
    fn a_heads_largest_score_is_among_the_visible_ones() {
        let problem = three_keys().causal(Causal::TopLeft).sinks().max_scores().build().unwrap();
        let attended = attend(&problem, &Ramp { mask: [0.0; 3], key_length: 0 }, &[[0, 2, 0], [0, 2, 1]]);
        assert!((attended.results[&Operand::MaxScores][&[0, 2, 0]][0].exact - 2_f64.ln()).abs() < 1e-6);
    }

    #[test]
    fn weights_show_dropout_and_average_over_heads() {
        let ramp = Ramp { mask: [0.0; 3], key_length: 0 };
        let rows: Vec<_> = (0..4).map(|head| [0, head, 1]).collect();
        let with =
            |weights| attend(&three_keys().dropout(0.5).weights(weights).build().unwrap(), &ramp, &rows);
        let (each, averaged) = (with(Weights::PerHead), with(Weights::Averaged));
        for key in 0..3 {
            let weight = |head| {
                let is_kept = Dropout::of(0.5).keeps(ramp.seed(), head)(1, key as u32);
                let found = each.results[&Operand::Weights][&[0, head, 1]][key];
                assert!((found.exact - f64::from(is_kept) * (key + 1) as f64 / 3.0).abs() < 1e-6);
                assert_eq!(found.has_terms, is_kept);
                found.exact
            };
            let mean = (0..4).map(weight).sum::<f64>() / 4.0;
            assert!((averaged.results[&Operand::Weights][&[0, 0, 1]][key].exact - mean).abs() < 1e-12);
        }
        let weights = &each.results[&Operand::Weights][&[0, 1, 1]];
        let out: f64 = (0..3).map(|key| weights[key].exact * (100 + key) as f64).sum();
        assert!((each.results[&Operand::Out][&[0, 1, 1]][0].exact - out).abs() < 1e-9);
        assert!(
            each.statistics.iter().all(|it| (it.sum - 2.0).abs() < 1e-6),
            "they are those before dropout"
        );
    }
}
