//! The compiler behind the disk cache, and fetching it.

use std::{
    fmt::Display,
    fs, io,
    path::Path,
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::output;
use crate::{
    arch::Arch,
    cache::Cache,
    cuda::{Compiler, Demand, Fit, Wheel},
    error::{Result, ensure, error},
    files,
    plan::Launch,
    tune::{Builder, Toolchain},
};

/// `python3 -m`, with no module from the working folder. Python stays in it, as pip's settings may have
/// relative paths, and isolated mode would hide a pip that the user installed.
const RUN_MODULE: &str = "import os, sys; \
    sys.path[:] = [it for it in sys.path if os.path.realpath(it) != os.getcwd()]; \
    import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";

pub fn toolchain(compiler: Result<&'static Compiler>) -> Result<Toolchain<'static>> {
    Ok(Toolchain { compiler: compiler?, cache: cache() })
}

/// A builder that has compiled these kernels, under a progress bar.
pub fn compile_all<'a>(toolchain: Toolchain<'a>, launches: &[&Launch]) -> Builder<'a> {
    let (builder, progress) =
        (Builder::new(toolchain), output::progress(launches.len()).with_message("compiling"));
    builder.compile_all(launches, || progress.inc(1));
    builder
}

pub fn cache() -> &'static Cache {
    static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache::new(files::cache_dir()));
    &CACHE
}

/// Puts a pinned wheel in our cache, unless the user names an NVRTC or one here is a good fit for `archs`.
pub fn fetch(archs: impl IntoIterator<Item = Arch>) -> Result<()> {
    if Demand::named_by_user().is_some() {
        return Compiler::for_archs(archs).map(drop);
    }
    let demand = Demand::of(archs);
    match demand.best_fit() {
        Some(Fit::Good) => {}
        Some(Fit::Spills) => install(demand).unwrap_or_else(|cause| {
            tracing::warn!("going on with an NVRTC before 12.8, whose kernels may be slower: {cause}")
        }),
        _ => install(demand)?,
    }
    Ok(())
}

fn install(demand: Demand) -> Result<()> {
    let Wheel { requirement, folder } = demand.wheel();
    let cache = files::cache_dir()
        .ok_or_else(|| error!(File, "there is no home folder for NVRTC; set SDPA_TUNE_CACHE"))?;
    let folder = cache.join(folder);
    let unwritable = |cause: io::Error| error!(File, "cannot write {}: {cause}", folder.display());
    output::note(format_args!("Fetching {requirement} into {}", folder.display()));

    // Beside its final place and then renamed, so that an interrupted download is never found.
    let staging =
        tempfile::tempdir_in(files::create_parent(&folder).map_err(unwritable)?).map_err(unwritable)?;
    let unpacked = staging.path().join("unpacked");
    download(requirement, staging.path(), &unpacked)?;
    let _turn = files::lock(&folder.with_extension("install"))?;
    // Another process may have got there first. Otherwise what is there is damaged, and goes with the staging.
    if demand.best_fit() != Some(Fit::Good) {
        if folder.exists() {
            fs::rename(&folder, staging.path().join("damaged")).map_err(unwritable)?;
        }
        fs::rename(&unpacked, &folder).map_err(unwritable)?;
    }
    ensure!(
        demand.best_fit() == Some(Fit::Good),
        Unavailable,
        "{requirement} gave no NVRTC that loads here; install one, and point SDPA_TUNE_NVRTC at it"
    );
    Ok(())
}

/// Not `pip install`, which settings such as `PIP_USER` and `PIP_PREFIX` would send elsewhere or stop.
fn download(requirement: &str, empty: &Path, unpacked: &Path) -> Result<()> {
    let failed = |cause: &dyn Display| {
        error!(Unavailable, "fetching {requirement} failed: {cause}; it needs python3, pip and a network")
    };
    let python = |arguments: &[&str], paths: &[&Path]| {
        let mut command = Command::new("python3");
        command.args(["-c", RUN_MODULE]).args(arguments).args(paths).env("PIP_REQUIRE_VIRTUALENV", "0");
        let finished = command.stdin(Stdio::null()).output().map_err(|cause| failed(&cause))?;
        let complaint = String::from_utf8_lossy(&finished.stderr);
        if finished.status.success() { Ok(()) } else { Err(failed(&complaint.trim())) }
    };
    let only_that = ["--no-deps", "--only-binary=:all:", requirement, "--dest"];
    python(
        &[&["pip", "download", "--quiet", "--disable-pip-version-check"][..], &only_that].concat(),
        &[empty],
    )?;
    let wheel = fs::read_dir(empty).into_iter().flatten().flatten().next();
    python(&["zipfile", "--extract"], &[&wheel.ok_or_else(|| failed(&"pip left no wheel"))?.path(), unpacked])
}
