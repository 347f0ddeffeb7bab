//! Finding NVRTC's library on this machine.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{Version, driver_version, nvrtc::Nvrtc};
use crate::{
    arch::Arch,
    error::{Result, error},
    files::{cache_dir, default_cache_dir, path_variable},
};

/// Where the library lies under a toolkit, an environment or a folder of Python packages.
const LIBRARY_FOLDERS: [&str; 7] = [
    "",
    "lib64",
    "lib",
    "targets/x86_64-linux/lib",
    "targets/sbsa-linux/lib",
    "nvidia/cu13/lib",
    "nvidia/cuda_nvrtc/lib",
];

/// The libraries that are looked for, the best first.
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];
/// Earlier ones spill registers in some tuned kernels.
const FIRST_GOOD: Version = Version::new(12, 8);

/// One of NVIDIA's pinned wheels of NVRTC.
#[derive(Clone, Copy, Debug)]
pub struct Wheel {
    /// What pip is asked for.
    pub requirement: &'static str,
    /// Its `pip --target` folder within our cache. Machines with different drivers may share that cache.
    pub folder: &'static str,
}

impl Wheel {
    const CUDA_13: Self = Self { requirement: "nvidia-cuda-nvrtc==13.0.88", folder: "nvrtc" };
    const CUDA_12: Self = Self { requirement: "nvidia-cuda-nvrtc-cu12==12.9.86", folder: "nvrtc-12" };
}

/// Where NVRTC is looked for.
#[derive(Clone, Debug, PartialEq)]
pub struct Places {
    /// The library, or a place of it, that ends the search.
    pub named: Option<PathBuf>,
    /// If not, only the process and the system's own folders count.
    pub reads_environment: bool,
}

impl Places {
    pub fn usual() -> Self {
        Self { named: Demand::named_by_user(), reads_environment: true }
    }
}

/// What an NVRTC has to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    /// Of those to compile for, the one that needs the latest NVRTC, unless any will do.
    arch: Option<Arch>,
    /// This machine's.
    driver: Option<Version>,
}

/// How well an NVRTC meets a [`Demand`], the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    TooOld,
    /// Its kernels are of use only on other machines.
    AheadOfDriver,
    Spills,
    Good,
}

fn oldest_for(arch: Arch) -> Version {
    let (major, minor) = arch.oldest_nvrtc();
    Version::new(major, minor)
}

impl Demand {
    pub fn of(archs: impl IntoIterator<Item = Arch>) -> Self {
        let demanding = archs.into_iter().filter(|&arch| oldest_for(arch) > Version::OLDEST);
        Self { arch: demanding.max_by_key(|&arch| oldest_for(arch)), driver: driver_version().ok() }
    }

    /// An architecture that `version` does not know, and the first version that does.
    pub(super) fn beyond(self, version: Version) -> Option<(Arch, Version)> {
        self.arch.map(|arch| (arch, oldest_for(arch))).filter(|&(_, oldest)| version < oldest)
    }

    /// The driver's, unless the kernels are for a GPU that is newer than that.
    fn newest_major(self) -> u32 {
        let needed = self.arch.map_or(Version::OLDEST, oldest_for).major;
        self.driver.map_or(u32::MAX, |driver| driver.major.max(needed))
    }

    pub fn fit(self, version: Version) -> Fit {
        if self.beyond(version).is_some() {
            Fit::TooOld
        } else if version.major > self.newest_major() {
            Fit::AheadOfDriver
        } else if version < FIRST_GOOD {
            Fit::Spills
        } else {
            Fit::Good
        }
    }

    /// How well this machine meets it, if it has an NVRTC. Nothing stays loaded.
    pub fn best_fit(self) -> Option<Fit> {
        self.find(&Places::usual()).ok().map(|nvrtc| self.fit(nvrtc.version))
    }

    /// One that is a good fit.
    pub fn wheel(self) -> Wheel {
        if self.newest_major() < 13 { Wheel::CUDA_12 } else { Wheel::CUDA_13 }
    }

    /// The library, or a place of it, that ends the search.
    pub fn named_by_user() -> Option<PathBuf> {
        path_variable("SDPA_TUNE_NVRTC")
    }

    pub fn remedy(self) -> String {
        let unset = if Self::named_by_user().is_some() { "unset SDPA_TUNE_NVRTC and " } else { "" };
        let wheel = self.wheel().requirement;
        format!(
            "{unset}run sdpa-tune with --fetch-nvrtc, or `pip install {wheel}` and point SDPA_TUNE_NVRTC or the builder's nvrtc at it"
        )
    }

    /// The first library that is a good fit, or else the first of the best.
    pub(super) fn find(self, Places { named, reads_environment }: &Places) -> Result<Nvrtc> {
        if let Some(asked) = named.clone() {
            if asked.is_file() {
                return Nvrtc::open(&asked);
            }
            return self.search([asked.clone()].into_iter().chain(site_packages(&asked))).map_err(|_| {
                let asked = asked.display();
                error!(
                    Unavailable,
                    "no NVRTC at {asked}; name libnvrtc.so.13 or its folder, in SDPA_TUNE_NVRTC or the builder, or name none"
                )
            })?;
        }
        // In this order, and no further than needed: asking Python starts a process.
        let places: &[fn() -> Vec<PathBuf>] = match reads_environment {
            true => &[this_process, named_toolkits, usual_toolkits, environments, pythons, caches, system],
            false => &[this_process, usual_toolkits, system],
        };
        self.search(places.iter().flat_map(|list| list())).map_err(|looked| {
            let looked: Vec<_> = looked.iter().map(|place| place.display().to_string()).collect();
            let driver = self
                .driver
                .map_or("there is no driver".to_owned(), |it| format!("the driver runs CUDA {it}"));
            let (remedy, looked) = (self.remedy(), looked.join(", "));
            error!(Unavailable, "no NVRTC (libnvrtc.so.13 or .12; {driver}); {remedy}. Looked in: {looked}")
        })?
    }

