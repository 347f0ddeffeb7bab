//! The compiler behind the disk cache, and fetching it.

use std::{
    io,
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::output;
use crate::{
    cache::Cache,
    cuda::{Compiler, Wheel, driver_version},
    error::{Result, error},
    files,
    tune::Toolchain,
};

pub fn toolchain(compiler: Result<&'static Compiler>) -> Result<Toolchain<'static>> {
    Ok(Toolchain { compiler: compiler?, cache: cache() })
}

pub fn cache() -> &'static Cache {
    static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache::new(files::cache_dir()));
    &CACHE
}

/// Installs a pinned wheel in our cache, unless there is an NVRTC whose kernels the driver runs.
pub fn fetch() -> Result<()> {
    let Some(Wheel { requirement, folder }) = Wheel::needed(driver_version().ok()) else {
        return Compiler::load().map(drop);
    };
    let cache = files::cache_dir()
        .ok_or_else(|| error!(File, "there is no home folder for NVRTC; set SDPA_TUNE_CACHE"))?;
    let folder = cache.join(folder);
    let unwritable = |cause: io::Error| error!(File, "cannot write {}: {cause}", folder.display());
    output::note(format_args!("Fetching {requirement} into {}", folder.display()));

    // Beside its final place and then renamed, so that an interrupted download is never found.
    let staging =
        tempfile::tempdir_in(files::create_parent(&folder).map_err(unwritable)?).map_err(unwritable)?;
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]);
    pip.args(["--only-binary=:all:", requirement, "--target"]).arg(staging.path());
    let failed = |cause: &dyn std::fmt::Display| {
        error!(
            Unavailable,
            "`python3 -m pip install {requirement}` failed: {cause}; it needs Python, pip and a network"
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
