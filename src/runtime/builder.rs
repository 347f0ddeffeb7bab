//! Where a runtime gets its GPU, its records and its kernels.

use std::{
    borrow::Cow,
    ffi::c_void,
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Once},
};

use cudarc::driver::CudaContext;

use super::{Runtime, fallbacks::Fallbacks, loader::Loader};
use crate::{
    bundle::Bundle,
    cache::{Cache, background},
    cuda::{Device, Places},
    db::Database,
    error::{Result, error},
    files,
    workload::suite,
};

/// Describes a [`Runtime`]. What is not set here comes from the environment, unless that is
/// [ignored](Self::ignore_environment).
///
/// | Setting | Variable | Without either |
/// |---|---|---|
/// | [`database`](Self::database) | `SDPA_TUNE_DB` | `~/.local/share/sdpa-tune/tuning.toml`, if it exists |
/// | [`bundle`](Self::bundle) | `SDPA_TUNE_BUNDLE` | none |
/// | [`cache`](Self::cache) | `SDPA_TUNE_CACHE` | `~/.cache/sdpa-tune` |
/// | [`warm_up`](Self::warm_up) | `SDPA_TUNE_WARM_UP` | none |
/// | [`on_miss`](Self::on_miss) | `SDPA_TUNE_ON_MISS`: `compile` or `fail` | compile |
/// | [`compile_threads`](Self::compile_threads) | `SDPA_TUNE_COMPILE_THREADS` | this rank's share of the spare cores, up to 16 |
/// | | `SDPA_TUNE_INVARIANT`: with `1`, every problem is [invariant](crate::ProblemBuilder::invariant) | each problem says |
/// | | `SDPA_TUNE_CACHE_MIB` | the cache holds up to 1024 MiB |
/// | [`nvrtc`](Self::nvrtc) | `SDPA_TUNE_NVRTC` | NVRTC from a toolkit, a Python environment or the cache |
///
/// A file that is named and missing is an error, but for that of `SDPA_TUNE_DB`, which is one warning.
///
/// ```no_run
/// let runtime = sdpa_tune::Runtime::builder().device(1).bundle("kernels.bundle").build()?;
/// # Ok::<(), sdpa_tune::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RuntimeBuilder {
    gpu: GpuInput,
    ignores_environment: bool,
    nvrtc: Option<PathBuf>,
    database: Option<PathBuf>,
    bundle: Option<BundleInput>,
    cache: Option<PathBuf>,
    warm_up: Option<PathBuf>,
    on_miss: Option<OnMiss>,
    compile_threads: Option<usize>,
}

/// What planning does about a kernel that is neither loaded nor in the bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnMiss {
    /// Takes it from the disk cache, or else compiles it. Without NVRTC this is like [`Fail`](Self::Fail).
    Compile,
    /// Never waits for NVRTC. It [falls back](crate::Origin::is_fallback) to loaded or bundled kernels, or else fails as
    /// [`Unavailable`](crate::ErrorKind::Unavailable), with the command that adds the kernel to a bundle.
    Fail,
}

impl OnMiss {
    pub(crate) fn of_environment() -> Result<Self> {
        let asked = files::text_variable("SDPA_TUNE_ON_MISS").unwrap_or_default();
        match asked.to_lowercase().as_str() {
            "" | "compile" => Ok(Self::Compile),
            "fail" => Ok(Self::Fail),
            _ => Err(error!(Invalid, "SDPA_TUNE_ON_MISS is `{asked}`; use compile or fail")),
        }
    }
}

pub(crate) fn is_invariant_by_environment() -> Result<bool> {
    let asked = files::text_variable("SDPA_TUNE_INVARIANT").unwrap_or_default();
    match asked.to_lowercase().as_str() {
        "" | "0" | "false" | "no" | "off" => Ok(false),
        "1" | "true" | "yes" | "on" => Ok(true),
        _ => Err(error!(Invalid, "SDPA_TUNE_INVARIANT is `{asked}`; use 1 or 0")),
    }
}

#[derive(Clone, Debug)]
enum GpuInput {
    Ordinal(usize),
    Context(Arc<CudaContext>),
    /// Its address, which any thread may hold.
    RawContext(usize),
}

impl Default for GpuInput {
    fn default() -> Self {
        Self::Ordinal(0)
    }
}

#[derive(Clone)]
enum BundleInput {
    File(PathBuf),
    Bytes(Cow<'static, [u8]>),
}

impl fmt::Debug for BundleInput {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(formatter, "{path:?}"),
            Self::Bytes(bytes) => write!(formatter, "{} bytes", bytes.len()),
        }
    }
}

impl RuntimeBuilder {
    /// Runs in the primary context of this GPU, as the CUDA runtime does. The default is GPU 0.
    pub fn device(self, ordinal: usize) -> Self {
        Self { gpu: GpuInput::Ordinal(ordinal), ..self }
    }

    /// Runs in a context that the program already has.
    pub fn context(self, context: Arc<CudaContext>) -> Self {
        Self { gpu: GpuInput::Context(context), ..self }
    }

    /// Like [`context`](Self::context), for a `CUcontext` of another version of cudarc, or of other bindings. It stays
    /// the program's, and is never destroyed. Run plans with [`Plan::run_raw`](super::Plan::run_raw).
    ///
    /// # Safety
    /// The context is alive for as long as the runtime and all that it makes.
    pub unsafe fn raw_context(self, context: *mut c_void) -> Self {
        Self { gpu: GpuInput::RawContext(context.expose_provenance()), ..self }
    }

