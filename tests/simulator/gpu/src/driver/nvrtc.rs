//! An NVRTC whose "cubin" is the source itself, which the simulated driver compiles at its first launch.
//!
//! So planning costs no compile, and a cubin in a cache or a bundle suits any build of the simulator.
//! NVRTC and the driver both return 0 for success.

use std::ffi::{CStr, CString, c_char, c_int};

use super::give;
use crate::source::with_marked_instructions;

/// What a cubin starts with. The source follows, and a zero.
pub const MAGIC: &[u8] = b"\x7fELF";

entry_points! {
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) { give(major, 13).and(give(minor, 0)) }
    fn nvrtcCreateProgram(program: *mut *mut CString, source: *const c_char, _: usize, _: c_int, _: usize, _: usize) {
        give(program, Box::into_raw(Box::new(CStr::from_ptr(source).to_owned())))
    }
    fn nvrtcDestroyProgram(program: *mut *mut CString) {
        drop(Box::from_raw(*program));
        Ok(())
    }
    fn nvrtcCompileProgram(_: usize, _: c_int, _: usize) { Ok(()) }
    fn nvrtcGetProgramLogSize(_: usize, size: *mut usize) { give(size, 1) }
    fn nvrtcGetProgramLog(_: usize, log: *mut u8) { give(log, 0) }
    fn nvrtcGetCUBINSize(program: &CString, size: *mut usize) { give(size, cubin(program).len()) }
    fn nvrtcGetCUBIN(program: &CString, bytes: *mut u8) {
        let cubin = cubin(program);
        bytes.copy_from(cubin.as_ptr(), cubin.len());
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetErrorString(_: c_int) -> *const c_char {
    c"the simulated NVRTC failed".as_ptr()
}

fn cubin(source: &CStr) -> Vec<u8> {
    [MAGIC, with_marked_instructions(&source.to_string_lossy()).as_bytes(), &[0]].concat()
}
