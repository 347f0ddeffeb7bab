//! Attention and its gradients on the CPU: exactly, in `f64`, and plainly, in the input's own precision.

mod backward;
mod cache;
mod forward;
mod functions;
mod number;
mod sequence;
mod softmax;

use std::collections::BTreeMap;

pub use backward::{Saved, gradients, key_gradients, row_gradients};
pub use cache::{appended_rows, key_row, query_row};
pub use forward::attend;
pub use functions::RowFunctions;
pub use number::{Number, rounded, unit_roundoff};
pub use sequence::{Sequence, Sequences};
pub use softmax::{SWALLOWING_SIZE, Statistics};

use crate::problem::{DType, Layout, Operand, Problem};

/// A row of a tensor: batch entry, head, and query or key.
pub type Row = [u32; 3];

/// Some rows of a result.
pub type Rows = BTreeMap<Row, Vec<Number>>;

/// Some rows of each result. A row that is missing is zeros.
pub type Results = BTreeMap<Operand, Rows>;

/// The contents of a call's tensors, which need not exist anywhere in full.
pub trait Elements: Sync {
    /// Some elements of a row, or none of an optional tensor that is not given. A boolean is 0 or 1.
    fn row(&self, operand: Operand, row: Row, columns: std::ops::Range<u32>) -> Vec<f32>;

    /// One of the lengths, offsets or pages, counted row by row. Asked only where the problem has them.
    fn integer(&self, operand: Operand, index: u32) -> i32;

    /// A number as a tensor of this dtype would hold it.
    fn stored(&self, _dtype: DType, value: f32) -> f32 {
        value
    }

    /// The seed and offset of dropout.
    fn seed(&self) -> [u64; 2];
}

/// Where a row of scores lies in a tensor that is summed over its axes of size 1.
fn summed_row(layout: &Layout, row: Row) -> Row {
    std::array::from_fn(|axis| if layout.sizes[axis] == 1 { 0 } else { row[axis] })
}

/// The same in the mask's gradient, which may be summed over a part of the batch.
fn mask_grad_row(problem: &Problem, layout: &Layout, row: Row) -> Row {
    let [_, head, query] = summed_row(layout, row);
    [problem.mask_grad_entries().offset(row[0]) as u32, head, query]
}

/// Adds to a row, which starts as zeros.
fn add_row(results: &mut Results, operand: Operand, row: Row, numbers: &[Number]) {
    let sums =
        results.entry(operand).or_default().entry(row).or_insert_with(|| vec![Number::ZERO; numbers.len()]);
    sums.iter_mut().zip(numbers).for_each(|(sum, &number)| *sum += number);
}
