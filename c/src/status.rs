//! What crosses the boundary: status codes and messages out, and checked pointers in.

use std::{
    cell::RefCell,
    ffi::{CStr, OsStr, c_char},
    os::unix::ffi::OsStrExt,
    panic::{self, AssertUnwindSafe},
    path::Path,
};

use sdpa_tune::{ErrorKind, Result, bindings::invalid};

/// After any but the first, `sdpa_tune_last_error` has the cause and the remedy. Later releases may add more.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    /// The arguments contradict each other, or describe no attention.
    Invalid = 1,
    /// A valid call that no kernel serves on this GPU.
    Unsupported = 2,
    OutOfMemory = 3,
    /// The driver, the GPU or NVRTC is missing, or a kernel is not in the bundle and may not be compiled.
    Unavailable = 4,
    /// NVRTC rejected a kernel.
    Compile = 5,
    /// A call of the driver failed.
    Driver = 6,
    /// A database, suite or bundle could not be read.
    File = 7,
    /// A fault of this library. The handles are still safe to use and to free.
    Internal = 8,
}

/// With the zero. A longer message is cut.
const MESSAGE_BYTES: usize = 4096;

// It has no destructor, so it also serves the handlers of an exit.
thread_local!(static LAST_ERROR: RefCell<[u8; MESSAGE_BYTES]> = const { RefCell::new([0; MESSAGE_BYTES]) });

/// The message of this thread's last failure, or "". It is valid until that thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn sdpa_tune_last_error() -> *const c_char {
    LAST_ERROR.with(|message| message.as_ptr().cast())
}

/// Runs the body of an exported function. No panic leaves it.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    let (status, message) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(cause)) => (status_of(cause.kind()), cause.to_string()),
        Err(payload) => {
            let text = payload
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(payload.downcast_ref::<&str>().copied());
            (
                Status::Internal,
                format!("sdpa-tune has a fault: {}; please report it", text.unwrap_or("a panic")),
            )
        }
    };
    let message = message.replace('\0', " ");
    let length = (0..MESSAGE_BYTES).rfind(|&end| message.is_char_boundary(end)).unwrap_or(0);
    LAST_ERROR.with_borrow_mut(|last| {
        last[..length].copy_from_slice(&message.as_bytes()[..length]);
        last[length] = 0;
    });
    status
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Invalid => Status::Invalid,
        ErrorKind::Unsupported => Status::Unsupported,
        ErrorKind::OutOfMemory => Status::OutOfMemory,
        ErrorKind::Unavailable => Status::Unavailable,
        ErrorKind::Compile => Status::Compile,
        ErrorKind::Driver => Status::Driver,
        ErrorKind::File => Status::File,
        _ => Status::Internal,
    }
}

pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("`{name}` is null; pass a valid pointer")))
}

unsafe fn string<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the library's terms.
    required((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }), name)
}

pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the library's terms.
    unsafe { string(pointer, name) }?
        .to_str()
        .map_err(|_| invalid(format!("`{name}` is not UTF-8; pass text")))
}

pub unsafe fn path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    // SAFETY: the library's terms.
    Ok(OsStr::from_bytes(unsafe { string(pointer, "path") }?.to_bytes()).as_ref())
}

pub unsafe fn items<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!("`{name}` is said to have {count} elements; pass its length")));
    }
    // SAFETY: the library's terms.
    let items = (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) });
    required(items.or((count == 0).then_some(&[])), name)
}

/// Gives the caller a new handle, or null on failure.
pub unsafe fn hand_out<T>(out: *mut *mut T, make: impl FnOnce() -> Result<T>) -> Status {
    guarded(|| {
        let out = required(std::ptr::NonNull::new(out), "out")?;
        // SAFETY: the library's terms.
        unsafe {
            out.write(std::ptr::null_mut());
            out.write(Box::into_raw(Box::new(make()?)));
        }
        Ok(())
    })
}

pub unsafe fn free<T>(handle: *mut T) {
    guarded(|| {
        // SAFETY: the library's terms.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}

pub unsafe fn give<T>(out: *mut T, value: T) -> Result<()> {
    // SAFETY: the library's terms.
    required(std::ptr::NonNull::new(out), "out").map(|out| unsafe { out.write(value) })
}
