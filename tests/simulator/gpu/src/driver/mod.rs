//! As much of `libcuda.so` and NVRTC as `Runtime` and its tests call, for one small sm_90 GPU.
//!
//! Work runs as it is enqueued. A kernel's fault is the error of its launch, with the machine's report as
//! the error's text. Every exported function has the terms of its namesake in `cuda.h` or `nvrtc.h`.

/// Exports functions whose bodies end with an [`Outcome`].
macro_rules! entry_points {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> cudarc::driver::sys::CUresult {
            // SAFETY: the caller keeps to the terms of the real function.
            let body = || -> $crate::driver::Outcome { unsafe { $body } };
            body().err().unwrap_or(cudarc::driver::sys::CUresult::CUDA_SUCCESS)
        }
    )*};
}

mod kernels;
mod memory;
mod nvrtc;
mod streams;

use std::{
    cell::Cell,
    env,
    ffi::{CStr, CString, c_char, c_int},
    os::unix::process::CommandExt,
    process::Command,
};

use cudarc::driver::sys::{
    CUdevice_attribute::{self, *},
    CUresult::{self, *},
};

/// The name that the GPU gives.
pub const NAME: &str = "Simulated GPU";
/// So few that each block of a persistent kernel takes several tiles.
const SM_COUNT: c_int = 4;
const SHARED_BYTES: c_int = 227 << 10;
/// The handle of the only context.
const PRIMARY: usize = 1;

type Outcome<T = ()> = Result<T, CUresult>;

thread_local! {
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    static LAST_FAILURE: Cell<&'static CStr> = const { Cell::new(c"") };
}

/// Replaces this process with one that has the simulated GPU, unless that fails for the reason returned.
pub fn restart_on_it() -> String {
    let Ok(program) = env::current_exe() else { return "this program cannot find itself".to_owned() };
    // Cargo leaves it beside the tests.
    let library = program.with_file_name("libsimulated_gpu.so");
    if !library.exists() || env::var_os("LD_PRELOAD").is_some_and(|it| it == library) {
        return format!("there is no GPU, and {} cannot be loaded in place of one", library.display());
    }
    let variables = ["LD_PRELOAD", "SDPA_TUNE_NVRTC"].map(|name| (name, &library));
    Command::new(program).args(env::args_os().skip(1)).envs(variables).exec().to_string()
}

fn failure(status: CUresult, reason: String) -> CUresult {
    // Callers may keep an error's text for ever.
    LAST_FAILURE.set(Box::leak(CString::new(reason).unwrap_or_default().into_boxed_c_str()));
    status
}

fn require(holds: bool, what: &str) -> Outcome {
    if holds { Ok(()) } else { Err(failure(CUDA_ERROR_INVALID_VALUE, format!("the simulator needs {what}"))) }
}

fn require_context() -> Outcome {
    require(CONTEXT.get() == PRIMARY, "a current context").map_err(|_| CUDA_ERROR_INVALID_CONTEXT)
}

/// # Safety
/// `out` may be written.
unsafe fn give<T>(out: *mut T, value: T) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { out.write(value) };
    Ok(())
}

entry_points! {
    fn cuInit(_: u32) { Ok(()) }
    fn cuDriverGetVersion(version: *mut c_int) { give(version, 13000) }
    fn cuGetErrorString(_: CUresult, text: *mut *const c_char) { give(text, LAST_FAILURE.get().as_ptr()) }

    fn cuDeviceGetCount(count: *mut c_int) { give(count, 1) }
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        require(ordinal == 0, "GPU 0")?;
        give(device, 0)
    }
    fn cuDeviceGetName(name: *mut u8, capacity: c_int, _: c_int) {
        require(NAME.len() < capacity as usize, "more room for its name")?;
        name.copy_from(NAME.as_ptr(), NAME.len());
        give(name.add(NAME.len()), 0)
    }
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, _: c_int) {
        give(value, match attribute {
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => SM_COUNT,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => SHARED_BYTES,
            _ => 0,
        })
    }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, _: c_int) { give(context, PRIMARY) }
    fn cuDevicePrimaryCtxRelease_v2(_: c_int) { Ok(()) }
    fn cuDevicePrimaryCtxGetState(_: c_int, flags: *mut u32, is_active: *mut c_int) { give(flags, 0).and(give(is_active, 1)) }
    fn cuCtxGetDevice(device: *mut c_int) { require_context().and(give(device, 0)) }
    fn cuCtxGetCurrent(context: *mut usize) { give(context, CONTEXT.get()) }
    fn cuCtxSetCurrent(context: usize) {
        require(context <= PRIMARY, "the primary context, or none")?;
        CONTEXT.set(context);
        Ok(())
    }
    fn cuCtxSynchronize() { require_context() }
}
