//! What a call's outputs must be, and how close is right.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use super::{
    inputs::{Inputs, written},
    output::{Accuracy, Mismatch, Output},
    sample,
    tensor::{decode_row, row_bytes, rows},
};
use crate::{
    error::{Error, ErrorKind},
    problem::{DType, Operand, Problem},
    reference::{
        Number, Results, Row, Rows, SWALLOWING_SIZE, Saved, Sequences, Statistics, attend, gradients,
        key_gradients, row_gradients, unit_roundoff,
    },
};

/// The share of a sum that the accumulator of 8-bit products may lose.
const FP8_SUMS_LOSS: f64 = 0.025;

/// Some bytes of one of a call's buffers.
pub type Piece = (Operand, Range<u64>);

/// The reference for some or all rows: computed once, then compared with any number of calls.
#[derive(Clone, Debug)]
pub struct Expected {
    problem: Problem,
    outputs: Vec<Output>,
    /// Of a forward problem.
    statistics: Vec<Statistics>,
}

impl Expected {
    pub fn all_rows(inputs: &Inputs) -> Self {
        let problem = &inputs.problem;
        let queries: Vec<_> = rows(&problem.q).collect();
        let mut expected = match problem.is_backward() {
            false => Self::forward(inputs, &queries),
            true => Self::backward(problem, gradients(problem, inputs, &queries)),
        };
        let is_malformed = problem.is_ragged() && Sequences::of(problem, inputs, 0).is_none();
        if is_malformed {
            expected.statistics.iter_mut().for_each(|it| it.sum = f64::NAN);
        }
        for Output { operand, layout, reference, .. } in &mut expected.outputs {
            let lowest = Number { exact: f64::NEG_INFINITY, plain: f32::NEG_INFINITY, has_terms: true };
            let mut of_nothing = if *operand == Operand::MaxScores { lowest } else { Number::ZERO };
            if is_malformed {
                of_nothing = Number { exact: f64::NAN, plain: f32::NAN, has_terms: true };
                reference.clear();
            }
            for row in rows(layout) {
                reference.entry(row).or_insert_with(|| vec![of_nothing; layout.sizes[3] as usize]);
            }
        }
        expected.with_tolerances()
    }

    /// A few hundred rows: the edges of the problem and of common tiles, and others at random. A backward
    /// problem has none of K's and V's gradients until [`with_sampled_keys`](Self::with_sampled_keys).
    pub fn sampled_rows(inputs: &Inputs) -> Self {
        let problem = &inputs.problem;
        let summed = problem.layout(Operand::Weights).or(problem.layout(Operand::MaskGrad));
        let (sums, sources) = summed.map(|layout| sample::sums(problem, layout)).unwrap_or_default();
        let mut queries = sample::queries(inputs);
        queries.extend(sources);
        let queries: Vec<_> = queries.into_iter().collect();
        let mut expected = match problem.is_backward() {
            false => Self::forward(inputs, &queries),
            true => Self::backward(problem, row_gradients(problem, inputs, &queries)),
        };
        // What is gathered from many queries is right only where the sample has them all.
        for Output { operand, reference, is_lower_bound, .. } in &mut expected.outputs {
            match operand {
                Operand::Weights | Operand::MaskGrad => reference.retain(|row, _| sums.contains(row)),
                Operand::MaxScores => *is_lower_bound = true,
                _ if is_summed_over_rows(*operand) => reference.clear(),
                _ => {}
            }
        }
        expected.with_tolerances()
    }

