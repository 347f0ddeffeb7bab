//! The flags that every command takes, and the GPU, compiler and records that they stand for.

use std::{
    io,
    path::PathBuf,
    process::{Command, Stdio},
    str::FromStr,
    sync::LazyLock,
};

use clap::Args;

use super::output;
use crate::{
    arch::{Arch, Target},
    bundle::Bundle,
    cache::Cache,
    cuda::{Compiler, Device, NVRTC_WHEEL, fetched_nvrtc_dir},
    db::{Database, Dispatcher, Source},
    error::{Error, Result, ensure, error},
    files,
    tune::Toolchain,
};

#[derive(Args, Debug)]
#[command(next_help_heading = "For every command")]
pub struct Options {
    /// An architecture such as sm_90, or a product such as H100 [default: the first GPU]
    #[arg(long, global = true)]
    pub gpu: Option<GpuName>,

    /// The tuning database [default: $SDPA_TUNE_DB, or ~/.local/share/sdpa-tune/tuning.toml]
    #[arg(long, global = true, value_name = "FILE")]
    db: Option<PathBuf>,

    /// Install NVIDIA's NVRTC wheel in our cache with pip, unless there is an NVRTC already
    #[arg(long, global = true)]
    pub fetch_nvrtc: bool,

    /// Print JSON in place of a table
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Debug)]
pub struct GpuName {
    pub arch: Arch,
    /// In capitals, where the name was a product's and not an architecture's.
    product: Option<String>,
}

impl FromStr for GpuName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let arch: Arch = text.parse()?;
        let name = words(text).concat();
        let is_product = !name.starts_with(|first: char| first.is_ascii_digit())
            && !["SM", "COMPUTE"].iter().any(|prefix| name.starts_with(prefix));
        Ok(Self { arch, product: is_product.then_some(name) })
    }
}

impl GpuName {
    fn describes(&self, arch: Arch, device_name: &str) -> bool {
        let words = words(device_name);
        let is_named = |product: &String| {
            words.contains(product) || words.windows(2).any(|pair| pair.concat() == *product)
        };
        arch == self.arch && self.product.as_ref().is_none_or(is_named)
    }

    fn find(&self) -> Result<Device> {
        let mut others = Vec::new();
        for ordinal in 0..Device::count()? {
            match Device::open(ordinal) {
                Ok(device) if self.describes(device.target().arch, device.name()) => return Ok(device),
                Ok(device) => {
                    others.push(format!("GPU {ordinal} is {}, {}", device.name(), device.target().arch))
                }
                Err(cause) => others.push(format!("GPU {ordinal}: {cause}")),
            }
        }
        let wanted = self.product.clone().unwrap_or_else(|| self.arch.to_string());
        Err(error!(Unavailable, "no visible GPU is {wanted} ({})", others.join("; ")))
    }
}

fn words(name: &str) -> Vec<String> {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_uppercase).collect()
}

/// The GPU that a command is about.
pub struct Gpu {
    pub target: Target,
    /// Or the reason why it is not here.
    pub device: Result<Device>,
}

impl From<Device> for Gpu {
    fn from(device: Device) -> Self {
        Self { target: device.target(), device: Ok(device) }
    }
}

impl Gpu {
    /// Where the GPU is here, with an NVRTC whose kernels its driver runs.
    pub fn toolchain(&self) -> Result<Toolchain<'static>> {
        toolchain(self.device.as_ref().map_or_else(|_| Compiler::load(), Device::compiler))
    }
}

pub fn toolchain(compiler: Result<&'static Compiler>) -> Result<Toolchain<'static>> {
    Ok(Toolchain { compiler: compiler?, cache: cache() })
}

pub fn cache() -> &'static Cache {
    static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache::new(files::cache_dir()));
    &CACHE
}

impl Options {
    pub fn device(&self) -> Result<Device> {
        self.gpu.as_ref().map_or_else(|| Device::open(0), GpuName::find)
    }

    pub fn find_gpu(&self) -> Result<Gpu> {
        match (self.device(), &self.gpu) {
            (Ok(device), _) => Ok(device.into()),
            (Err(absence), Some(name)) => {
                Ok(Gpu { target: Target::typical(name.arch), device: Err(absence) })
            }
            (Err(cause), None) => {
                Err(error!(Unavailable, "{cause}. To do what needs no GPU, name one, as in --gpu sm_90"))
            }
        }
    }

