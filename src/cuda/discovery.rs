//! Finding NVRTC's library on this machine.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::Version;
use crate::{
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

/// The major versions that cudarc loads, the best first.
const MAJORS: [u32; 2] = [13, 12];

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

    /// The newest whose cubins `driver` runs.
    pub fn for_driver(driver: Option<Version>) -> Self {
        if driver.is_some_and(|driver| driver.major < 13) { Self::CUDA_12 } else { Self::CUDA_13 }
    }

    /// The one to install, unless the search would end without it. This loads nothing, as a process
    /// keeps the first NVRTC that it loads.
    pub fn needed(driver: Option<Version>) -> Option<Self> {
        let is_served =
            named_by_user().is_some() || find(driver).is_ok_and(|library| suits(&library, driver));
        (!is_served).then(|| Self::for_driver(driver))
    }
}

/// Whether `driver` runs the cubins of a library that [`search`] found, and so named by its major version.
fn suits(library: &Path, driver: Option<Version>) -> bool {
    let major = library.extension().and_then(|major| major.to_str()?.parse::<u32>().ok());
    major.zip(driver).is_none_or(|(major, driver)| major <= driver.major)
}

/// The library, or a place of it, that ends the search.
pub(super) fn named_by_user() -> Option<PathBuf> {
    path_variable("SDPA_TUNE_NVRTC")
}

/// The library to load: the first whose cubins `driver` runs, or else the first of all.
pub(super) fn find(driver: Option<Version>) -> Result<PathBuf> {
    let newest = driver.map_or(u32::MAX, |driver| driver.major);
    if let Some(asked) = named_by_user() {
        if asked.is_file() {
            return Ok(asked);
        }
        return search([asked.clone()].into_iter().chain(site_packages(&asked)), newest).map_err(|_| {
            let asked = asked.display();
            error!(
                Unavailable,
                "no NVRTC at {asked}; set SDPA_TUNE_NVRTC to libnvrtc.so.13 or its folder, or unset it"
            )
        });
    }
    // In this order, and no further than needed: asking Python starts a process.
    let places: [fn() -> Vec<PathBuf>; 6] = [this_process, toolkits, environments, pythons, caches, system];
    search(places.into_iter().flat_map(|list| list()), newest).map_err(|looked| {
        let looked: Vec<_> = looked.iter().map(|place| place.display().to_string()).collect();
        let wheel = Wheel::for_driver(driver).requirement;
        let driver = driver.map_or("there is no driver".to_owned(), |it| format!("the driver runs CUDA {it}"));
        error!(
            Unavailable,
            "no NVRTC (libnvrtc.so.13 or .12; {driver}). Run sdpa-tune with --fetch-nvrtc, `pip install {wheel}`, \
             or set SDPA_TUNE_NVRTC to the library. Looked in: {}",
            looked.join(", ")
        )
    })
}

/// A library, or all the places that had none.
fn search(places: impl Iterator<Item = PathBuf>, newest_major: u32) -> Result<PathBuf, Vec<PathBuf>> {
    let (mut looked, mut too_new) = (Vec::new(), None);
    for place in places {
        if looked.contains(&place) {
            continue;
        }
        for major in MAJORS {
            let mut paths =
                LIBRARY_FOLDERS.iter().map(|it| place.join(it).join(format!("libnvrtc.so.{major}")));
            match paths.find(|path| path.is_file()) {
                Some(path) if major <= newest_major => return Ok(path),
                found => too_new = too_new.or(found),
            }
        }
        looked.push(place);
    }
    too_new.ok_or(looked)
}

/// A copy that is loaded already, as by PyTorch, and the packages beside our Python extension.
fn this_process() -> Vec<PathBuf> {
    let is_nvrtc =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("libnvrtc.so"));
    let loaded = mappings().into_iter().map(|(_, path)| path).find(is_nvrtc);
    let extension =
        file_mapped_at(this_process as *const () as usize).filter(|it| it.extension() == Some("so".as_ref()));
    let folders =
        [loaded.as_deref().and_then(Path::parent), extension.as_deref().and_then(|it| it.ancestors().nth(2))];
    folders.into_iter().flatten().map(Path::to_owned).collect()
}

fn toolkits() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].into_iter().filter_map(path_variable);
    let of_nvcc = folders_in("PATH").into_iter().filter(|bin| bin.join("nvcc").is_file());
    let of_nvcc = of_nvcc.filter_map(|bin| bin.parent().map(Path::to_owned));
    let usual = ["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from);
    named.chain(folders_in("LD_LIBRARY_PATH")).chain(of_nvcc).chain(usual).collect()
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
    fn a_library_that_the_driver_can_follow_wins() {
        let root = tempfile::tempdir().unwrap();
        let places = ["empty", "toolkit", "packages"].map(|name| root.path().join(name));
        let (new, old) =
            (places[1].join("lib64/libnvrtc.so.13"), places[2].join("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"));
        for library in [&new, &old] {
            crate::files::write_atomically(library, b"").unwrap();
        }
        let found = |count, driver| search(places.iter().take(count).cloned(), driver);
        assert_eq!(found(3, 13), Ok(new.clone()));
        assert_eq!(found(3, 12), Ok(old));
        assert_eq!(found(2, 12), Ok(new));
        assert_eq!(found(1, 13), Err(vec![places[0].clone()]));
    }

    #[test]
    fn a_cuda_12_driver_gets_nvrtc_12() {
        let [old, new] = [12, 13].map(|major| Some(Version::new(major, 4)));
        let library = Path::new("lib/libnvrtc.so.13");
        assert!(!suits(library, old) && suits(library, new) && suits(library, None));
        let is_12 = |driver| Wheel::for_driver(driver).requirement.contains("==12.");
        assert!(is_12(old) && !is_12(new) && !is_12(None));
    }

    #[test]
    fn an_address_names_its_file() {
        assert_eq!(file_mapped_at(find as *const () as usize), env::current_exe().ok());
    }
}