    /// Adds some rows of K's and V's gradients to [`sampled_rows`](Self::sampled_rows) of a backward
    /// problem; any other stays as it is. Each needs the softmax of every query of its heads, which would
    /// take minutes, so that comes from the [forward call](Inputs::forward), after a check of sampled rows.
    /// `read` fetches pieces of that call's output and statistics.
    pub fn with_sampled_keys<E: From<Error>>(
        mut self,
        inputs: &Inputs,
        read: impl FnOnce(&[Piece]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Self, E> {
        let problem = &inputs.problem;
        if !problem.is_backward() || problem.layout(Operand::WeightsGrad).is_some() {
            return Ok(self);
        }
        let heads = sample::groups(problem);
        let fetched = Fetched::read(problem, &heads, read)?;

        let mut queries: Vec<_> = sample::queries(inputs).into_iter().collect();
        queries.retain(|&[batch, head, _]| heads.contains(&[batch, head]));
        let forward = Self::forward(&inputs.forward(), &queries).with_tolerances();
        let wrong =
            |Mismatch(reason)| Error::new(ErrorKind::Driver, format!("the forward call is wrong: {reason}"));
        forward.outputs[0].check_rows(queries.iter().map(|&row| fetched.saved(row).out)).map_err(wrong)?;
        for reference in &forward.statistics {
            let Saved { maximum, sum, .. } = fetched.saved(reference.row);
            forward.check_pair(reference, maximum, sum).map_err(wrong)?;
        }

        let keys = key_gradients(problem, inputs, &heads, &sample::keys(inputs), |row| fetched.saved(row));
        self.set(keys);
        Ok(self.with_tolerances())
    }

    fn forward(inputs: &Inputs, queries: &[Row]) -> Self {
        let attended = attend(&inputs.problem, inputs, queries);
        let mut expected = Self { statistics: attended.statistics, ..Self::empty(&inputs.problem) };
        expected.set(attended.results);
        let dominated = expected
            .statistics
            .iter()
            .filter(|it| it.is_dominated() && !inputs.problem.may_have_fp8_weights());
        // A sum in f64 loses what is less, and that is all of an output where the leading key's value is 0.
        expected.outputs[0].dominated = dominated.map(|it| (it.row, it.sum - 1.0 + f64::EPSILON)).collect();
        expected
    }

    fn backward(problem: &Problem, gradients: Results) -> Self {
        let mut expected = Self::empty(problem);
        expected.set(gradients);
        expected
    }

    fn empty(problem: &Problem) -> Self {
        let output = |(operand, layout)| {
            let repeats = operand != Operand::QGrad && !Operand::TABLE_GRADS.contains(&operand)
                || problem.options.deterministic;
            Output {
                operand,
                layout,
                repeats,
                reference: Rows::new(),
                is_lower_bound: false,
                tolerance: 0.0,
                rms_tolerance: f64::INFINITY,
                dominated: BTreeMap::new(),
            }
        };
        Self { problem: *problem, outputs: written(problem).map(output).collect(), statistics: Vec::new() }
    }

    fn set(&mut self, references: Results) {
        for (operand, rows) in references {
            if let Some(output) = self.outputs.iter_mut().find(|it| it.operand == operand) {
                output.reference = rows;
            }
        }
    }

    /// The error rule.
    fn with_tolerances(mut self) -> Self {
        // Some rows are meant to be NaN or infinite. A dominated row has a rule of its own,
        // and its large values must not excuse the others' errors.
        let most = |output: &Output, size: fn(&Number) -> f64| {
            let usual = output.reference.iter().filter(|(row, _)| !output.dominated.contains_key(*row));
            usual.flat_map(|(_, numbers)| numbers).map(size).filter(|it| it.is_finite()).fold(0.0, f64::max)
        };
        let largest_of = |output: &Output| most(output, |it| it.exact.abs()).max(0.1);
        // A gradient may cancel to zero, so the largest of them all counts, but for sums over whole heads.
        let by_rows = self.outputs.iter().filter(|it| !is_summed_over_rows(it.operand));
        let largest_gradient =
            self.problem.is_backward().then(|| by_rows.map(largest_of).fold(0.0, f64::max));
        for output in &mut self.outputs {
            let plain_error = most(output, |it| (it.exact - f64::from(it.plain)).abs());
            let largest = largest_of(output).max(largest_gradient.unwrap_or(0.0));
            let is_coarse = self.problem.may_have_fp8_weights();
            if is_coarse && output.operand == Operand::Out {
                let plain_rms = output.rms(|it| it.exact - f64::from(it.plain));
                output.rms_tolerance = 1.5 * plain_rms + FP8_SUMS_LOSS * output.rms(|it| it.exact);
            }
            output.tolerance = match self.problem.dtype() {
                _ if is_coarse => 3.0 * plain_error + FP8_SUMS_LOSS * largest,
                DType::F32 => 4.0 * plain_error + 2e-6 * largest,
                half if largest_gradient.is_some() => 3.0 * plain_error + unit_roundoff(half) * largest,
                half => 2.0 * plain_error + unit_roundoff(half) * largest,
            };
        }
        self
    }

    /// What the call writes but for its row statistics, in the order of the table.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// Checks the whole span of each of the [`outputs`](Self::outputs).
    pub fn check(&self, spans: &[Vec<u8>]) -> Result<Accuracy, Mismatch> {
        Accuracy::worst_of(self.outputs.iter().zip(spans).map(|(output, span)| output.check(span)))
    }

    /// Checks a forward call's row statistics and log-sum-exp.
    pub fn check_stats(&self, stats: &[u8], lse: &[u8]) -> Result<(), Mismatch> {
        self.statistics.iter().try_for_each(|reference| {
            let index = row_index(&self.problem, reference.row) as usize;
            let [maximum, sum] = bytemuck::pod_read_unaligned(&stats[8 * index..][..8]);
            self.check_pair(reference, maximum, sum)?;
            self.check_lse(reference, bytemuck::pod_read_unaligned(&lse[4 * index..][..4]))
        })
    }

    /// How far a row's maximum may be off, and the logarithm of its sum.
    fn slack(&self, reference: &Statistics) -> (f64, f64) {
        // The hardware's tanh is good to 11 bits.
        let options = &self.problem.options;
        let may_be_capped = options.softcap.is_some() || options.score.is_some();
        let relative = match () {
            _ if options.allow_fp8 => 0.1,
            _ if options.fp8_q => 4e-3,
            _ if may_be_capped => 1e-3,
            _ => 4e-6,
        };
        let of_scores = reference.score_size * relative;
        (of_scores, unit_roundoff(self.problem.dtype()) + 1e-4)
    }

    /// Kernels rescale lazily, so their maximum is only near the true one: the pair counts as a whole.
    fn check_pair(&self, reference: &Statistics, maximum: f32, sum: f32) -> Result<(), Mismatch> {
        let (offset, log_ratio) =
            (f64::from(maximum) - reference.maximum, (f64::from(sum) / reference.sum).ln());
        let (of_scores, of_weights) = self.slack(reference);
        let right = if reference.sum.is_nan() {
            maximum.is_nan() || sum.is_nan()
        } else if reference.sum == 0.0 {
            maximum == f32::NEG_INFINITY && sum == 0.0
        } else if reference.maximum.abs() >= SWALLOWING_SIZE {
            offset.abs() <= of_scores && log_ratio.abs() <= of_weights
        } else {
            (offset + log_ratio).abs() <= of_scores + of_weights
        };
        right.then_some(()).ok_or_else(|| {
            let Statistics { row, maximum: true_maximum, sum: true_sum, .. } = reference;
            Mismatch(format!(
                "the statistics of row {row:?} are ({maximum:e}, {sum}), unlike ({true_maximum:e}, {true_sum})"
            ))
        })
    }

    fn check_lse(&self, reference: &Statistics, lse: f32) -> Result<(), Mismatch> {
        let (found, exact) = (f64::from(lse), reference.maximum + reference.sum.ln());
        let (of_scores, of_weights) = self.slack(reference);
        let right = found == exact
            || found.is_nan() && exact.is_nan()
            || (found - exact).abs() <= of_scores + of_weights;
        let wrong =
            || Mismatch(format!("the log-sum-exp of row {:?} is {lse:e}, not {exact:e}", reference.row));
        right.then_some(()).ok_or_else(wrong)
    }
}

fn is_summed_over_rows(operand: Operand) -> bool {
    operand.spec().is_per_head() || operand.spec().is_of_functions
}

fn row_index(problem: &Problem, row: Row) -> u64 {
    let [batch, head, query] = row.map(u64::from);
    (batch * u64::from(problem.heads()) + head) * u64::from(problem.len_q()) + query
}

/// A forward call's output and statistics, for all queries of some heads.
struct Fetched<'a> {
    problem: &'a Problem,
    /// How many rows of the output each piece holds.
    rows_a_piece: u32,
    /// For each head, its statistics and then the pieces of its output.
    heads: HashMap<[u32; 2], Vec<Vec<u8>>>,
}

impl<'a> Fetched<'a> {
    fn read<E>(
        problem: &'a Problem,
        heads: &[[u32; 2]],
        read: impl FnOnce(&[Piece]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Self, E> {
        let (out, len_q) = (&problem.out, problem.len_q());
        let rows_a_piece = if out.byte_strides()[2] < 1 << 16 { len_q.max(1) } else { 1 };
        let mut pieces = Vec::new();
        for &[batch, head] in heads {
            let first = row_index(problem, [batch, head, 0]);
            pieces.push((Operand::Stats, 8 * first..8 * (first + u64::from(len_q))));
            let bytes = |query| row_bytes(out, [batch, head, query]);
            let starts = (0..len_q).step_by(rows_a_piece as usize);
            pieces.extend(starts.map(|at| (Operand::Out, bytes(at).start..bytes(at + rows_a_piece - 1).end)));
        }
        let mut fetched = read(&pieces)?.into_iter();
        let of_head = |&head| (head, fetched.by_ref().take(1 + (len_q / rows_a_piece) as usize).collect());
        Ok(Self { problem, rows_a_piece, heads: heads.iter().map(of_head).collect() })
    }

    fn saved(&self, [batch, head, query]: Row) -> Saved {
        let (pieces, out) = (&self.heads[&[batch, head]], &self.problem.out);
        let [maximum, sum] = bytemuck::pod_read_unaligned(&pieces[0][8 * query as usize..][..8]);
        let Range { start, end } = row_bytes(out, [0, 0, query % self.rows_a_piece]);
        let piece = &pieces[1 + (query / self.rows_a_piece) as usize];
        Saved { out: decode_row(out, &piece[start as usize..end as usize]).collect(), maximum, sum }
    }
}

#[cfg(test)]
mod tests;
