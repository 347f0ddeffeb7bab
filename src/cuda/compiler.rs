//! Compiling CUDA source to a cubin with NVRTC.

use std::{
    ffi::{CStr, CString},
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, PoisonError},
};

use cudarc::nvrtc::{result as nvrtc, sys};
use libloading::Library;

use super::{Version, Wheel, discovery, driver_version};
use crate::{
    arch::Arch,
    error::{Result, ensure, error},
};

/// The process's NVRTC. Threads compile side by side.
#[derive(Debug)]
pub struct Compiler {
    version: Version,
    path: PathBuf,
    library_bytes: u64,
}

/// Machine code for one kernel, and what the assembler said of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cubin {
    pub bytes: Vec<u8>,
    pub registers: u32,
    /// Bytes of registers that a thread stores to local memory.
    pub spilled_bytes: u32,
    /// Whether the assembler serialised `wgmma` or ignored `setmaxnreg`.
    pub serialized: bool,
    pub log: String,
}

impl Cubin {
    pub fn new(bytes: Vec<u8>, log: String) -> Self {
        let largest = |unit: &str| {
            let before =
                log.match_indices(unit).filter_map(|(at, _)| log[..at].split_whitespace().next_back());
            before.filter_map(|number| number.parse().ok()).max().unwrap_or(0)
        };
        Self {
            bytes,
            registers: largest(" registers"),
            spilled_bytes: largest(" bytes spill stores"),
            serialized: log.contains("Potential Performance Loss"),
            log,
        }
    }
}