    /// No environment variable has a say, nothing in the home folder is read or written, and no process is started.
    ///
    /// There is then no database, bundle or disk cache but those that are set here. NVRTC is the
    /// [named](Self::nvrtc) one, or else that of the process, of `/usr/local/cuda` or `/opt/cuda`, or of the system.
    pub fn ignore_environment(self) -> Self {
        Self { ignores_environment: true, ..self }
    }

    /// The NVRTC library, its folder or its Python environment.
    pub fn nvrtc(self, path: impl Into<PathBuf>) -> Self {
        Self { nvrtc: Some(path.into()), ..self }
    }

    /// A tuning database, whose records come before a bundle's and the shipped ones.
    pub fn database(self, path: impl Into<PathBuf>) -> Self {
        Self { database: Some(path.into()), ..self }
    }

    /// Records and compiled kernels that need no NVRTC. A bundle is code: trust it as you would a library.
    pub fn bundle(self, path: impl Into<PathBuf>) -> Self {
        Self { bundle: Some(BundleInput::File(path.into())), ..self }
    }

    /// Like [`bundle`](Self::bundle), from memory, as `include_bytes!` gives it.
    pub fn bundle_bytes(self, bytes: impl Into<Cow<'static, [u8]>>) -> Self {
        Self { bundle: Some(BundleInput::Bytes(bytes.into())), ..self }
    }

    /// The folder for compiled kernels. If it cannot be written, they stay in memory.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// A suite, as a file or by a built-in name, whose kernels [`build`](Self::build) loads, compiling on
    /// all cores those that it must. No later call of those shapes, at any batch and lengths, then waits for one.
    pub fn warm_up(self, suite: impl Into<PathBuf>) -> Self {
        Self { warm_up: Some(suite.into()), ..self }
    }

    /// Whether planning may compile. [Warming up](Self::warm_up) may in any case.
    ///
    /// ```no_run
    /// use sdpa_tune::{OnMiss, Runtime};
    ///
    /// let server = Runtime::builder().warm_up("shapes.toml").on_miss(OnMiss::Fail).build()?;
    /// # Ok::<(), sdpa_tune::Error>(())
    /// ```
    pub fn on_miss(self, policy: OnMiss) -> Self {
        Self { on_miss: Some(policy), ..self }
    }

    /// How many threads may compile kernels before a call needs them, at a low priority. With 0, each is compiled
    /// when it is first needed. Dropping the runtime waits for those under way, and so does the program's exit.
    pub fn compile_threads(self, threads: usize) -> Self {
        Self { compile_threads: Some(threads), ..self }
    }

    /// Reads the files and opens the GPU. NVRTC is not looked for until a kernel needs compiling.
    pub fn build(self) -> Result<Runtime> {
        let reads_environment = !self.ignores_environment;
        let variable = |name| reads_environment.then(|| files::path_variable(name))?;
        let on_miss = match self.on_miss {
            None if reads_environment => OnMiss::of_environment()?,
            policy => policy.unwrap_or(OnMiss::Compile),
        };
        let compile_threads =
            self.compile_threads.map_or_else(|| background::usual_threads(reads_environment), Ok)?;
        let suite = self.warm_up.or_else(|| variable("SDPA_TUNE_WARM_UP"));
        let suite = suite.map(|suite| suite::load(&suite.to_string_lossy())).transpose()?;
        let user = match self.database {
            None if !reads_environment => Database::default(),
            named => user_database(named.as_deref())?,
        };
        let bundle = match self.bundle.or_else(|| variable("SDPA_TUNE_BUNDLE").map(BundleInput::File)) {
            Some(BundleInput::File(path)) => Bundle::read(&path)?,
            Some(BundleInput::Bytes(bytes)) => Bundle::from_bytes(bytes, "the embedded bundle")?,
            None => Bundle::default(),
        };
        let device = match self.gpu {
            GpuInput::Ordinal(ordinal) => Device::open(ordinal),
            GpuInput::Context(context) => Device::of_context(context),
            // SAFETY: the promise of whoever called `raw_context`.
            GpuInput::RawContext(address) => unsafe {
                Device::of_raw_context(std::ptr::with_exposed_provenance_mut(address))
            },
        }?;
        let dispatcher = bundle.dispatcher(device.target(), Some(device.name()), &user)?;
        let cache = match reads_environment {
            true => Cache::new(self.cache.or_else(files::cache_dir)),
            false => Cache::of_usual_size(self.cache),
        };
        let nvrtc = Places { named: self.nvrtc.or_else(|| variable("SDPA_TUNE_NVRTC")), reads_environment };
        let mut runtime = Runtime {
            dispatcher,
            loader: Loader::new(device, bundle, cache, nvrtc),
            fallbacks: Fallbacks::default(),
            is_invariant: reads_environment && is_invariant_by_environment()?,
        };
        suite.map_or(Ok(()), |workloads| runtime.warm_up(&workloads))?;
        match on_miss {
            OnMiss::Compile => runtime.loader.compile_ahead_on(compile_threads),
            OnMiss::Fail => runtime.loader.stop_compiling(),
        }
        Ok(runtime)
    }
}

/// A program may start before its tuning has run, so a variable that names no file does not stop it.
fn user_database(named: Option<&Path>) -> Result<Database> {
    static WARNED: Once = Once::new();
    match Database::check_variable() {
        Err(cause) if named.is_none() => {
            WARNED.call_once(|| tracing::warn!("going on without your tuning: {cause}"));
            Ok(Database::default())
        }
        _ => Database::of_user(named),
    }
}
