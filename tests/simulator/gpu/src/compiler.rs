//! Builds the machine and each kernel as shared libraries, with the host's compiler.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use include_dir::{Dir, include_dir};
use libloading::Library;

use crate::{
    cache::Cache,
    code::code_of,
    launch::{KernelEntry, MachineEntry},
};

static MACHINE: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../machine");
/// The files of the machine that a kernel includes.
const HEADERS: [&str; 2] = ["builtins.h", "machine.h"];

/// Kernels find the machine by its soname, as it is loaded before them.
const MACHINE_FLAGS: [&str; 4] = ["-O2", "-Wall", "-Wno-format", "-Wl,-soname,libsimulated_machine.so"];
/// NVRTC fuses products into sums, which GCC does only with the second flag.
const KERNEL_FLAGS: [&str; 6] =
    ["-O1", "-fexpensive-optimizations", "-fvisibility-inlines-hidden", "-w", "-nostdlib", "-lm"];

/// Stays loaded for good.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub(crate) machine: MachineEntry,
    pub(crate) entry: KernelEntry,
    pub(crate) params_bytes: usize,
}

impl Kernel {
    /// `source` is from [`with_plain_instructions`](crate::with_plain_instructions).
    pub fn compile(name: &str, source: &str) -> Result<Self, String> {
        static BUILT: LazyLock<Result<Machine, String>> = LazyLock::new(Machine::build);
        let machine = BUILT.as_ref()?;
        let source = format!(
            "#include \"builtins.h\"\n{source}\n\
             extern \"C\" void sim_kernel(const Params* params) {{ {name}(*params); }}\n\
             extern \"C\" unsigned long sim_params_bytes() {{ return sizeof(Params); }}\n"
        );
        let code = String::from_utf8_lossy(&code_of(&source)).into_owned();
        let key = digest(&format!("{}{KERNEL_FLAGS:?}{code}", machine.interface));
        let build = |folder: &Path| build_library(folder, &source, &KERNEL_FLAGS, Some(&machine.library));
        let library = machine.cache.library(&format!("{name}-{key}"), build)?;
        // SAFETY: the signatures are those just written.
        unsafe {
            let params_bytes = function::<extern "C" fn() -> usize>(&library, "sim_params_bytes")?();
            Ok(Self { machine: machine.entry, entry: function(&library, "sim_kernel")?, params_bytes })
        }
    }
}

struct Machine {
    cache: Cache,
    /// A digest of the compiler and the headers.
    interface: String,
    library: PathBuf,
    entry: MachineEntry,
}

impl Machine {
    fn build() -> Result<Self, String> {
        let mut files: Vec<_> = MACHINE.files().collect();
        files.sort_by_key(|file| file.path());
        let (mut source, mut texts) = (String::new(), String::new());
        let mut interface = format!("{}{:?}", output_of(host_compiler().arg("--version"))?, host_compiler());
        for file in files {
            let is_included = HEADERS.iter().any(|header| file.path() == Path::new(header));
            *if is_included { &mut interface } else { &mut texts } +=
                file.contents_utf8().unwrap_or_default();
            if file.path().extension().is_some_and(|extension| extension == "cpp") {
                source += &format!("#include {:?}\n", file.path());
            }
        }
        let (cache, key) = (Cache::open()?, digest(&format!("{interface}{MACHINE_FLAGS:?}{texts}")));
        let build = |folder: &Path| build_library(folder, &source, &MACHINE_FLAGS, None);
        let library = cache.library(&format!("machine-{key}"), build)?;
        // SAFETY: the signature is that of `sim_launch` in `scheduler.cpp`.
        let entry = unsafe { function(&library, "sim_launch") }?;
        Ok(Self { cache, interface: digest(&interface), library, entry })
    }
}

fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..20].to_owned()
}

fn host_compiler() -> Command {
    let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    command.args(["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=fast"]);
    command.arg("-fno-semantic-interposition").env_remove("LD_PRELOAD");
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") && is_x86_feature_detected!("avx2") {
        command.args(["-mfma", "-mavx2"]);
    }
    command
}

fn output_of(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|cause| format!("{program} does not start: {cause}; set CXX to a C++ compiler"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    Err(format!("{program} failed:\n{}", log.lines().take(25).collect::<Vec<_>>().join("\n")))
}

fn build_library(
    folder: &Path,
    source: &str,
    flags: &[&str],
    linked: Option<&Path>,
) -> Result<PathBuf, String> {
    let (path, library) = (folder.join("source.cc"), folder.join("built.so"));
    let written = MACHINE.extract(folder).and_then(|()| fs::write(&path, source));
    written.map_err(|cause| format!("cannot write to {}: {cause}", folder.display()))?;
    output_of(host_compiler().arg(path).args(linked).args(flags).arg("-o").arg(&library))?;
    Ok(library)
}

/// The library stays loaded for good.
///
/// # Safety
/// `T` is the type of the function `name`.
unsafe fn function<T: Copy>(path: &Path, name: &str) -> Result<T, String> {
    let cannot_load = |cause| format!("cannot load {}: {cause:?}", path.display());
    // SAFETY: we built it, and its initialisers only construct containers.
    let library = Box::leak(Box::new(unsafe { Library::new(path) }.map_err(cannot_load)?));
    // SAFETY: the caller's promise.
    unsafe { library.get::<T>(name) }.map(|symbol| *symbol).map_err(cannot_load)
}
