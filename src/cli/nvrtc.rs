//! The compiler behind the disk cache, and fetching it.

use std::{
    io,
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::output;
use crate::{
    cache::Cache,
    cuda::{Compiler, NVRTC_WHEEL, fetched_nvrtc_dir},
    error::{Result, ensure, error},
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

/// Installs the pinned wheel in our cache, unless NVRTC loads without it.
pub fn fetch() -> Result<()> {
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
