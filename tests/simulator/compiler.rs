//! Builds the machine and each kernel as shared libraries, cached by the hash of their source.

use std::{
    collections::HashMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use include_dir::{Dir, include_dir};
use libloading::Library;
use sdpa_tune::internals::{
    files::write_atomically,
    plan::{Kernel, Launch},
    render::{Renderer, templates},
};

use super::launch::{KernelEntry, MachineEntry};

// Embedded, as the GPU tests run on hosts with no checkout.
static MACHINE: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/simulator/machine");
static PTX: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/simulator/ptx");

pub type Edit = Box<dyn Fn(String) -> Result<String, String> + Send + Sync>;
type Slot = Arc<OnceLock<Result<KernelEntry, String>>>;

pub struct Compiler {
    machine: &'static Machine,
    renderer: Renderer,
    edit: Edit,
    kernels: Mutex<HashMap<Kernel, Slot>>,
}

struct Machine {
    /// Holds its sources and library, and the kernels built against them.
    folder: PathBuf,
    library: PathBuf,
    entry: MachineEntry,
}

impl Compiler {
    pub fn new(edit: Edit) -> Result<Self, String> {
        static BUILT: LazyLock<Result<Machine, String>> = LazyLock::new(Machine::build);
        let swap = |(name, text): (&'static str, &'static str)| match name.strip_prefix("ptx/") {
            None => Ok((name, text)),
            Some(file) => match PTX.get_file(file).and_then(|file| file.contents_utf8()) {
                Some(plain) => Ok((name, plain)),
                None => Err(format!("templates/{name} has no plain version; add tests/simulator/{name}")),
            },
        };
        let swapped = templates().into_iter().map(swap).collect::<Result<Vec<_>, _>>()?;
        let renderer = Renderer::new(swapped).map_err(|error| error.to_string())?;
        Ok(Self { machine: BUILT.as_ref()?, renderer, edit, kernels: Mutex::default() })
    }

    pub fn machine(&self) -> MachineEntry {
        self.machine.entry
    }

    pub fn kernel(&self, launch: &Launch) -> Result<KernelEntry, String> {
        let slot = self.kernels.lock().unwrap().entry(launch.kernel.clone()).or_default().clone();
        slot.get_or_init(|| self.build(launch)).clone()
    }

    fn build(&self, launch: &Launch) -> Result<KernelEntry, String> {
        let name = launch.kernel.name;
        let rendered = (self.edit)(self.renderer.render(launch).map_err(|error| error.to_string())?)?;
        let source = format!(
            "#include \"builtins.h\"\n{rendered}\n\
             extern \"C\" void sim_kernel(const Params* params) {{ {name}(*params); }}\n"
        );
        let path = self.machine.folder.join(format!("{name}-{}.cpp", digest(&source)));
        // NVRTC fuses products into sums, which GCC does only with the second flag.
        let flags = [
            "-O1",
            "-fexpensive-optimizations",
            "-fno-semantic-interposition",
            "-fvisibility-inlines-hidden",
            "-w",
        ];
        let library = build_library(&path, &source, &flags, Some(&self.machine.library))?;
        // SAFETY: the signature is the one just written.
        unsafe { entry_point(&library, "sim_kernel") }
    }
}

impl Machine {
    fn build() -> Result<Self, String> {
        let mut files: Vec<_> = MACHINE.files().collect();
        files.sort_by_key(|file| file.path());
        let texts: String = files.iter().filter_map(|file| file.contents_utf8()).collect();
        let version = output_of(host_compiler().arg("--version"))?;
        let folder = cache_folder().join(digest(&format!("{version}{:?}{texts}", host_compiler())));
        let mut source = String::new();
        for file in files {
            write_atomically(&folder.join(file.path()), file.contents())
                .map_err(|error| error.to_string())?;
            if file.path().extension().is_some_and(|extension| extension == "cpp") {
                source += &format!("#include {:?}\n", file.path());
            }
        }
        let flags = ["-O2", "-fno-semantic-interposition", "-Wall", "-Wno-format"];
        let library = build_library(&folder.join("all.cc"), &source, &flags, None)?;
        // SAFETY: the signature is that of `sim_launch` in `scheduler.cpp`.
        let entry = unsafe { entry_point(&library, "sim_launch") }?;
        Ok(Self { folder, library, entry })
    }
}

/// Under `target/`, or in the user's cache where the tests run as a copied binary.
fn cache_folder() -> PathBuf {
    let target = Some(PathBuf::from(env!("CARGO_TARGET_TMPDIR"))).filter(|folder| folder.is_dir());
    target.or_else(sdpa_tune::internals::files::cache_dir).unwrap_or_else(env::temp_dir).join("simulator")
}

fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..20].to_owned()
}

fn host_compiler() -> Command {
    let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    command.args(["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=fast"]);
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
    path: &Path,
    source: &str,
    flags: &[&str],
    linked: Option<&Path>,
) -> Result<PathBuf, String> {
    // A library names the one that it links to by its full path, so a copied folder must not match.
    let library = path.with_extension(format!("{}.so", &digest(&format!("{flags:?}{linked:?}"))[..8]));
    if !library.exists() {
        write_atomically(path, source.as_bytes()).map_err(|error| error.to_string())?;
        // Another process may be building the same library.
        let cannot_store = |cause| format!("cannot store {}: {cause}", library.display());
        let scratch =
            tempfile::tempdir_in(path.parent().expect("a file in a folder")).map_err(cannot_store)?;
        let built = scratch.path().join("built.so");
        output_of(host_compiler().args(flags).arg(path).args(linked).arg("-o").arg(&built))?;
        fs::rename(built, &library).map_err(cannot_store)?;
    }
    Ok(library)
}

/// The library stays loaded for good.
///
/// # Safety
/// `T` is the type of the function `name`.
unsafe fn entry_point<T: Copy>(path: &Path, name: &str) -> Result<T, String> {
    let cannot_load = |cause| format!("cannot load {}: {cause:?}", path.display());
    // SAFETY: we built it, and its initialisers only construct containers.
    let library = Box::leak(Box::new(unsafe { Library::new(path) }.map_err(cannot_load)?));
    // SAFETY: the caller's promise.
    unsafe { library.get::<T>(name) }.map(|symbol| *symbol).map_err(cannot_load)
}
