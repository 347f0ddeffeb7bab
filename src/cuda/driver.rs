//! Starting the driver, its errors, and the calling thread's context.

use std::{fmt, ptr, sync::LazyLock};

use cudarc::driver::{
    DriverError,
    sys::{self, CUresult},
};

use crate::error::{Error, ErrorKind, Result, ensure, error};

/// A CUDA release, of the driver or of NVRTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    /// The first with tensor maps and `sm_90a`.
    pub(super) const OLDEST: Self = Self::new(12, 0);

    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// The newest CUDA that the installed driver runs. This starts no GPU.
pub fn driver_version() -> Result<Version> {
    static VERSION: LazyLock<Result<Version>> = LazyLock::new(|| {
        // SAFETY: this only opens the library. cudarc panics in any other call if it is missing.
        let present = unsafe { sys::is_culib_present() };
        ensure!(
            present,
            Unavailable,
            "no NVIDIA driver: libcuda.so.1 is neither in LD_LIBRARY_PATH nor among the system's libraries; \
             install the driver, or give the container access to a GPU"
        );
        let mut number = 0;
        // SAFETY: the library is there, and the pointer is to a local.
        unsafe { sys::cuDriverGetVersion(&mut number) }.during("asking the driver for its version")?;
        Ok(Version::new(number as u32 / 1000, number as u32 % 1000 / 10))
    });
    VERSION.clone()
}

/// Makes every other driver call safe to make.
pub(super) fn start() -> Result<Version> {
    let (version, oldest) = (driver_version()?, Version::OLDEST);
    ensure!(
        version >= oldest,
        Unavailable,
        "the driver runs CUDA {version}; install one for {oldest} or later"
    );
    cudarc::driver::result::init().map_err(|cause| {
        let reason = describe(cause);
        error!(
            Unavailable,
            "the CUDA {version} driver does not start: {reason}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    })?;
    Ok(version)
}

fn describe(cause: DriverError) -> String {
    let text = cause.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    format!("{text} ({:?})", cause.0)
}

/// Says what a failed driver call was for. Nothing is formatted on success.
pub(super) trait During<T> {
    fn during(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| {
            let full = cause.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
            let kind = if full { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
            Error::new(kind, format!("{action} failed: {}", describe(cause)))
        })
    }
}

impl During<()> for CUresult {
    fn during(self, action: impl fmt::Display) -> Result<()> {
        self.result().during(action)
    }
}

/// Gives the thread back the context that it had, or none, when dropped.
#[must_use]
pub struct RestoreContext(Option<sys::CUcontext>);

impl RestoreContext {
    /// For calls into cudarc, which switch context and leave it so.
    pub(super) fn save() -> Result<Self> {
        Ok(Self(Some(current_context()?)))
    }

    /// Makes `context` current for now.
    ///
    /// # Safety
    /// `context` is alive.
    pub(super) unsafe fn switch_to(context: sys::CUcontext) -> Result<Self> {
        let previous = current_context()?;
        if previous == context {
            return Ok(Self(None));
        }
        // SAFETY: the caller's promise.
        unsafe { sys::cuCtxSetCurrent(context) }.during("switching to the GPU's context")?;
        Ok(Self(Some(previous)))
    }
}

impl Drop for RestoreContext {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it was this thread's context, or null for none.
            unsafe { sys::cuCtxSetCurrent(previous) };
        }
    }
}

fn current_context() -> Result<sys::CUcontext> {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.during("asking for the current context")?;
    Ok(context)
}

/// Until dropped, this thread may load and unload modules without spoiling a graph capture.
#[must_use]
pub(super) struct RelaxedCapture(sys::CUstreamCaptureMode);

impl RelaxedCapture {
    pub fn enter() -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.during("relaxing the capture mode")?;
        Ok(Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}
