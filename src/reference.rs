//! Attention on the CPU: exactly, in `f64`, and plainly, in the input's own precision.

use rayon::prelude::*;

use crate::problem::{DType, Operand, Problem};

/// From this size on a number swallows what is added to it in `f32`, which defines the result.
pub const SWALLOWING_SIZE: f64 = 1e9;

/// A row of a tensor: batch entry, head, and query or key.
pub type Row = [u32; 3];

/// The contents of a call's tensors, which need not exist anywhere in full.
pub trait Elements: Sync {
    /// The first `count` elements of a row. A boolean is 0 or 1.
    fn row(&self, operand: Operand, row: Row, count: u32) -> Vec<f32>;

    /// A batch entry's number of keys, before clamping. Asked only where the problem has that rule.
    fn key_length(&self, batch: u32) -> i32;
}

/// The result for one query.
#[derive(Clone, Debug)]
pub struct Attended {
    pub row: Row,
    pub exact: Vec<f64>,
    /// With every intermediate tensor rounded to Q's precision, though never to infinity.
    pub plain: Vec<f64>,
    /// The largest score, or `-inf` where the query sees no key.
    pub maximum: f64,
    /// The sum of `exp(score - maximum)`.
    pub sum: f64,
    /// The size of the terms that make up the largest score, which bounds its rounding error.
    pub score_size: f64,
}

/// Attention for the queries `rows`. Neighbours that share a head share the reading of its K and V.
pub fn attend(problem: &Problem, elements: &impl Elements, rows: &[Row]) -> Vec<Attended> {
    rows.par_chunk_by(|left, right| left[..2] == right[..2])
        .flat_map(|rows| {
            let head = Head::read(problem, elements, rows[0]);
            rows.par_iter().map(|&row| head.attend(problem, elements, row)).collect::<Vec<_>>()
        })
        .collect()
}

/// The largest relative error of one rounding to `dtype`.
pub fn unit_roundoff(dtype: DType) -> f64 {
    0.5_f64.powi(significant_bits(dtype))
}

fn significant_bits(dtype: DType) -> i32 {
    match dtype {
        DType::Bf16 => 8,
        DType::F16 => 11,
        _ => 24,
    }
}

