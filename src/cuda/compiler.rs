//! Compiling CUDA source to a cubin with NVRTC.

use std::{ffi::CString, fs, path::Path, sync::Mutex};

use super::{Demand, Places, Version, driver_version, nvrtc::Nvrtc};
use crate::{
    arch::Arch,
    error::{Result, ensure, error},
    threads::lock,
};

/// The flags that decide what a source means, under any NVRTC and on any architecture.
pub const COMMON_FLAGS: [&str; 5] =
    ["-std=c++17", "-default-device", "--ftz=true", "--prec-div=false", "--prec-sqrt=false"];

/// An NVRTC that stays loaded. Threads compile side by side.
#[derive(Debug)]
pub struct Compiler {
    nvrtc: Nvrtc,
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
    /// For tests that compile for no particular GPU.
    #[cfg(feature = "internals")]
    pub fn load() -> Result<&'static Self> {
        Self::for_archs([])
    }

    /// Finds and loads an NVRTC that knows all of `archs`. After a failure the next call looks again.
    pub fn for_archs(archs: impl IntoIterator<Item = Arch>) -> Result<&'static Self> {
        Self::meeting(Demand::of(archs), &Places::usual())
    }

    fn meeting(demand: Demand, places: &Places) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<(Demand, Places, &'static Compiler)>> = Mutex::new(Vec::new());
        let mut loaded = lock(&LOADED);
        let compiler = match loaded.iter().find(|(met, within, _)| *met == demand && within == places) {
            Some(&(.., compiler)) => compiler,
            None => {
                let nvrtc = demand.find(places)?;
                let library_bytes = fs::metadata(&nvrtc.path).map_or(0, |file| file.len());
                let compiler = &*Box::leak(Box::new(Self { nvrtc, library_bytes }));
                loaded.push((demand, places.clone(), compiler));
                compiler
            }
        };
        compiler.check_knows(demand)?;
        Ok(compiler)
    }

    /// An NVRTC that knows `arch`, and whose cubins this machine's driver runs, if it has one.
    pub fn for_gpu(arch: Arch) -> Result<&'static Self> {
        Self::for_gpu_in(arch, &Places::usual())
    }

    pub fn for_gpu_in(arch: Arch, places: &Places) -> Result<&'static Self> {
        let compiler = Self::meeting(Demand::of([arch]), places)?;
        if let Ok(driver) = driver_version() {
            ensure!(
                compiler.version().major <= driver.major,
                Unavailable,
                "{} is NVRTC {}, whose kernels a CUDA {driver} driver cannot run; upgrade the driver, or {}",
                compiler.path().display(),
                compiler.version(),
                Demand::of([arch]).remedy()
            );
        }
        Ok(compiler)
    }

    fn check_knows(&self, demand: Demand) -> Result<()> {
        let Some((arch, oldest)) = demand.beyond(self.version()) else { return Ok(()) };
        let (path, version, remedy) = (self.path().display(), self.version(), demand.remedy());
        Err(error!(Unavailable, "{path} is NVRTC {version}, and {arch} needs {oldest} or later; {remedy}"))
    }

    pub fn version(&self) -> Version {
        self.nvrtc.version
    }

    /// The library in use.
    pub fn path(&self) -> &Path {
        &self.nvrtc.path
    }

    /// All that decides a cubin besides its source. NVRTC reports no patch level, so the size of
    /// its library stands in for that.
    pub fn fingerprint(&self, arch: Arch) -> String {
        format!("{} {} {}", self.version(), self.library_bytes, self.flags(arch).join(" "))
    }

    fn flags(&self, arch: Arch) -> Vec<String> {
        // A hit in NVRTC's own cache has no log from the assembler.
        let no_cache = (self.version() >= Version::new(12, 9)).then_some("--no-cache");
        let rest = COMMON_FLAGS.into_iter().chain(["--ptxas-options=-v"]).chain(no_cache).map(str::to_owned);
        [format!("-arch={}", arch.compiler_target())].into_iter().chain(rest).collect()
    }

    pub fn compile(&self, source: &str, arch: Arch) -> Result<Cubin> {
        self.check_knows(Demand::of([arch]))?;
        let source =
            CString::new(source).map_err(|_| error!(Compile, "the kernel's source has a zero byte"))?;
        let flags: Vec<_> = self.flags(arch).into_iter().flat_map(CString::new).collect();
        let failed = |cause| error!(Compile, "NVRTC {} failed for {arch}: {cause}", self.version());
        let (bytes, log) = self.nvrtc.compile(&source, &flags).map_err(failed)?;
        Ok(Cubin::new(bytes, log))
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
