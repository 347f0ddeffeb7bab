//! The scan of a mask of any rank. Its summary has a part for each matrix that is not broadcast, in order.

use std::ffi::c_void;

use super::{
    View,
    fold::{Step, simplified},
    runs::Loops,
};
use crate::{DType, MaskScan, Operand, Problem, Result, Runtime};

/// The fewest steps that walk a mask's (rows, keys) matrices in order, from the outermost.
pub(super) fn distinct_matrices(mask: &View) -> Vec<Step> {
    let leading = mask.shape.len().saturating_sub(2);
    simplified(mask.shape.iter().copied().zip(mask.strides.iter().copied()).take(leading))
}

/// One scan for each index of the dimensions that are left beside a batch and heads. So all masks of a dtype
/// share one kernel, and a bundle can scan all of them or none.
#[derive(Debug)]
pub struct Scans {
    scan: MaskScan,
    /// Over the mask and its summary.
    loops: Loops,
    matrix_bytes: usize,
}

impl Scans {
    /// For masks of this view, at any address.
    pub fn new(runtime: &Runtime, dtype: DType, mask: &View) -> Result<Self> {
        let mut outer = distinct_matrices(mask);
        let [heads, batch] = [(); 2].map(|()| outer.pop().unwrap_or((1, 0)));
        let mut last = mask.steps();
        let [keys, rows] = [(); 2].map(|()| last.next().unwrap_or((1, 0)));
        let len_q = if rows.1 == 0 { 1 } else { rows.0 };
        // Only the mask matters to a scan, so the other tensors are empty.
        let q_dtype = if dtype == DType::Bool { DType::F32 } else { dtype };
        let builder =
            Problem::builder(q_dtype, [batch.0, heads.0, len_q, 0]).len_k(keys.0).prepared_mask(dtype);
        let element_bytes = dtype.bytes() as usize;
        let builder = builder.strides(Operand::Mask, [batch.1, heads.1, rows.1, keys.1]);
        let scan = runtime.plan_mask_scan(&builder.alignment(Operand::Mask, element_bytes).build()?)?;

        let (mut loops, mut inner_bytes) = (Vec::new(), scan.summary_bytes());
        for (count, stride) in outer.into_iter().rev() {
            loops.insert(0, (count, vec![stride * element_bytes, inner_bytes]));
            inner_bytes = inner_bytes.saturating_mul(count);
        }
        let matrix_bytes = scan.summary_bytes().checked_div(batch.0 * heads.0).unwrap_or(0);
        Ok(Self { scan, loops: Loops(loops), matrix_bytes })
    }

    /// The size of one matrix's summary. It is 0 where no call would read one.
    pub fn matrix_bytes(&self) -> usize {
        self.matrix_bytes
    }

    /// Enqueues them all.
    ///
    /// # Safety
    /// As for [`MaskScan::run_raw`], where `mask` covers the whole view and `summary` all of its matrices.
    pub unsafe fn run(&self, stream: *mut c_void, mask: u64, summary: u64) -> Result<()> {
        (0..self.loops.turns()).try_for_each(|turn| {
            let offset = |tensor| self.loops.offset(turn, tensor) as u64;
            // SAFETY: the caller's promise. Each scan's tensors lie within the whole ones.
            unsafe { self.scan.run_raw(stream, mask + offset(0), summary + offset(1)) }
        })
    }
}