/// Rounds to the precision of `dtype` but not to its range: an overflow would excuse any error.
fn rounded(dtype: DType, value: f64) -> f64 {
    if !value.is_finite() {
        return value;
    }
    let dropped = f64::MANTISSA_DIGITS as i32 - significant_bits(dtype);
    let bits = value.to_bits();
    let to_even = (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
    f64::from_bits((bits + to_even) >> dropped << dropped)
}

/// The keys and values of one query head, up to its batch entry's key length.
struct Head {
    keys: Vec<Vec<f32>>,
    values: Vec<Vec<f32>>,
}

/// A key that a query sees, and its score both ways.
struct Score {
    key: usize,
    exact: f64,
    plain: f64,
    bias: f64,
}

impl Head {
    fn read(problem: &Problem, elements: &impl Elements, [batch, head, _]: Row) -> Self {
        let count = match problem.rules.key_lengths {
            true => (elements.key_length(batch).max(0) as u32).min(problem.len_k()),
            false => problem.len_k(),
        };
        let read = |operand, [_, heads, _, dim]: [u32; 4]| {
            let shared = head / (problem.heads() / heads);
            (0..count).into_par_iter().map(|key| elements.row(operand, [batch, shared, key], dim)).collect()
        };
        Self { keys: read(Operand::K, problem.k.sizes), values: read(Operand::V, problem.v.sizes) }
    }

    fn attend(&self, problem: &Problem, elements: &impl Elements, row: Row) -> Attended {
        let round = |value| rounded(problem.dtype(), value);
        let query = elements.row(Operand::Q, row, problem.head_dim());
        let scores = self.scores(problem, elements, row, &query);
        let (weights, maximum, sum) = softmax(scores.iter().map(|score| score.exact));
        let (plain_weights, ..) = softmax(scores.iter().map(|score| score.plain));

        let mut exact = vec![0.0_f64; problem.head_dim_v() as usize];
        let mut plain = vec![0.0_f32; exact.len()];
        for ((score, weight), plain_weight) in scores.iter().zip(weights).zip(plain_weights) {
            let plain_weight = round(plain_weight) as f32;
            for ((exact, plain), &value) in exact.iter_mut().zip(&mut plain).zip(&self.values[score.key]) {
                *exact += weight * f64::from(value);
                *plain += plain_weight * value;
            }
        }
        let score_size = scores.iter().find(|score| score.exact == maximum).map_or(0.0, |score| {
            let terms = query.iter().zip(&self.keys[score.key]).map(|(&q, &k)| f64::from(q) * f64::from(k));
            terms.map(f64::abs).sum::<f64>() * f64::from(problem.scale.abs()) + score.bias.abs()
        });
        let v_scale = f64::from(problem.v_scale);
        Attended {
            row,
            exact: exact.into_iter().map(|value| value * v_scale).collect(),
            plain: plain.into_iter().map(|value| round(f64::from(value) * v_scale)).collect(),
            maximum,
            sum,
            score_size,
        }
    }

    fn scores(&self, problem: &Problem, elements: &impl Elements, row: Row, query: &[f32]) -> Vec<Score> {
        let round = |value| rounded(problem.dtype(), value);
        let cap = |score: f64| problem.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
        let scale = f64::from(problem.scale);
        let visible = problem.rules.visible(row[2], problem.len_q(), self.keys.len() as u32);
        let mask = problem.mask.map(|mask| (mask.dtype, elements.row(Operand::Mask, row, visible.end)));
        let score = |key: usize| {
            let bias = match &mask {
                None => 0.0,
                Some((DType::Bool, flags)) => f64::from(flags[key]).ln(),
                Some((_, biases)) => f64::from(biases[key]),
            };
            (bias != f64::NEG_INFINITY).then(|| {
                let (exact, plain) = dot_products(query, &self.keys[key]);
                let exact = cap(exact * scale) + bias;
                Score {
                    key,
                    exact: if bias.abs() >= SWALLOWING_SIZE { rounded(DType::F32, exact) } else { exact },
                    plain: round(round(cap(round(round(plain.into()) * scale))) + bias),
                    bias,
                }
            })
        };
        visible.filter_map(|key| score(key as usize)).collect()
    }
}

/// Accumulated in `f64` and in `f32`.
fn dot_products(left: &[f32], right: &[f32]) -> (f64, f32) {
    let terms = left.iter().zip(right);
    terms.fold((0.0, 0.0), |(wide, narrow), (&x, &y)| (wide + f64::from(x) * f64::from(y), narrow + x * y))
}

/// The weights, the largest score, and the sum that the weights were divided by.
fn softmax(scores: impl Iterator<Item = f64> + Clone) -> (Vec<f64>, f64, f64) {
    let maximum = scores.clone().fold(f64::NEG_INFINITY, f64::max);
    let mut weights: Vec<f64> = scores.map(|score| (score - maximum).exp()).collect();
    let sum: f64 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= sum);
    (weights, maximum, sum)
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::problem::{Causal, ProblemBuilder};

    /// Every query is 1. Key `j` is `ln(j + 1)`, so it weighs `j + 1`; its value is `j + 100 · head`.
    struct Ramp {
        mask: [f32; 3],
        key_length: i32,
    }

    impl Elements for Ramp {
        fn row(&self, operand: Operand, [_, head, row]: Row, count: u32) -> Vec<f32> {
            match operand {
                Operand::K => vec![(row as f32 + 1.0).ln()],
                Operand::V => vec![(row + 100 * head) as f32],
                Operand::Mask => self.mask[..count as usize].to_vec(),
                _ => vec![1.0],
            }
        }

        fn key_length(&self, _: u32) -> i32 {
            self.key_length
        }
    }

    fn three_keys() -> ProblemBuilder {
        Problem::builder(DType::Bf16, [1, 4, 2, 1]).len_k(3)
    }

    #[track_caller]
    fn assert_output(builder: ProblemBuilder, ramp: Ramp, row: Row, expected: f64) {
        let found = attend(&builder.build().unwrap(), &ramp, &[row]).remove(0).exact[0];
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
    fn rounding_agrees_with_the_real_types() {
        for value in [1.003_906_25, 1.011_718_75, -0.3, 1234.567, 1.000_488_281_25] {
            assert_eq!(rounded(DType::Bf16, value), bf16::from_f64(value).to_f64());
            assert_eq!(rounded(DType::F16, value), f16::from_f64(value).to_f64());
            assert_eq!(rounded(DType::F32, value), f64::from(value as f32));
        }
    }
}
