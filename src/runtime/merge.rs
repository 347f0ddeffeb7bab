//! Merges results of attention over disjoint keys.

use std::ffi::c_void;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{
    Element,
    plan::check_stream,
    tensors::{Access, Sealed},
};
use crate::{
    cuda::{Addresses, Executable},
    error::{Result, ensure},
    problem::{MergeTensor, Merging},
};

/// Turns the results of the same queries on disjoint keys into the result on all of them, as a shared prefix or a
/// ring needs. A sink belongs to just one of the parts.
///
/// A part whose log-sum-exp is infinite saw no key, and its output is not read. If all are, the output is zeros
/// and the log-sum-exp `-inf`.
///
/// ```no_run
/// use sdpa_tune::{DType, MergeBuilder, Runtime, half::bf16};
///
/// let runtime = Runtime::new(0)?;
/// let merge = runtime.plan_merge(&MergeBuilder::new(DType::Bf16, [2, 1, 8, 100, 64]))?;
///
/// let stream = runtime.context().default_stream();
/// let (outs, lses) = (stream.alloc_zeros::<bf16>(2 * 800 * 64)?, stream.alloc_zeros::<f32>(2 * 800)?);
/// let (mut out, mut lse) = (stream.alloc_zeros::<bf16>(800 * 64)?, stream.alloc_zeros::<f32>(800)?);
/// merge.run(&stream, &outs, &lses, &mut out, &mut lse)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Merge {
    pub(super) merging: Merging,
    pub(super) executable: Executable,
}

impl Merge {
    /// Enqueues it. Like [`Plan::run`](super::Plan::run), it checks each tensor, does not allocate or wait, and can
    /// be captured.
    pub fn run<P: Element, T: Element>(
        &self,
        stream: &CudaStream,
        outs: &impl DevicePtr<P>,
        lses: &impl DevicePtr<f32>,
        out: &mut impl DevicePtrMut<T>,
        lse: &mut impl DevicePtrMut<f32>,
    ) -> Result<()> {
        let device = self.executable.device();
        check_stream(device, stream)?;
        self.check(MergeTensor::Outs, &Access::Read(outs), stream)?;
        self.check(MergeTensor::Lses, &Access::Read(lses), stream)?;
        self.check(MergeTensor::Out, &Access::Write(out), stream)?;
        self.check(MergeTensor::Lse, &Access::Write(lse), stream)?;
        // Before the slices are bound, and until they are released: cudarc switches context for both.
        let _current = device.enter()?;
        let bound = [
            outs.device_ptr(stream),
            lses.device_ptr(stream),
            out.device_ptr_mut(stream),
            lse.device_ptr_mut(stream),
        ];
        // SAFETY: each slice is of this context and large enough, and cudarc keeps its memory until this has run.
        unsafe { self.run_raw(stream.cu_stream().cast(), bound.each_ref().map(|(address, _)| *address)) }
    }

    /// Like [`run`](Self::run), with the addresses of the same four tensors. The last may be 0.
    ///
    /// # Safety
    /// As for [`Plan::run_raw`](super::Plan::run_raw).
    pub unsafe fn run_raw(&self, stream: *mut c_void, tensors: [u64; 4]) -> Result<()> {
        let mut addresses = Addresses::default();
        for (tensor, address) in MergeTensor::ALL.into_iter().zip(tensors) {
            let (alignment, is_unused) =
                (self.merging.layout(tensor).alignment, self.merging.span_bytes(tensor) == 0);
            ensure!(
                is_unused || address != 0 || tensor == MergeTensor::Lse,
                Invalid,
                "{tensor:?} is missing"
            );
            ensure!(
                is_unused || address.is_multiple_of(alignment.into()),
                Invalid,
                "{tensor:?} at {address:#x} is not aligned to {alignment} bytes; move it, or state its alignment"
            );
            addresses.set(tensor.operand(), address);
        }
        // SAFETY: the caller's promise.
        unsafe { self.executable.run(stream.cast(), &addresses) }
    }

    fn check<T: Sealed>(
        &self,
        tensor: MergeTensor,
        slice: &Access<'_, T>,
        stream: &CudaStream,
    ) -> Result<()> {
        slice.check_context(tensor, stream)?;
        let dtype = self.merging.layout(tensor).dtype;
        ensure!(
            T::HOLDS.contains(&dtype),
            Invalid,
            "{tensor:?} is a slice of {}, and not {dtype}; make them agree",
            T::NAME
        );
        self.check_size(tensor, slice.bytes())
    }

    pub(super) fn check_size(&self, tensor: MergeTensor, bytes: usize) -> Result<()> {
        let needed = self.merging.span_bytes(tensor);
        ensure!(
            bytes as u64 >= needed,
            Invalid,
            "{tensor:?} has {bytes} bytes and needs {needed}; pass a buffer that large"
        );
        Ok(())
    }
}
