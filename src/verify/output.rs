//! What one tensor that a call writes must hold.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::tensor::{nth_row, read_row, row_count};
use crate::{
    problem::{DType, Layout, Operand},
    reference::{Number, Row, Rows, rounded},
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

impl Accuracy {
    /// The one that is nearest its tolerance, or every mismatch.
    pub fn worst_of(verdicts: impl IntoIterator<Item = Result<Self, Mismatch>>) -> Result<Self, Mismatch> {
        let (mut worst, mut mismatches) = (Self::default(), Vec::new());
        for verdict in verdicts {
            match verdict {
                Ok(next) if next.error * worst.tolerance >= worst.error * next.tolerance => worst = next,
                Ok(_) => {}
                Err(Mismatch(reason)) => mismatches.push(reason),
            }
        }
        if mismatches.is_empty() { Ok(worst) } else { Err(Mismatch(mismatches.join("\n  "))) }
    }
}

/// The reference for some or all rows of a tensor.
#[derive(Clone, Debug)]
pub struct Output {
    pub operand: Operand,
    pub layout: Layout,
    /// Whether every run of one program must give it the same bits.
    pub repeats: bool,
    pub(super) reference: Rows,
    /// The reference is a maximum over sampled rows, so any larger value may be right.
    pub(super) is_lower_bound: bool,
    /// The largest absolute error that is right.
    pub(super) tolerance: f64,
    /// The same for the root of the mean square, where the largest error of the plain way excuses too much.
    pub(super) rms_tolerance: f64,
    /// The rows of an output that one key dominates, with the weight of the other keys beside its own.
    pub(super) dominated: BTreeMap<Row, f64>,
}

impl Output {
    /// The rows that have a reference.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.reference.keys().copied()
    }

    /// Over the reference, where that is finite.
    pub(super) fn rms(&self, of: impl Fn(&Number) -> f64) -> f64 {
        let squares = self.reference.values().flatten().map(|it| of(it).powi(2));
        self.root_of_mean(squares.filter(|it| it.is_finite()).sum())
    }

    fn root_of_mean(&self, sum: f64) -> f64 {
        (sum / (self.reference.len() as f64 * f64::from(self.layout.sizes[3])).max(1.0)).sqrt()
    }

    /// Checks the bytes of the whole span. Rows outside the sample must be finite, so fill it with
    /// [`super::POISON`] before the run.
    pub fn check(&self, span: &[u8]) -> Result<Accuracy, Mismatch> {
        let layout = &self.layout;
        let accuracy = self.check_rows(self.rows().map(|row| read_row(layout, span, row).collect()))?;
        if (self.reference.len() as u64) < row_count(layout) {
            let rows = (0..row_count(layout)).into_par_iter().map(|index| nth_row(layout, index));
            let is_written = |it: f32| it.is_finite() || self.is_lower_bound && it == f32::NEG_INFINITY;
            if let Some(row) = rows.find_first(|&row| !read_row(layout, span, row).all(is_written)) {
                return Err(Mismatch(format!(
                    "row {row:?} of {:?} is unwritten or not finite",
                    self.operand
                )));
            }
        }
        Ok(accuracy)
    }

    /// Checks only those [`rows`](Self::rows), for an output too large to fetch.
    pub fn check_rows(&self, rows: impl Iterator<Item = Vec<f32>>) -> Result<Accuracy, Mismatch> {
        let mut accuracy = Accuracy { error: 0.0, tolerance: self.tolerance };
        let (mut wrong_rows, mut worst, mut squares) = (Vec::new(), (0.0, String::new()), 0.0);
        for ((&[batch, head, row], numbers), found) in self.reference.iter().zip(rows) {
            let allowance = self.allowance([batch, head, row], numbers);
            for (column, (found, &Number { exact, has_terms, .. })) in
                found.into_iter().zip(numbers).enumerate()
            {
                let allowed = if has_terms { allowance(exact) } else { 0.0 };
                let error = match (found.is_nan(), exact.is_nan()) {
                    (true, true) => 0.0,
                    (false, false) if self.is_lower_bound && f64::from(found) >= exact => 0.0,
                    (false, false) => (f64::from(found) - exact).abs(),
                    _ => f64::INFINITY,
                };
                accuracy.error = accuracy.error.max(error);
                squares += error * error;
                if error > allowed && wrong_rows.last() != Some(&[batch, head, row]) {
                    wrong_rows.push([batch, head, row]);
                }
                if error > allowed && error > worst.0 {
                    let place = format!("{:?}[{batch}, {head}, {row}, {column}]", self.operand);
                    worst = (error, format!("{place} is {found:?}, not {exact:.6e} ± {allowed:.2e}"));
                }
            }
        }
        match (wrong_rows.first(), wrong_rows.last()) {
            (Some(first), Some(last)) => Err(Mismatch(format!(
                "{}; {} of {} rows are wrong, from {first:?} to {last:?}",
                worst.1,
                wrong_rows.len(),
                self.reference.len()
            ))),
            _ if self.root_of_mean(squares) > self.rms_tolerance => Err(Mismatch(format!(
                "the RMS error of {:?} is {:.2e}, and may be {:.2e}",
                self.operand,
                self.root_of_mean(squares),
                self.rms_tolerance
            ))),
            _ => Ok(accuracy),
        }
    }

    /// The error that an element of a row may have, from its exact value. A dominated row is rounded rightly,
    /// but for what the other keys add.
    fn allowance(&self, row: Row, numbers: &[Number]) -> impl Fn(f64) -> f64 {
        let (dtype, tolerance) = (self.layout.dtype, self.tolerance);
        let smallest = if dtype == DType::F16 { 6e-8 } else { 0.0 };
        let largest = || numbers.iter().fold(1.0, |most: f64, it| most.max(it.exact.abs()));
        let of_others = self.dominated.get(&row).map(|others| others * largest());
        move |exact| match of_others {
            Some(added) => (rounded(dtype, exact) - exact).abs() + 1e-6 * exact.abs() + smallest + added,
            None => tolerance,
        }
    }

    /// Checks that two spans differ by no more than either may differ from the reference, and that most of
    /// their 16-bit elements do not differ at all.
    pub fn check_agreement(&self, first: &[u8], second: &[u8]) -> Result<Accuracy, Mismatch> {
        let elements = |span, row| read_row(&self.layout, span, row);
        let mut theirs = self.clone();
        theirs.reference.retain(|row, _| !self.dominated.contains_key(row));
        for (&row, numbers) in &mut theirs.reference {
            numbers.iter_mut().zip(elements(second, row)).for_each(|(number, it)| number.exact = it.into());
        }
        let accuracy = theirs.check_rows(theirs.rows().map(|row| elements(first, row).collect()))?;
        let pairs = || self.rows().flat_map(|row| elements(first, row).zip(elements(second, row)));
        let (unequal, count) = (pairs().filter(|(x, y)| x != y && !x.is_nan()).count(), pairs().count());
        if self.layout.dtype.is_half() && 2 * unequal > count {
            return Err(Mismatch(format!("{unequal} of {count} elements of {:?} differ", self.operand)));
        }
        Ok(accuracy)
    }
}
