//! The flags that every command takes, and the GPU and records that they stand for.

use std::{ffi::OsString, path::PathBuf};

use clap::Args;

use super::gpu::{Gpu, GpuName, first_wanted, warn_if_unmeasured};
use crate::{
    arch::{Arch, Target},
    bundle::Bundle,
    cuda::Device,
    db::{self, Database, Dispatcher},
    error::{Error, Result, error},
    files,
};

#[derive(Args, Debug)]
#[command(next_help_heading = "For every command")]
pub struct Options {
    /// An architecture such as sm_90, or a product such as H100, also as nvidia-smi names it [default: the first GPU, and for tuning all like it]
    #[arg(long, global = true)]
    pub gpu: Option<GpuName>,

    /// The tuning database [default: $SDPA_TUNE_DB, or ~/.local/share/sdpa-tune/tuning.toml]
    #[arg(long, global = true, value_name = "FILE")]
    db: Option<PathBuf>,

    /// Install NVIDIA's NVRTC wheel in our cache with pip, unless one of 12.8 or later here suits the GPU
    #[arg(long, global = true)]
    pub fetch_nvrtc: bool,

    /// Print JSON in place of a table
    #[arg(long, global = true)]
    pub json: bool,

    /// The program and first arguments that start this command in another process.
    #[arg(skip)]
    pub own_command: Vec<OsString>,
}

impl Options {
    pub fn device(&self) -> Result<Device> {
        // Where there is none, opening the first says why.
        let visible = (0..Device::count().unwrap_or(0).max(1)).map(Device::open);
        first_wanted(self.gpu.as_ref(), visible, |device| (device.target().arch, device.name()))
    }

    /// The architecture that `--gpu` names, or else those of the GPUs that are here.
    pub fn wanted_archs(&self) -> Vec<Arch> {
        let present = || (0..Device::count().unwrap_or(0)).flat_map(Device::arch_of).collect();
        self.gpu.as_ref().map_or_else(present, |gpu| vec![gpu.arch])
    }

    pub fn find_gpu(&self) -> Result<Gpu> {
        let gpu =
            self.device().map_or_else(|absence| self.absent_gpu(&absence), |device| Ok(device.into()))?;
        warn_if_unmeasured(gpu.target.arch);
        Ok(gpu)
    }

    /// The GPU that `--gpu` names, where `absence` says why it is not here.
    pub fn absent_gpu(&self, absence: &Error) -> Result<Gpu> {
        let unnamed =
            || error!(Unavailable, "{absence}. To do what needs no GPU, name one, as in --gpu sm_90");
        let name = self.gpu.as_ref().ok_or_else(unnamed)?;
        Ok(Gpu::absent(name, absence))
    }

    /// For the commands that can do nothing without the GPU.
    pub fn require_gpu(&self) -> Result<Device> {
        self.device().map_err(gpu_needed)
    }

    pub fn database_path(&self) -> Result<PathBuf> {
        let path =
            self.db.clone().or_else(|| files::path_variable(db::VARIABLE)).or_else(files::default_database);
        path.ok_or_else(|| error!(File, "there is no home folder for the database; give --db FILE"))
    }

    pub fn names_database(&self) -> bool {
        self.db.is_some()
    }

    pub fn database(&self) -> Result<Database> {
        Database::of_user(self.db.as_deref())
    }

    /// A file that `SDPA_TUNE_DB` names may still await its first tuning.
    pub fn database_so_far(&self) -> Result<Database> {
        if self.names_database() { self.database() } else { self.database_or_empty() }
    }

    pub fn database_or_empty(&self) -> Result<Database> {
        match (self.database(), self.database_path()) {
            (Err(cause), Ok(path)) if files::is_absent(&path) => {
                tracing::warn!("going on without your tuning: {cause}");
                Ok(Database::default())
            }
            (user, _) => user,
        }
    }

    /// Chooses as a program with this environment would. With it comes the bundle that it keeps to, if any.
    pub fn dispatcher_and_bundle(&self, gpu: &Gpu) -> Result<(Dispatcher, Option<Bundle>)> {
        let user = self.database_so_far()?;
        let (name, bundle) = (gpu.name(&user)?, bundle()?);
        Ok((bundle.as_ref().unwrap_or(&Bundle::default()).dispatcher(gpu.target, name, &user)?, bundle))
    }
}

pub fn gpu_needed(absence: Error) -> Error {
    error!(Unavailable, "this command needs the GPU: {absence}")
}

/// `name` is the GPU's, where that is known.
pub fn dispatcher_for(target: Target, name: Option<&str>, user: &Database) -> Result<Dispatcher> {
    bundle()?.unwrap_or_default().dispatcher(target, name, user)
}

/// The one that a program with this environment would have.
fn bundle() -> Result<Option<Bundle>> {
    files::path_variable("SDPA_TUNE_BUNDLE").map(|path| Bundle::read(&path)).transpose()
}