    /// For the commands that can do nothing without the GPU.
    pub fn require_gpu(&self) -> Result<Device> {
        self.device().map_err(|cause| error!(Unavailable, "this command needs the GPU: {cause}"))
    }

    pub fn database_path(&self) -> Result<PathBuf> {
        let path = self.db.clone().or_else(files::user_database);
        path.ok_or_else(|| error!(File, "there is no home folder for the database; give --db FILE"))
    }

    /// The user's database. Only one that --db names has to exist.
    pub fn database(&self) -> Result<Database> {
        match (&self.db, files::user_database()) {
            (Some(named), _) => Database::read(named),
            (None, Some(usual)) => Database::read_or_empty(&usual),
            (None, None) => Ok(Database::default()),
        }
    }

    /// Chooses as a program with this environment would.
    pub fn dispatcher(&self, gpu: &Gpu) -> Result<Dispatcher> {
        dispatcher(gpu, &self.database()?)
    }
}

pub fn dispatcher(gpu: &Gpu, user: &Database) -> Result<Dispatcher> {
    let bundle = files::path_variable("SDPA_TUNE_BUNDLE").map(|path| Bundle::read(&path));
    let bundle = bundle.transpose()?.unwrap_or_default();
    let sources = [Source::User, Source::Bundle, Source::Shipped];
    let databases = sources.into_iter().zip([user, bundle.database(), Database::shipped()?]);
    Ok(Dispatcher::new(gpu.target, gpu.device.as_ref().ok().map(Device::name), databases))
}

/// Installs the pinned wheel in our cache, unless NVRTC loads without it.
pub fn fetch_nvrtc() -> Result<()> {
    let Err(missing) = Compiler::load() else { return Ok(()) };
    // That variable ends the search, so nothing fetched would be found.
    ensure!(files::path_variable("SDPA_TUNE_NVRTC").is_none(), Unavailable, "{missing}");
    let folder = fetched_nvrtc_dir();
    let folder =
        folder.ok_or_else(|| error!(File, "there is no home folder for NVRTC; set SDPA_TUNE_CACHE"))?;
    let unwritable = |cause: io::Error| error!(File, "cannot write {}: {cause}", folder.display());
    output::note(format_args!("Fetching {NVRTC_WHEEL} into {}", folder.display()));

    // Beside its final place and then renamed, so that an interrupted download is never found.
    let staging =
        tempfile::tempdir_in(files::create_parent(&folder).map_err(unwritable)?).map_err(unwritable)?;
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]);
    pip.args(["--only-binary=:all:", NVRTC_WHEEL, "--target"]).arg(staging.path());
    let failed = |cause: &dyn std::fmt::Display| {
        error!(
            Unavailable,
            "`python3 -m pip install {NVRTC_WHEEL}` failed: {cause}; it needs Python, pip and a network"
        )
    };
    let finished = pip.stdin(Stdio::null()).output().map_err(|cause| failed(&cause))?;
    if !finished.status.success() {
        return Err(failed(&String::from_utf8_lossy(&finished.stderr).trim()));
    }
    // Another process may have got there first, in which case its copy loads.
    let renamed = std::fs::rename(staging.path(), &folder);
    Compiler::load().map(drop).map_err(|cause| renamed.map_or_else(unwritable, |()| cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_is_never_taken_for_another() {
        for (name, arch, device, expected) in [
            ("sm_90", "sm_90", "NVIDIA H200", true),
            ("9.0", "sm_90", "NVIDIA H100 80GB HBM3", true),
            ("sm_90", "sm_80", "NVIDIA A100-SXM4-80GB", false),
            ("a100", "sm_80", "NVIDIA A100-SXM4-80GB", true),
            ("H100", "sm_90", "NVIDIA H200", false),
            ("H20", "sm_90", "NVIDIA H200", false),
            ("RTX 4090", "sm_89", "NVIDIA GeForce RTX 4090", true),
        ] {
            let found = name.parse::<GpuName>().unwrap().describes(arch.parse().unwrap(), device);
            assert_eq!(found, expected, "{name} and {device}");
        }
    }
}
