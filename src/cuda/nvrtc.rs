//! One NVRTC library, called by its path. cudarc would call whichever the loader finds first by name.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    ptr,
};

use cudarc::nvrtc::sys::nvrtcProgram;
use libloading::Library;

use super::{Version, driver::loader_complaint};
use crate::error::{Result, error};

/// An `nvrtcResult`. cudarc's enum lacks those of later releases.
type Status = c_int;
type Strings = *const *const c_char;

/// An output of a program: the call for its size, and the call that copies it.
#[derive(Clone, Copy, Debug)]
struct Output {
    size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
    copy: unsafe extern "C" fn(nvrtcProgram, *mut u8) -> Status,
}

/// Dropping it unloads the library.
#[derive(Debug)]
pub(super) struct Nvrtc {
    pub version: Version,
    /// With links followed.
    pub path: PathBuf,
    create: unsafe extern "C" fn(
        *mut nvrtcProgram,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> Status,
    compile: unsafe extern "C" fn(nvrtcProgram, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut nvrtcProgram) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    log: Output,
    cubin: Output,
    _libraries: (Library, Option<Library>),
}

impl Nvrtc {
    pub fn open(asked: &Path) -> Result<Self> {
        let unusable = |cause: &dyn Display| {
            let asked = asked.display();
            error!(
                Unavailable,
                "cannot use {asked} as NVRTC: {cause}; set SDPA_TUNE_NVRTC to libnvrtc.so.13 or .12"
            )
        };
        let failed = |cause| unusable(&loader_complaint(&cause));
        let path = fs::canonicalize(asked).map_err(|cause| unusable(&cause))?;
        // SAFETY: NVRTC's initialisers have no preconditions.
        let library = unsafe { Library::new(&path) }.map_err(failed)?;
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: each gets the type that nvrtc.h gives it, and is kept with the library.
                *unsafe { library.get($name) }.map_err(failed)?
            };
        }

        let ask_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status = function!("nvrtcVersion");
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        if unsafe { ask_version(&mut major, &mut minor) } != 0 {
            return Err(unusable(&"it has no version, like a toolkit's stub"));
        }
        let version = Version::new(major as u32, minor as u32);
        if version < Version::OLDEST {
            return Err(unusable(&format_args!("it is NVRTC {version}")));
        }
        // NVRTC opens its builtins by bare name. If they are not beside it, the loader knows them.
        // SAFETY: that library is only data.
        let builtins =
            unsafe { Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{version}"))) };
        Ok(Self {
            version,
            path,
            create: function!("nvrtcCreateProgram"),
            compile: function!("nvrtcCompileProgram"),
            destroy: function!("nvrtcDestroyProgram"),
            describe: function!("nvrtcGetErrorString"),
            log: Output { size: function!("nvrtcGetProgramLogSize"), copy: function!("nvrtcGetProgramLog") },
            cubin: Output { size: function!("nvrtcGetCUBINSize"), copy: function!("nvrtcGetCUBIN") },
            _libraries: (library, builtins.ok()),
        })
    }

    /// The cubin and the log, or else what failed and the log.
    pub fn compile(&self, source: &CStr, flags: &[CString]) -> Result<(Vec<u8>, String), String> {
        let mut program = Program { nvrtc: self, handle: ptr::null_mut() };
        let (name, none) = (c"kernel.cu".as_ptr(), ptr::null());
        // SAFETY: the strings outlive the program, which has no headers.
        self.check(unsafe { (self.create)(&mut program.handle, source.as_ptr(), name, 0, none, none) })?;
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();
        // SAFETY: the program is alive, and the count is that of the flags.
        let outcome = unsafe { (self.compile)(program.handle, flags.len() as c_int, flags.as_ptr()) };
        let log = program.read(self.log)?;
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        self.check(outcome).map_err(|cause| format!("{cause}\n{}", log.trim_end()))?;
        Ok((program.read(self.cubin)?, log.into_owned()))
    }

    fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC has a static string for every number.
        Err(unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into_owned())
    }
}

struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: nvrtcProgram,
}

impl Program<'_> {
    fn read(&self, output: Output) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the program is alive, and the pointer is to a local.
        self.nvrtc.check(unsafe { (output.size)(self.handle, &mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: the buffer has the size that NVRTC gave.
        self.nvrtc.check(unsafe { (output.copy)(self.handle, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours and not used again, or null, which NVRTC refuses.
        unsafe { (self.nvrtc.destroy)(&mut self.handle) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_no_library_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let message = Nvrtc::open(file.path()).unwrap_err().to_string();
        assert!(
            message.contains(file.path().to_str().unwrap()) && message.contains("SDPA_TUNE_NVRTC"),
            "{message}"
        );
    }
}
