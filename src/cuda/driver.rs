//! Starting the driver, its errors, and the calling thread's context.

use std::{ffi::c_int, fmt, ptr, sync::LazyLock};

use cudarc::driver::{
    DriverError,
    sys::{self, CUresult},
};
use libloading::{Library, os::unix};

use super::{discovery, entry_points::EntryPoints};
use crate::error::{Error, ErrorKind, Result, error};

/// A CUDA release, of the driver or of NVRTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    /// The first with tensor maps and `sm_90a`.
    pub const OLDEST: Self = Self::new(12, 0);

    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// Why there is no driver to call.
#[derive(Clone)]
enum Failure {
    /// This machine has no driver, or shows us no GPU.
    Absent(Error),
    Broken(Error),
}

impl From<Failure> for Error {
    fn from((Failure::Absent(cause) | Failure::Broken(cause)): Failure) -> Self {
        cause
    }
}

struct Driver {
    _library: Library,
    version: Version,
    entry_points: EntryPoints,
}

static DRIVER: LazyLock<Result<Driver, Failure>> = LazyLock::new(load);

/// The newest CUDA that the installed driver runs. This starts no GPU.
pub fn driver_version() -> Result<Version> {
    Ok(DRIVER.as_ref().map_err(Failure::clone)?.version)
}

/// One of those that cudarc may lack.
pub(super) fn entry_point<T>(pick: impl FnOnce(&EntryPoints) -> Option<T>) -> Result<T, DriverError> {
    let found = DRIVER.as_ref().ok().and_then(|driver| pick(&driver.entry_points));
    found.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED))
}

/// The library that cudarc will load, in its order. cudarc itself would panic without one, and never unload a stub,
/// which the loader would then give to PyTorch as `libcuda.so.1`.
fn load() -> Result<Driver, Failure> {
    // SAFETY: the driver's initialisers have no preconditions.
    let open = |name, flags| {
        unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | flags) }.ok().map(Library::from)
    };
    let library = open("libcuda.so", 0).or_else(|| open("libcuda.so.1", 0)).ok_or_else(|| {
        Failure::Absent(error!(
            Unavailable,
            "no NVIDIA driver: libcuda.so.1 is neither in LD_LIBRARY_PATH nor among the system's libraries; \
             install the driver, or give the container access to a GPU"
        ))
    })?;
    // A program that is linked with the driver has it already, whatever stub is on the path.
    examine(library).or_else(|failure| open("libcuda.so.1", libc::RTLD_NOLOAD).map_or(Err(failure), examine))
}

fn examine(library: Library) -> Result<Driver, Failure> {
    // SAFETY: that is the function's type.
    let ask = unsafe { library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion") };
    let ask = *ask.map_err(|cause| {
        let cause = loader_complaint(&cause);
        Failure::Broken(error!(
            Unavailable,
            "cannot use the driver: {cause}; remove that file, or reinstall it"
        ))
    })?;
    let mut number = 0;
    // SAFETY: the pointer is to a local. Only a stub fails.
    if unsafe { ask(&mut number) } != 0 {
        return Err(stub(ask as usize));
    }
    let version = Version::new(number as u32 / 1000, number as u32 % 1000 / 10);
    Ok(Driver { version, entry_points: EntryPoints::of(&library), _library: library })
}

/// `address` is one in the library.
fn stub(address: usize) -> Failure {
    let path = discovery::file_mapped_at(address).unwrap_or("libcuda.so".into());
    Failure::Broken(error!(
        Unavailable,
        "{} is a toolkit's stub, not a driver; take its folder out of LD_LIBRARY_PATH or ld.so.conf",
        path.display()
    ))
}

pub(super) fn loader_complaint(cause: &libloading::Error) -> String {
    std::error::Error::source(cause).unwrap_or(cause).to_string()
}

/// Makes every other driver call safe to make.
pub(super) fn start() -> Result<Version> {
    Ok(try_start()?)
}

/// Refuses a driver that is installed and cannot be used. To have none, or no GPU, is no fault.
pub fn check_driver() -> Result<()> {
    match try_start() {
        Err(Failure::Broken(cause)) => Err(cause),
        _ => Ok(()),
    }
}

fn try_start() -> Result<Version, Failure> {
    let (version, oldest) = (DRIVER.as_ref().map_err(Failure::clone)?.version, Version::OLDEST);
    cudarc::driver::result::init().map_err(|cause| {
        let reason = describe(cause);
        let refusal = error!(
            Unavailable,
            "the CUDA {version} driver does not start: {reason}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
        match cause.0 {
            CUresult::CUDA_ERROR_NO_DEVICE => Failure::Absent(refusal),
            CUresult::CUDA_ERROR_STUB_LIBRARY => {
                // SAFETY: cudarc has loaded the library, and the symbol is taken as an address.
                let address =
                    unsafe { Library::new("libcuda.so").and_then(|it| it.get("cuInit").map(|it| *it)) };
                stub(address.unwrap_or(0))
            }
            _ => Failure::Broken(refusal),
        }
    })?;
    if version < oldest {
        let refusal =
            error!(Unavailable, "the driver runs CUDA {version}; install one for {oldest} or later");
        return Err(Failure::Broken(refusal));
    }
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

    /// Makes `context` current for now, unless the thread has another that `serves` as well.
    ///
    /// # Safety
    /// `context` is alive.
    pub(super) unsafe fn switch_to(context: sys::CUcontext, serves: impl FnOnce() -> bool) -> Result<Self> {
        let previous = current_context()?;
        if previous == context || !previous.is_null() && serves() {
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
