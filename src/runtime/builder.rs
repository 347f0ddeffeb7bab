//! Where a runtime gets its GPU, its records and its kernels.

use std::{borrow::Cow, fmt, path::PathBuf, sync::Arc};

use cudarc::driver::CudaContext;

use super::{Runtime, loader::Loader};
use crate::{
    bundle::Bundle,
    cache::Cache,
    cuda::Device,
    db::{Database, Dispatcher, Source},
    error::Result,
    files,
};

/// Describes a [`Runtime`]. What is not set here comes from the environment.
///
/// | Setting | Variable | Without either |
/// |---|---|---|
/// | [`database`](Self::database) | `SDPA_TUNE_DB` | `~/.local/share/sdpa-tune/tuning.toml`, if it exists |
/// | [`bundle`](Self::bundle) | `SDPA_TUNE_BUNDLE` | none |
/// | [`cache`](Self::cache) | `SDPA_TUNE_CACHE` | `~/.cache/sdpa-tune` |
/// | | `SDPA_TUNE_NVRTC` | NVRTC from a toolkit, a Python environment or the cache |
///
/// ```no_run
/// let runtime = sdpa_tune::Runtime::builder().device(1).bundle("kernels.bundle").build()?;
/// # Ok::<(), sdpa_tune::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RuntimeBuilder {
    ordinal: usize,
    context: Option<Arc<CudaContext>>,
    database: Option<PathBuf>,
    bundle: Option<BundleInput>,
    cache: Option<PathBuf>,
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
        Self { ordinal, context: None, ..self }
    }

    /// Runs in a context that the program already has.
    pub fn context(self, context: Arc<CudaContext>) -> Self {
        Self { context: Some(context), ..self }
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

    /// Reads the files and opens the GPU. NVRTC is not looked for until a kernel needs compiling.
    pub fn build(self) -> Result<Runtime> {
        let user = Database::of_user(self.database.as_deref())?;
        let bundle =
            match self.bundle.or_else(|| files::path_variable("SDPA_TUNE_BUNDLE").map(BundleInput::File)) {
                Some(BundleInput::File(path)) => Bundle::read(&path)?,
                Some(BundleInput::Bytes(bytes)) => Bundle::from_bytes(&bytes, "the embedded bundle")?,
                None => Bundle::default(),
            };
        let device = self.context.map_or_else(|| Device::open(self.ordinal), Device::of_context)?;
        let databases = [
            (Source::User, &user),
            (Source::Bundle, bundle.database()),
            (Source::Shipped, Database::shipped()?),
        ];
        let dispatcher = Dispatcher::new(device.target(), Some(device.name()), databases);
        let cache = Cache::new(self.cache.or_else(files::cache_dir));
        Ok(Runtime { dispatcher, loader: Loader::new(device, bundle, cache) })
    }
}