    /// The best library, which may be one that does not load, or else all the places that had none.
    fn search(self, places: impl Iterator<Item = PathBuf>) -> Result<Result<Nvrtc>, Vec<PathBuf>> {
        let fit = |opened: &Result<Nvrtc>| opened.as_ref().ok().map(|nvrtc| self.fit(nvrtc.version));
        let (mut looked, mut best) = (Vec::new(), None);
        for place in places {
            if looked.contains(&place) {
                continue;
            }
            let paths = NAMES.iter().flat_map(|name| LIBRARY_FOLDERS.map(|it| place.join(it).join(name)));
            for opened in paths.filter(|path| path.is_file()).map(|path| Nvrtc::open(&path)) {
                if fit(&opened) == Some(Fit::Good) {
                    return Ok(opened);
                }
                if best.as_ref().is_none_or(|best| fit(&opened) > fit(best)) {
                    best = Some(opened);
                }
            }
            looked.push(place);
        }
        best.ok_or(looked)
    }
}

/// A copy that is loaded already, as by PyTorch, and the packages beside our Python extension.
fn this_process() -> Vec<PathBuf> {
    let is_nvrtc =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("libnvrtc.so"));
    let loaded = mappings().into_iter().map(|(_, path)| path).find(is_nvrtc);
    let extension = file_mapped_at(this_process as *const () as usize)
        .filter(|it| it.file_name().is_some_and(|name| name.to_string_lossy().starts_with("_native.")));
    let folders =
        [loaded.as_deref().and_then(Path::parent), extension.as_deref().and_then(|it| it.ancestors().nth(2))];
    folders.into_iter().flatten().map(Path::to_owned).collect()
}

fn named_toolkits() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].into_iter().filter_map(path_variable);
    let of_nvcc = folders_in("PATH").into_iter().filter(|bin| bin.join("nvcc").is_file());
    let of_nvcc = of_nvcc.filter_map(|bin| bin.parent().map(Path::to_owned));
    named.chain(folders_in("LD_LIBRARY_PATH")).chain(of_nvcc).collect()
}

fn usual_toolkits() -> Vec<PathBuf> {
    vec!["/usr/local/cuda".into(), "/opt/cuda".into()]
}

fn environments() -> Vec<PathBuf> {
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path_variable);
    prefixes.flat_map(|prefix| site_packages(&prefix).into_iter().chain([prefix])).collect()
}

/// The prefix and import path of the interpreter that we run in, and of the one on `PATH`.
fn pythons() -> Vec<PathBuf> {
    let is_python =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("python"));
    let ask = |python: PathBuf| {
        // From the root, so that Python finds no module of the working directory.
        let script = "import sys; print(*sys.path, sys.prefix, sep='\\n')";
        let output = Command::new(python).args(["-c", script]).current_dir("/").stdin(Stdio::null()).output();
        let text =
            output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
        text.lines().map(PathBuf::from).filter(|path| path.is_absolute() && path.is_dir()).collect::<Vec<_>>()
    };
    env::current_exe().into_iter().filter(is_python).chain(["python3".into()]).flat_map(ask).collect()
}

fn caches() -> Vec<PathBuf> {
    let caches = cache_dir().into_iter().chain(default_cache_dir());
    caches.flat_map(|cache| [Wheel::CUDA_13, Wheel::CUDA_12].map(|wheel| cache.join(wheel.folder))).collect()
}

fn system() -> Vec<PathBuf> {
    vec![format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into(), "/usr".into()]
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    env::split_paths(&env::var_os(variable).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let versions = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        versions.map(|it| it.path().join("site-packages")).filter(|it| it.is_dir()).collect();
    found.sort();
    found
}

/// The file that this address of our process comes from.
pub(super) fn file_mapped_at(address: usize) -> Option<PathBuf> {
    mappings().into_iter().find(|(range, _)| range.contains(&address)).map(|(_, path)| path)
}

fn mappings() -> Vec<(std::ops::Range<usize>, PathBuf)> {
    let parse = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        Some((address(start)?..address(end)?, PathBuf::from(&line[line.find('/')?..])))
    };
    fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wheel_is_a_good_fit_for_every_driver_and_architecture() {
        for driver in [None, Some(Version::new(12, 2)), Some(Version::new(13, 0))] {
            for demand in Arch::all().map(|arch| Demand { driver, ..Demand::of([arch]) }) {
                let (_, release) = demand.wheel().requirement.split_once("==").unwrap();
                let numbers: Vec<_> = release.split('.').map(|number| number.parse().unwrap()).collect();
                assert_eq!(demand.fit(Version::new(numbers[0], numbers[1])), Fit::Good, "{demand:?}");
            }
        }
    }

    #[test]
    fn an_address_names_its_file() {
        assert_eq!(file_mapped_at(system as *const () as usize), env::current_exe().ok());
    }
}
