//! The limits of each GPU architecture.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, error};

/// A compute capability that kernels are generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Arch(u32);

struct Limits {
    arch: Arch,
    /// The most dynamic shared memory that one block may have, in KiB.
    shared_kib: u32,
    /// The SM count of the first of `products`, assumed where there is no device to ask.
    sm_count: u32,
    products: &'static [&'static str],
}

const KNOWN: [Limits; 6] = [
    Limits { arch: Arch(80), shared_kib: 163, sm_count: 108, products: &["a100", "a800", "a30"] },
    Limits { arch: Arch(86), shared_kib: 99, sm_count: 72, products: &["a10", "a40", "a6000", "rtx3090"] },
    Limits { arch: Arch(89), shared_kib: 99, sm_count: 142, products: &["l40s", "l40", "l4", "rtx4090"] },
    Limits {
        arch: Arch(90),
        shared_kib: 227,
        sm_count: 132,
        products: &["h100", "h200", "h800", "h20", "gh200"],
    },
    Limits { arch: Arch(100), shared_kib: 227, sm_count: 148, products: &["b200", "b100", "gb200"] },
    Limits { arch: Arch(120), shared_kib: 99, sm_count: 170, products: &["rtx5090", "rtx5080"] },
];

impl Arch {
    pub const SM_90: Self = Self(90);

    pub fn all() -> impl Iterator<Item = Self> {
        KNOWN.iter().map(|limits| limits.arch)
    }

    /// The newest architecture whose cubins a device of this compute capability runs.
    pub fn of_device(major: u32, minor: u32) -> Result<Self> {
        Self::all().filter(|arch| arch.0 / 10 == major && arch.0 % 10 <= minor).last().ok_or_else(|| {
            error!(
                Unsupported,
                "this GPU has compute capability {major}.{minor}; use one of {}",
                Self::list()
            )
        })
    }

    /// The most dynamic shared memory that one block may have, in bytes.
    pub fn shared_bytes(self) -> u32 {
        1024 * self.limits().shared_kib
    }

    /// What NVRTC is asked to compile for: `wgmma` exists only in the `a` variant of sm_90.
    pub fn compiler_target(self) -> String {
        format!("{self}{}", if self == Self::SM_90 { "a" } else { "" })
    }

    /// Whether a kernel may start before the one ahead of it in the stream has finished.
    pub fn has_dependent_launch(self) -> bool {
        self >= Self::SM_90
    }

    /// The oldest release of CUDA 12 whose NVRTC knows it.
    pub fn first_cuda_12_minor(self) -> u32 {
        if self > Self::SM_90 { 8 } else { 0 }
    }

    /// 90 for sm_90.
    pub fn number(self) -> u32 {
        self.0
    }

    fn limits(self) -> &'static Limits {
        KNOWN.iter().find(|limits| limits.arch == self).expect("every Arch comes from KNOWN")
    }

    fn list() -> String {
        Self::all().map(|arch| arch.to_string()).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("sm_{}", self.0))
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name: String = text.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
        let number = name.trim_start_matches("sm").trim_start_matches("compute").trim_end_matches('a');
        KNOWN
            .iter()
            .find(|limits| limits.arch.0.to_string() == number || limits.products.contains(&name.as_str()))
            .map(|limits| limits.arch)
            .ok_or_else(|| {
                error!(Invalid, "unknown GPU `{text}`; use one of {}, or a name such as H100", Self::list())
            })
    }
}

/// What planning needs to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub arch: Arch,
    pub sm_count: u32,
}

impl Target {
    /// A typical GPU of `arch`, for work that has no device to ask.
    pub fn typical(arch: Arch) -> Self {
        Self { arch, sm_count: arch.limits().sm_count }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_hopper() {
        for spelling in ["sm_90", "sm90", "SM_90a", "9.0", "90", "H100", "h200", "compute_90"] {
            assert_eq!(spelling.parse::<Arch>().unwrap(), Arch::SM_90, "{spelling}");
        }
        assert!("sm_75".parse::<Arch>().unwrap_err().to_string().contains("sm_80, sm_86"));
    }

    #[test]
    fn a_later_minor_version_runs_the_cubins_of_an_earlier_one() {
        assert_eq!(Arch::of_device(8, 7).unwrap(), Arch(86));
        assert_eq!(Arch::of_device(12, 1).unwrap(), Arch(120));
        assert!(Arch::of_device(7, 5).is_err());
    }
}