impl Compiler {
    /// Finds and loads NVRTC. After a failure the next call looks again.
    pub fn load() -> Result<&'static Self> {
        static LOADED: OnceLock<Compiler> = OnceLock::new();
        static LOADING: Mutex<()> = Mutex::new(());
        let _alone = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(compiler) = LOADED.get() {
            return Ok(compiler);
        }
        let compiler = Self::open(&discovery::find(driver_version().ok())?)?;
        Ok(LOADED.get_or_init(|| compiler))
    }

    /// An NVRTC whose cubins a driver of this version runs.
    pub fn for_driver(driver: Version) -> Result<&'static Self> {
        let compiler = Self::load()?;
        ensure!(
            compiler.version().major <= driver.major,
            Unavailable,
            "{} is NVRTC {}, whose kernels a CUDA {driver} driver cannot run; upgrade the driver, or \
             run sdpa-tune with --fetch-nvrtc, or `pip install {}` and point SDPA_TUNE_NVRTC at it",
            compiler.path().display(),
            compiler.version(),
            Wheel::for_driver(Some(driver)).requirement
        );
        Ok(compiler)
    }

    /// cudarc opens NVRTC by its bare name, which finds a library that is loaded already.
    fn open(asked: &Path) -> Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| {
            let asked = asked.display();
            error!(
                Unavailable,
                "cannot use {asked} as NVRTC: {cause}; set SDPA_TUNE_NVRTC to libnvrtc.so.13 or .12"
            )
        };
        let failed =
            |cause: libloading::Error| unusable(std::error::Error::source(&cause).map_or(&cause, |it| it));
        let entry = |library: &Library| {
            // SAFETY: the symbol is taken as an address, and not called.
            unsafe { library.get::<*const ()>("nvrtcGetCUBIN") }
                .map(|symbol| *symbol as usize)
                .map_err(failed)
        };
        let resolved = fs::canonicalize(asked).map_err(|cause| unusable(&cause))?;
        // SAFETY: NVRTC's initialisers have no preconditions.
        let library = unsafe { Library::new(&resolved) }.map_err(failed)?;
        let asked_entry = entry(&library)?;
        // SAFETY: as above. This check comes first because cudarc panics without the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(unusable(&"it is of another major version"));
        }
        // SAFETY: the library is there.
        let used_entry = entry(unsafe { sys::culib() })?;
        let path = discovery::file_mapped_at(used_entry).unwrap_or(resolved);
        if used_entry != asked_entry {
            let notice = format!("using {}, which the loader prefers to {}", path.display(), asked.display());
            match discovery::named_by_user() {
                Some(_) => {
                    tracing::warn!("{notice}; take the first off the loader's path to use SDPA_TUNE_NVRTC")
                }
                None => tracing::info!("{notice}"),
            }
        }

        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(|cause| unusable(&cause))?;
        let (version, oldest) = (Version::new(major as u32, minor as u32), Version::OLDEST);
        ensure!(
            version >= oldest,
            Unavailable,
            "{} is NVRTC {version}; install {oldest} or later",
            path.display()
        );

        // NVRTC opens its builtins by bare name too. If they are not beside it, the loader knows them.
        // SAFETY: that library is only data.
        let builtins =
            unsafe { Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{version}"))) };
        std::mem::forget((library, builtins));
        let library_bytes = fs::metadata(&path).map_or(0, |file| file.len());
        Ok(Self { version, path, library_bytes })
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// The library in use.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// All that decides a cubin besides its source. NVRTC reports no patch level, so the size of
    /// its library stands in for that.
    pub fn fingerprint(&self, arch: Arch) -> String {
        format!("{} {} {}", self.version, self.library_bytes, self.flags(arch).join(" "))
    }

    fn flags(&self, arch: Arch) -> Vec<String> {
        let fixed = [
            "-std=c++17",
            "-default-device",
            "--ftz=true",
            "--prec-div=false",
            "--prec-sqrt=false",
            "--ptxas-options=-v",
        ];
        // A hit in NVRTC's own cache has no log from the assembler.
        let no_cache = (self.version >= Version::new(12, 9)).then_some("--no-cache");
        let rest = fixed.into_iter().chain(no_cache).map(str::to_owned);
        [format!("-arch={}", arch.compiler_target())].into_iter().chain(rest).collect()
    }

    pub fn compile(&self, source: &str, arch: Arch) -> Result<Cubin> {
        let (version, oldest) = (self.version, Version::new(12, arch.first_cuda_12_minor()));
        ensure!(
            version >= oldest,
            Unavailable,
            "{} is NVRTC {version}, and {arch} needs {oldest} or later; `pip install {}` and point \
             SDPA_TUNE_NVRTC at it",
            self.path.display(),
            Wheel::for_driver(driver_version().ok()).requirement
        );
        let source =
            CString::new(source).map_err(|_| error!(Compile, "the kernel's source has a zero byte"))?;
        let failed =
            |cause: nvrtc::NvrtcError| error!(Compile, "NVRTC {version} failed for {arch}: {:?}", cause.0);
        let unit = Unit(nvrtc::create_program(&source, Some(c"kernel.cu")).map_err(failed)?);
        // SAFETY: `unit` is a live program here and below, and each buffer has the size that NVRTC gave.
        unsafe {
            let outcome = nvrtc::compile_program(unit.0, &self.flags(arch));
            let log = nvrtc::get_program_log(unit.0).map_err(failed)?;
            let log =
                CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
            outcome.map_err(|cause| error!(Compile, "{}\n{}", failed(cause), log.trim_end()))?;
            let mut size = 0;
            sys::nvrtcGetCUBINSize(unit.0, &mut size).result().map_err(failed)?;
            let mut bytes = vec![0_u8; size];
            sys::nvrtcGetCUBIN(unit.0, bytes.as_mut_ptr().cast()).result().map_err(failed)?;
            Ok(Cubin::new(bytes, log.into_owned()))
        }
    }
}

struct Unit(sys::nvrtcProgram);

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and not used again.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_gives_registers_spills_and_serialisation() {
        let log = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized\n\
                   ptxas         .     16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads\n\
                   ptxas info    : Used 168 registers, used 16 barriers";
        let cubin = Cubin::new(Vec::new(), log.to_owned());
        assert_eq!((cubin.registers, cubin.spilled_bytes, cubin.serialized), (168, 12, true));
    }

    #[test]
    fn a_file_that_is_no_library_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let message = Compiler::open(file.path()).unwrap_err().to_string();
        assert!(
            message.contains(file.path().to_str().unwrap()) && message.contains("SDPA_TUNE_NVRTC"),
            "{message}"
        );
    }

    #[test]
    fn source_compiles_or_fails_with_the_log() {
        let compiler = Compiler::load().unwrap();
        let compile = |body| {
            compiler.compile(&format!("extern \"C\" __global__ void k(int* x) {{ {body} }}"), Arch::SM_90)
        };
        let cubin = compile("*x = 1;").unwrap();
        assert!(
            cubin.bytes.starts_with(b"\x7fELF") && cubin.registers > 0 && !cubin.serialized,
            "{}",
            cubin.log
        );
        assert!(compile("*x = undeclared;").unwrap_err().to_string().contains("\"undeclared\" is undefined"));
    }
}
