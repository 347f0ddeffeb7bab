//! A runtime, and its settings.

use std::{
    ffi::{c_char, c_void},
    mem,
    path::PathBuf,
};

use sdpa_tune::{OnMiss, Result, RuntimeBuilder};

use crate::{
    log,
    status::{Status, free, give, guarded, hand_out, items, path, required},
};

/// The settings of a runtime. What is not set comes from the environment's `SDPA_TUNE_` variables.
pub struct Builder(RuntimeBuilder);

/// Finds and loads the kernels of one GPU. Make one, and share it between threads.
pub struct Runtime(pub(crate) sdpa_tune::Runtime);

/// A value that is refused leaves the builder as it was.
fn set<T>(
    builder: Option<&mut Builder>,
    value: impl FnOnce() -> Result<T>,
    with: impl FnOnce(RuntimeBuilder, T) -> RuntimeBuilder,
) -> Status {
    guarded(|| {
        let (Builder(settings), value) = (required(builder, "builder")?, value()?);
        *settings = with(mem::take(settings), value);
        Ok(())
    })
}

unsafe fn set_path(
    builder: Option<&mut Builder>,
    name: *const c_char,
    with: fn(RuntimeBuilder, PathBuf) -> RuntimeBuilder,
) -> Status {
    // SAFETY: the library's terms.
    set(builder, || unsafe { path(name) }.map(PathBuf::from), with)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_new(out: *mut *mut Builder) -> Status {
    // SAFETY: the library's terms.
    unsafe { hand_out(out, || Ok(Builder(RuntimeBuilder::default()))) }
}

/// Does nothing with null. Its runtimes live on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_free(builder: *mut Builder) {
    // SAFETY: the library's terms.
    unsafe { free(builder) }
}

/// Runs in the primary context of this GPU, as the CUDA runtime does. The default is GPU 0.
#[unsafe(no_mangle)]
pub extern "C" fn sdpa_tune_builder_device(builder: Option<&mut Builder>, ordinal: usize) -> Status {
    set(builder, || Ok(ordinal), RuntimeBuilder::device)
}

/// Runs in this `CUcontext`, which must outlive the runtime and its plans.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_context(
    builder: Option<&mut Builder>,
    context: *mut c_void,
) -> Status {
    let context = || required((!context.is_null()).then_some(context), "context");
    // SAFETY: the caller's promise.
    set(builder, context, |settings, context| unsafe { settings.raw_context(context) })
}

/// No environment variable has a say, nothing in the home folder is read or written, and no process is started.
#[unsafe(no_mangle)]
pub extern "C" fn sdpa_tune_builder_ignore_environment(builder: Option<&mut Builder>) -> Status {
    set(builder, || Ok(()), |settings, ()| settings.ignore_environment())
}

/// A file of records and compiled kernels. A bundle is code: trust it as you would a library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_bundle(
    builder: Option<&mut Builder>,
    path: *const c_char,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { set_path(builder, path, RuntimeBuilder::bundle) }
}

/// A bundle in memory, which is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_bundle_bytes(
    builder: Option<&mut Builder>,
    bytes: *const c_void,
    size: usize,
) -> Status {
    // SAFETY: the library's terms.
    set(
        builder,
        || unsafe { items(bytes.cast::<u8>(), size, "bytes") }.map(<[u8]>::to_vec),
        RuntimeBuilder::bundle_bytes,
    )
}

/// A tuning database, whose records come before a bundle's and the shipped ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_database(
    builder: Option<&mut Builder>,
    path: *const c_char,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { set_path(builder, path, RuntimeBuilder::database) }
}

/// The folder for compiled kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_cache(
    builder: Option<&mut Builder>,
    path: *const c_char,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { set_path(builder, path, RuntimeBuilder::cache) }
}

/// The NVRTC library, or its folder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_nvrtc(
    builder: Option<&mut Builder>,
    path: *const c_char,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { set_path(builder, path, RuntimeBuilder::nvrtc) }
}

/// A suite, as a file or by a built-in name, whose kernels a new runtime loads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_builder_warm_up(
    builder: Option<&mut Builder>,
    path: *const c_char,
) -> Status {
    // SAFETY: the library's terms.
    unsafe { set_path(builder, path, RuntimeBuilder::warm_up) }
}

/// Whether planning may compile a kernel that is neither loaded nor bundled. If not, it falls back or fails.
#[unsafe(no_mangle)]
pub extern "C" fn sdpa_tune_builder_compile_on_miss(builder: Option<&mut Builder>, compiles: bool) -> Status {
    set(builder, || Ok(if compiles { OnMiss::Compile } else { OnMiss::Fail }), RuntimeBuilder::on_miss)
}

/// How many threads may compile kernels before a call needs them.
#[unsafe(no_mangle)]
pub extern "C" fn sdpa_tune_builder_compile_threads(builder: Option<&mut Builder>, threads: usize) -> Status {
    set(builder, || Ok(threads), RuntimeBuilder::compile_threads)
}

/// Reads the files and opens the GPU. NVRTC is not looked for until a kernel needs compiling.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_runtime_new(builder: Option<&Builder>, out: *mut *mut Runtime) -> Status {
    let make = || {
        log::start();
        required(builder, "builder")?.0.clone().build().map(Runtime)
    };
    // SAFETY: the library's terms.
    unsafe { hand_out(out, make) }
}

/// Does nothing with null. Its plans live on, and its kernels stay loaded for as long as the context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_runtime_free(runtime: *mut Runtime) {
    // SAFETY: the library's terms.
    unsafe { free(runtime) }
}

/// How many plans so far have a lesser kernel, as their own was not bundled and could not be compiled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdpa_tune_runtime_fallback_count(
    runtime: Option<&Runtime>,
    out: *mut u64,
) -> Status {
    // SAFETY: the library's terms.
    guarded(|| unsafe { give(out, required(runtime, "runtime")?.0.fallback_count()) })
}
