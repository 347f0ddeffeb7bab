//! What a kernel's output must be, and how close is right.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::{
    inputs::Inputs,
    tensor::{nth_row, read_row, row_count, rows},
};
use crate::{
    problem::{DType, Problem},
    reference::{Attended, Row, SWALLOWING_SIZE, attend, unit_roundoff},
};

/// How an output is wrong, with the worst element.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(pub String);

/// How close a right output was.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// The largest absolute error in the rows compared.
    pub error: f64,
    pub tolerance: f64,
}

/// The reference for some or all rows: computed once, then compared with any number of outputs.
#[derive(Clone, Debug)]
pub struct Expected {
    problem: Problem,
    rows: Vec<Attended>,
    tolerance: f64,
}

impl Expected {
    pub fn all_rows(inputs: &Inputs) -> Self {
        Self::of_rows(inputs, &rows(&inputs.problem.out).collect::<Vec<_>>())
    }

    /// A few hundred rows: the edges of the problem and of common tiles, and others at random.
    pub fn sampled_rows(inputs: &Inputs) -> Self {
        Self::of_rows(inputs, &sample(&inputs.problem))
    }

    fn of_rows(inputs: &Inputs, rows: &[Row]) -> Self {
        let rows = attend(&inputs.problem, inputs, rows);
        let pairs = rows.iter().flat_map(|row| row.exact.iter().zip(&row.plain));
        // `max` passes over the NaN of rows that are meant to be NaN.
        let (largest, plain_error) = pairs.fold((0.1_f64, 0.0_f64), |(largest, error), (exact, plain)| {
            (largest.max(exact.abs()), error.max((exact - plain).abs()))
        });
        let tolerance = match inputs.problem.dtype() {
            DType::F32 => 4.0 * plain_error + 1e-5 * largest,
            half => 2.0 * plain_error + unit_roundoff(half) * largest,
        };
        Self { problem: inputs.problem, rows, tolerance }
    }

    /// The largest absolute error that is right.
    pub fn tolerance(&self) -> f64 {
        self.tolerance
    }

    /// Checks the bytes of the output's whole span, and of the row statistics if they were asked for.
    /// Rows outside the sample must be finite, so fill both buffers with [`super::POISON`] before the run.
    pub fn check(&self, out: &[u8], stats: Option<&[u8]>) -> Result<Accuracy, Mismatch> {
        let layout = &self.problem.out;
        let accuracy = self.check_rows(self.rows().map(|row| read_row(layout, out, row).collect()))?;
        if (self.rows.len() as u64) < row_count(layout) {
            let rows = (0..row_count(layout)).into_par_iter().map(|index| nth_row(layout, index));
            if let Some(row) = rows.find_first(|&row| !read_row(layout, out, row).all(f32::is_finite)) {
                return Err(Mismatch(format!("row {row:?} of the output is unwritten or not finite")));
            }
        }
        stats.map_or(Ok(()), |stats| self.rows.iter().try_for_each(|row| self.check_stats(row, stats)))?;
        Ok(accuracy)
    }

    /// Checks that two outputs differ by no more than either may differ from the reference, and that most of
    /// their 16-bit elements do not differ at all.
    pub fn check_agreement(&self, first: &[u8], second: &[u8]) -> Result<Accuracy, Mismatch> {
        let elements = |span, row| read_row(&self.problem.out, span, row);
        let mut theirs = self.clone();
        for reference in &mut theirs.rows {
            reference.exact = elements(second, reference.row).map(f64::from).collect();
        }
        let accuracy = theirs.check_rows(self.rows().map(|row| elements(first, row).collect()))?;
        let pairs = || self.rows().flat_map(|row| elements(first, row).zip(elements(second, row)));
        let (unequal, count) = (pairs().filter(|(x, y)| x != y && !x.is_nan()).count(), pairs().count());
        if self.problem.dtype().is_half() && 2 * unequal > count {
            return Err(Mismatch(format!("{unequal} of {count} elements differ")));
        }
        Ok(accuracy)
    }

