//! Scans a mask once, for many calls.

use std::{ffi::c_void, fmt};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{Element, plan::check_stream, raw::Needs, tensors::Access};
use crate::{
    cuda::{Addresses, Executable},
    error::{Result, error},
    problem::{Layout, Operand, Problem},
};

/// Prepares masks of one dtype, shape and strides.
///
/// A call scans its mask to find the parts that it can skip. Calls that share a mask, as a model's
/// layers do, can share that scan's summary, even if their head dims, causality, windows and configs differ.
///
/// ```no_run
/// use sdpa_tune::{DType, Operand, Problem, Runtime, Tensors, half::bf16};
///
/// let runtime = Runtime::new(0)?;
/// let problem = Problem::builder(DType::Bf16, [2, 8, 4096, 64])
///     .prepared_mask(DType::Bool)
///     .strides(Operand::Mask, [0, 0, 4096, 1])
///     .build()?;
/// let (scan, plan) = (runtime.plan_mask_scan(&problem)?, runtime.plan(&problem)?);
///
/// let stream = runtime.context().default_stream();
/// let window: Vec<bool> = (0..4096 * 4096).map(|at| usize::abs_diff(at / 4096, at % 4096) < 256).collect();
/// let mask = stream.clone_htod(&window)?;
/// let mut summary = stream.alloc_zeros::<u8>(scan.summary_bytes().max(1))?;
/// let prepared = scan.run(&stream, &mask, &mut summary)?;
///
/// let tensor = || stream.alloc_zeros::<bf16>(2 * 8 * 4096 * 64);
/// let (q, k, v, mut out) = (tensor()?, tensor()?, tensor()?, tensor()?);
/// let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
/// for _layer in 0..32 {
///     let tensors = Tensors::new(&q, &k, &v, &mut out).prepared_mask(&prepared);
///     plan.run(&stream, tensors.workspace(&mut workspace))?;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct MaskScan {
    problem: Problem,
    layout: Layout,
    executable: Executable,
}

impl MaskScan {
    pub(super) fn new(problem: &Problem, executable: Executable) -> Result<Self> {
        let no_mask = || error!(Invalid, "the problem has no mask tensor; declare it in the builder");
        let layout = problem.layout(Operand::Mask).copied().ok_or_else(no_mask)?;
        Ok(Self { problem: problem.prepared(), layout, executable })
    }

    /// The size of a summary: about a bit for each element that is not broadcast. It is 0 where no
    /// call would read one.
    pub fn summary_bytes(&self) -> usize {
        self.executable.program().workspace_bytes as usize
    }

    /// Enqueues the scan of `mask` into `summary`, which must be aligned to 16 bytes. Like
    /// [`Plan::run`](super::Plan::run), it checks both, does not allocate or wait, and can be captured.
    pub fn run<'a, T: Element>(
        &self,
        stream: &CudaStream,
        mask: &'a (impl DevicePtr<T> + Sync),
        summary: &'a mut (impl DevicePtr<u8> + DevicePtrMut<u8> + Sync),
    ) -> Result<PreparedMask<'a, T>> {
        let device = self.executable.device();
        check_stream(device, stream)?;
        Access::Read(mask).check(Operand::Mask, &self.needs(), stream)?;
        Access::Write(summary).check(Operand::MaskSummary, &self.needs(), stream)?;
        {
            // Before the slices are bound, and until they are released: cudarc switches context for both.
            let _current = device.enter()?;
            let ((from, _read), (to, _written)) = (mask.device_ptr(stream), summary.device_ptr_mut(stream));
            // SAFETY: both slices are of this context and large enough, and cudarc keeps their memory
            // until the scan has run.
            unsafe { self.run_raw(stream.cu_stream().cast(), from, to) }?;
        }
        Ok(PreparedMask { layout: self.layout, mask, summary, written_bytes: self.summary_bytes() })
    }

    /// Like [`run`](Self::run), for memory and streams that cudarc does not own. Calls take the result
    /// through [`RawTensors::mask_summary`](super::RawTensors::mask_summary).
    ///
    /// A summary has an equal part for each (batch, head) matrix that is not broadcast, in that order.
    /// Consecutive parts are the summary of those matrices alone. Their contents may differ between
    /// releases.
    ///
    /// # Safety
    /// `stream` is as for [`Plan::run_raw`](super::Plan::run_raw). `mask` is of device memory that covers its
    /// shape and strides, and `summary` of [`summary_bytes`](Self::summary_bytes) that overlap nothing else.
    /// Both stay valid until the scan has run.
    pub unsafe fn run_raw(&self, stream: *mut c_void, mask: u64, summary: u64) -> Result<()> {
        self.needs().check_address(Operand::Mask, mask)?;
        self.needs().check_address(Operand::MaskSummary, summary)?;
        let addresses = Addresses::default().with(Operand::Mask, mask).with(Operand::Workspace, summary);
        // SAFETY: the caller's promise.
        unsafe { self.executable.run(stream.cast(), &addresses) }
    }

    pub(super) fn needs(&self) -> Needs<'_> {
        Needs { summary_bytes: self.summary_bytes() as u64, ..Needs::of(&self.problem) }
    }
}

/// A mask and its summary, for [`Tensors::prepared_mask`](super::Tensors::prepared_mask). It borrows
/// both, so neither can change while it lives.
///
/// It serves every problem whose mask has the same dtype, strides and sizes, apart from the number of
/// batch entries, heads or rows that it is broadcast over. Any other plan refuses it.
pub struct PreparedMask<'a, T> {
    pub(super) layout: Layout,
    pub(super) mask: &'a (dyn DevicePtr<T> + Sync),
    pub(super) summary: &'a (dyn DevicePtr<u8> + Sync),
    /// None at all, where the runtime that scanned had no kernel for it.
    pub(super) written_bytes: usize,
}

impl<T> fmt::Debug for PreparedMask<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PreparedMask").field("layout", &self.layout).finish_non_exhaustive()
    }
}
