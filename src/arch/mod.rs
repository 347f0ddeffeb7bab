//! The limits of each GPU architecture.

mod products;

use std::{cmp::Ordering, fmt, str::FromStr};

pub use products::Product;

use crate::error::{Error, Result, ensure, error};

/// A compute capability that kernels are generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Arch(u32);

struct Limits {
    arch: Arch,
    /// The most dynamic shared memory that one block may have, in KiB.
    shared_kib: u32,
    /// That of a usual GPU, assumed where there is no device to ask.
    sm_count: u32,
    /// The major and minor version of the first NVRTC that we can use for it.
    oldest_nvrtc: (u32, u32),
    /// Whether discrete GPUs of a later minor version run its cubins. Those of an integrated GPU, and
    /// those with `wgmma`, run on no other.
    runs_on_later: bool,
}

const fn limits(number: u32, shared_kib: u32, sm_count: u32) -> Limits {
    Limits { arch: Arch(number), shared_kib, sm_count, oldest_nvrtc: (12, 0), runs_on_later: true }
}

const KNOWN: [Limits; 8] = [
    limits(80, 163, 108),
    limits(86, 99, 72),
    Limits { runs_on_later: false, ..limits(87, 163, 16) },
    limits(89, 99, 142),
    Limits { runs_on_later: false, ..limits(90, 227, 132) },
    Limits { oldest_nvrtc: (12, 8), ..limits(100, 227, 148) },
    Limits { oldest_nvrtc: (13, 0), runs_on_later: false, ..limits(110, 227, 20) },
    Limits { oldest_nvrtc: (12, 8), ..limits(120, 99, 170) },
];

/// Compute capabilities that run the kernels of an earlier one.
const LATER_VERSIONS: [(u32, Arch); 2] = [(103, Arch(100)), (121, Arch(120))];

/// What decides which cubins a GPU runs.
#[derive(Clone, Copy, Debug)]
pub struct Capability {
    pub major: u32,
    pub minor: u32,
    /// Whether it shares the host's memory, as a Jetson's does.
    pub is_integrated: bool,
    /// The most dynamic shared memory that one block may have.
    pub shared_bytes: u32,
}

impl Arch {
    pub const SM_90: Self = Self(90);

    pub fn all() -> impl Iterator<Item = Self> {
        KNOWN.iter().map(|limits| limits.arch)
    }

    /// The newest architecture whose kernels the GPU runs.
    pub fn of_device(Capability { major, minor, is_integrated, shared_bytes }: Capability) -> Result<Self> {
        // GB10 is the one integrated GPU that runs the cubins of discrete ones.
        let runs_earlier = !is_integrated || (major, minor) == (12, 1);
        let runs = |it: &&Limits| {
            let is_compatible = match minor.cmp(&(it.arch.0 % 10)) {
                Ordering::Less => false,
                Ordering::Equal => true,
                Ordering::Greater => {
                    it.runs_on_later && runs_earlier && it.arch.shared_bytes() <= shared_bytes
                }
            };
            it.arch.0 / 10 == major && is_compatible
        };
        KNOWN.iter().rfind(runs).map(|limits| limits.arch).ok_or_else(|| {
            error!(Unsupported, "there are no kernels for sm_{major}{minor}; use one of {}", Self::list())
        })
    }

    /// The most dynamic shared memory that one block may have, in bytes.
    pub fn shared_bytes(self) -> u32 {
        1024 * self.limits().shared_kib
    }

    /// Whether a thread block may have so much shared memory.
    pub(crate) fn check_shared(self, bytes: u32) -> Result<()> {
        let limit = self.shared_bytes();
        ensure!(bytes <= limit, Unsupported, "it needs {bytes} bytes of shared memory, and has {limit}");
        Ok(())
    }

    /// How many thread blocks of `bytes` each an SM's shared memory holds.
    pub(crate) fn blocks_in_shared(self, bytes: u32) -> u32 {
        /// What the driver keeps for each.
        const RESERVED: u32 = 1024;
        (self.shared_bytes() + RESERVED) / (bytes + RESERVED)
    }

    /// What NVRTC is asked to compile for: `wgmma` exists only in the `a` variant of sm_90.
    pub fn compiler_target(self) -> String {
        format!("{self}{}", if self == Self::SM_90 { "a" } else { "" })
    }

    /// Whether a kernel may start before the one ahead of it in the stream has finished.
    pub fn has_dependent_launch(self) -> bool {
        self >= Self::SM_90
    }

    /// The major and minor version of the first NVRTC that we can use for it.
    pub fn oldest_nvrtc(self) -> (u32, u32) {
        self.limits().oldest_nvrtc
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
        let of_number = || {
            let name: String = text.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
            let number =
                name.trim_start_matches("sm").trim_start_matches("compute").trim_end_matches(['a', 'f']);
            let number: u32 = number.parse().ok()?;
            let later = LATER_VERSIONS.iter().find(|(version, _)| *version == number).map(|&(_, arch)| arch);
            later.or(Self::all().find(|arch| arch.0 == number))
        };
        of_number().or_else(|| Some(Product::named(text)?.target.arch)).ok_or_else(|| {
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
        assert_eq!(["sm_103", "10.3", "sm_121a"].map(|it| it.parse::<Arch>().unwrap().0), [100, 100, 120]);
        assert!("sm_75".parse::<Arch>().unwrap_err().to_string().contains("sm_80, sm_86"));
    }

    #[test]
    fn a_gpu_gets_only_kernels_that_it_runs() {
        for (number, is_integrated, shared_kib, expected) in [
            (75, false, 64, None),
            (86, false, 99, Some(86)),
            (87, true, 163, Some(87)),
            (88, true, 99, None),
            (88, false, 99, Some(86)),
            (91, false, 227, None),
            (101, true, 227, None),
            (103, false, 227, Some(100)),
            (105, false, 99, None),
            (110, true, 227, Some(110)),
            (121, true, 99, Some(120)),
            (130, false, 227, None),
        ] {
            let (major, minor, shared_bytes) = (number / 10, number % 10, shared_kib << 10);
            let found = Arch::of_device(Capability { major, minor, is_integrated, shared_bytes });
            assert_eq!(found.ok().map(Arch::number), expected, "sm_{number}");
        }
    }
}