    /// The rows that have a reference.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.rows.iter().map(|reference| reference.row)
    }

    /// Checks only those [`rows`](Self::rows), for an output too large to fetch.
    pub fn check_rows(&self, rows: impl Iterator<Item = Vec<f32>>) -> Result<Accuracy, Mismatch> {
        let mut accuracy = Accuracy { error: 0.0, tolerance: self.tolerance };
        let (mut wrong_rows, mut worst) = (Vec::new(), (0.0, String::new()));
        for (reference, row) in self.rows.iter().zip(rows) {
            let allowed = if reference.sum == 0.0 { 0.0 } else { self.tolerance };
            for (column, (found, &exact)) in row.into_iter().zip(&reference.exact).enumerate() {
                let error = match (found.is_nan(), exact.is_nan()) {
                    (true, true) => 0.0,
                    (false, false) => (f64::from(found) - exact).abs(),
                    _ => f64::INFINITY,
                };
                accuracy.error = accuracy.error.max(error);
                if error > allowed && wrong_rows.last() != Some(&reference.row) {
                    wrong_rows.push(reference.row);
                }
                if error > allowed && error > worst.0 {
                    let [batch, head, query] = reference.row;
                    let place = format!("out[{batch}, {head}, {query}, {column}]");
                    worst = (error, format!("{place} is {found}, not {exact:.6} ± {allowed:.2e}"));
                }
            }
        }
        match (wrong_rows.first(), wrong_rows.last()) {
            (Some(first), Some(last)) => Err(Mismatch(format!(
                "{}; {} of {} rows are wrong, from {first:?} to {last:?}",
                worst.1,
                wrong_rows.len(),
                self.rows.len()
            ))),
            _ => Ok(accuracy),
        }
    }

    /// Kernels rescale lazily, so their maximum is only near the true one: the pair counts as a whole.
    fn check_stats(&self, reference: &Attended, stats: &[u8]) -> Result<(), Mismatch> {
        let [batch, head, query] = reference.row.map(|index| index as usize);
        let index = (batch * self.problem.heads() as usize + head) * self.problem.len_q() as usize + query;
        let [maximum, sum] = bytemuck::pod_read_unaligned::<[f32; 2]>(&stats[8 * index..][..8]);
        let (offset, log_ratio) =
            (f64::from(maximum) - reference.maximum, (f64::from(sum) / reference.sum).ln());
        // The hardware's tanh is good to 11 bits.
        let of_scores = reference.score_size * if self.problem.softcap.is_some() { 1e-3 } else { 4e-6 };
        let of_weights = unit_roundoff(self.problem.dtype()) + 1e-4;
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
            let Attended { row, maximum: true_maximum, sum: true_sum, .. } = reference;
            Mismatch(format!(
                "the statistics of row {row:?} are ({maximum:e}, {sum}), unlike ({true_maximum:e}, {true_sum})"
            ))
        })
    }
}

/// Few heads, as reading a head's K and V costs as much as many of its rows.
fn sample(problem: &Problem) -> Vec<Row> {
    if problem.rows() == 0 {
        return Vec::new();
    }
    let [batches, heads, len_q, _] = problem.q.sizes;
    let mut random = fastrand::Rng::with_seed(problem.rows());
    let mut chosen = vec![[0, 0], [batches - 1, heads - 1], [0, heads - 1], [batches - 1, 0]];
    chosen.extend((0..4).map(|_| [random.u32(..batches), random.u32(..heads)]));
    let mut rows = BTreeSet::new();
    for [batch, head] in chosen {
        let last_tile = (len_q - 1) / 64 * 64;
        let edges = [0, 1, 63, 64, 127, 128, 191, 192, last_tile.saturating_sub(1), last_tile, len_q - 1];
        let queries = edges.into_iter().chain((0..21).map(|_| random.u32(..len_q)));
        rows.extend(queries.filter(|&query| query < len_q).map(|query| [batch, head, query]));
    }
    rows.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{problem::Causal, verify::HostTensor};

    /// The first 200 queries see no key.
    fn inputs() -> Inputs {
        let builder = Problem::builder(DType::Bf16, [2, 2, 500, 16]).len_k(300).causal(Causal::BottomRight);
        Inputs::random(&builder.build().unwrap(), 1)
    }

    /// The exact output, but for `change` added to one element.
    fn output(all: &Expected, at: [u32; 4], change: f32) -> Vec<u8> {
        let element = |index @ [batch, head, query, column]: [u32; 4]| {
            let exact = all.rows[((batch * 2 + head) * 500 + query) as usize].exact[column as usize];
            exact as f32 + if index == at { change } else { 0.0 }
        };
        HostTensor::from_fn(all.problem.out, element).period().to_vec()
    }

    #[test]
    fn one_wrong_element_is_found_and_named() {
        let all = Expected::all_rows(&inputs());
        let check = |at, change| all.check(&output(&all, at, change), None);
        assert!(check([0; 4], 0.0).unwrap().tolerance < 0.05);
        assert!(check([1, 0, 333, 5], 0.05).unwrap_err().0.starts_with("out[1, 0, 333, 5]"));
        assert!(check([1, 0, 333, 5], f32::NAN).is_err());
        assert!(check([0, 0, 7, 0], 1e-20).is_err(), "an empty row is exactly zero");
    }

    #[test]
    fn nan_is_found_outside_the_sample() {
        let (all, sampled) = (Expected::all_rows(&inputs()), Expected::sampled_rows(&inputs()));
        let unsampled = |query: &u32| sampled.rows.iter().all(|row| row.row != [1, 1, *query]);
        let at = [1, 1, (300..).find(unsampled).unwrap(), 3];
        assert!(sampled.check(&output(&all, at, 0.0), None).is_ok());
        assert!(sampled.check(&output(&all, at, f32::NAN), None).is_err());
    }

    #[test]
    fn statistics_may_keep_an_old_maximum_but_not_a_wrong_sum() {
        let all = Expected::all_rows(&inputs());
        let check = |lag: f64, factor: f64| {
            let pair = |row: &Attended| [(row.maximum - lag) as f32, (row.sum * factor) as f32];
            let stats: Vec<_> = all.rows.iter().map(pair).collect();
            all.check(&output(&all, [0; 4], 0.0), Some(bytemuck::cast_slice(&stats)))
        };
        assert!(check(3.0, 3_f64.exp()).is_ok());
        assert!(check(0.0, 1.02).is_err());
    }
}
