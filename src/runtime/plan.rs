//! A problem with its kernels loaded.

use std::{ffi::c_void, sync::Arc};

use cudarc::driver::CudaStream;

use super::{RawTensors, Tensors, raw::Needs};
use crate::{
    cuda::{Device, Executable},
    db::{Choice, Origin},
    error::{Result, ensure},
    plan::Program,
    problem::Problem,
};

/// How to solve one [`Problem`] on one GPU.
///
/// A plan keeps no state between runs, so any threads, streams and CUDA graphs may use it at once,
/// each with a workspace of its own.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) problem: Problem,
    pub(super) choice: Arc<Choice>,
    pub(super) executable: Executable,
}

impl Plan {
    /// The size of the scratch memory that a run needs. It is often 0. On a cache, it is the same under every
    /// config, and no larger for a problem with fewer sequences, queries or keys.
    pub fn workspace_bytes(&self) -> usize {
        self.choice.program.workspace_bytes as usize
    }

    /// How much of a [schedule](super::Scheduler) a run reads. It is 0 unless the problem is scheduled.
    pub fn schedule_bytes(&self) -> usize {
        self.choice.program.schedule_bytes as usize
    }

    /// The name of the kernel family.
    pub fn family(&self) -> &str {
        self.choice.config.family().name()
    }

    /// The family's knobs and their values, with 0 and 1 for switches. They may differ between releases.
    pub fn knobs(&self) -> impl Iterator<Item = (&str, u32)> {
        self.choice.config.knobs().map(|(knob, value)| (knob.name, value))
    }

    /// Where the config came from.
    pub fn origin(&self) -> &Origin {
        &self.choice.origin
    }

    /// Enqueues the call on `stream`, after checking each tensor's device, dtype, size and alignment.
    ///
    /// A tensor that fails is [`Invalid`](crate::ErrorKind::Invalid), and nothing is enqueued. The stream and
    /// the slices must come from one `CudaContext` value, as cudarc orders only the work of one. Like
    /// cudarc's own launches, this believes the length and the address that a `DevicePtr` gives.
    ///
    /// It does not allocate, compile or wait, and leaves the thread's current context as it was.
    /// It can be captured in a CUDA graph where cudarc's event tracking is off.
    pub fn run(&self, stream: &CudaStream, mut tensors: Tensors<'_>) -> Result<()> {
        let device = self.executable.device();
        check_stream(device, stream)?;
        // Before the slices are bound, and until they are released: cudarc switches context for both.
        let _current = device.enter()?;
        let (raw, _released_after_launch) = tensors.bind(&self.needs(), stream)?;
        // SAFETY: `bind` checked that each slice is of this context and large enough. cudarc keeps a
        // slice's memory until the work that was enqueued while it was bound has run.
        unsafe { self.run_raw(stream.cu_stream().cast(), &raw) }
    }

    /// Like [`run`](Self::run), for memory and streams that cudarc does not own. Only alignment,
    /// the sizes of the workspace and of a mask's summary, and that nothing is missing can be checked.
    ///
    /// ```no_run
    /// # fn call(plan: &sdpa_tune::Plan, [q, k, v, out, scratch]: [u64; 5]) -> sdpa_tune::Result<()> {
    /// let tensors = sdpa_tune::RawTensors::new(q, k, v, out).workspace(scratch, plan.workspace_bytes());
    /// // SAFETY: the buffers were allocated for the plan's problem, and null is the default stream.
    /// unsafe { plan.run_raw(std::ptr::null_mut(), &tensors) }
    /// # }
    /// ```
    ///
    /// The call keeps to the SMs of a green context if `stream` is one of its streams, or is the null stream
    /// while that context is current.
    ///
    /// # Safety
    /// `stream` is a `CUstream` of the runtime's context or, if that is the primary one, of a green context on
    /// its GPU. Every address is of device memory that covers its tensor's shape and strides, and stays valid
    /// until the call has run. What the call writes, the workspace included, overlaps nothing else.
    pub unsafe fn run_raw(&self, stream: *mut c_void, tensors: &RawTensors) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.executable.run(stream.cast(), tensors.checked(&self.needs())?) }
    }

    pub(crate) fn program(&self) -> &Program {
        &self.choice.program
    }

    pub(super) fn needs(&self) -> Needs<'_> {
        let Program { workspace_bytes, summary_bytes, schedule_bytes, .. } = *self.choice.program;
        Needs { problem: &self.problem, workspace_bytes, summary_bytes, schedule_bytes }
    }
}

pub(super) fn check_stream(device: &Device, stream: &CudaStream) -> Result<()> {
    let (ours, theirs) = (device.context(), stream.context());
    ensure!(
        ours == theirs,
        Invalid,
        "the stream is of another context (GPU {}) than the plan (GPU {}); plan with a runtime on that one",
        theirs.ordinal(),
        ours.ordinal()
    );
    Ok(())
}

#[cfg(feature = "internals")]
impl Plan {
    /// For benchmarks that compare a run with its bare launches.
    #[doc(hidden)]
    pub fn executable(&self) -> &Executable {
        &self.executable
    }
}
