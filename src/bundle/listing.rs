//! What a manifest says of its kernels, and of the shapes that they were packed for.

use serde::{Deserialize, Serialize};

use crate::{
    arch::{Arch, Target},
    db::StoredConfig,
    error::Result,
    identity::KernelId,
    kernels::{self, Config},
    kind::Kind,
    plan::{Constant, Kernel, Program},
    problem::Problem,
};

/// From the smallest slice of a GPU to more than any has.
const SM_COUNTS: [u32; 5] = [16, 32, 64, 128, 256];

/// The manifest's line on one cubin.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub arch: Arch,
    pub name: String,
    /// As [`spell_constants`] gives them.
    pub constants: String,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Only this says whether the cubin serves a launch. One of format 1 has none, and serves none.
    pub id: Option<KernelId>,
    pub nvrtc: String,
    /// BLAKE3 of the cubin.
    pub checksum: String,
}

impl Listing {
    /// Whether this was packed in the kernel's place, by whichever release.
    pub(super) fn stands_for(&self, kernel: &Kernel) -> bool {
        (self.arch, &self.name[..]) == (kernel.arch, kernel.name)
            && (self.id.is_none() || self.constants == spell_constants(kernel))
    }
}

/// `NAME=value`, sorted and joined by spaces.
pub fn spell_constants(kernel: &Kernel) -> String {
    let spell = |(name, constant): &(&str, Constant)| match constant {
        Constant::Int(number) => format!("{name}={number}"),
        Constant::Bool(on) => format!("{name}={on}"),
        Constant::Type(dtype) => format!("{name}={dtype}"),
        Constant::Code(code) => format!("{name}={}", &blake3::hash(code.as_str().as_bytes()).to_hex()[..16]),
    };
    let mut constants: Vec<_> = kernel.constants.iter().map(spell).collect();
    constants.sort_unstable();
    constants.join(" ")
}

/// A problem that a bundle serves, and with which config. With no measurement, the rule of thumb of
/// another GPU or release might pick one whose kernels are not there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PackedShape {
    pub arch: Arch,
    /// As a [`Problem`] prints. It stays text until its architecture is asked for.
    pub call: String,
    pub config: String,
    /// For people.
    pub name: String,
}

impl PackedShape {
    pub fn new(name: impl ToString, arch: Arch, problem: &Problem, config: &Config) -> Self {
        Self { arch, call: problem.to_string(), config: config.to_string(), name: name.to_string() }
    }

    pub fn problem(&self) -> Result<Problem> {
        self.call.parse()
    }

    pub fn kind(&self) -> Result<(Arch, Kind)> {
        Ok((self.arch, Kind::of(&self.problem()?)))
    }

    /// Without the knobs that this release has retired.
    pub fn config(&self) -> Result<Config> {
        StoredConfig::of_line(&self.config).parse()
    }

    /// Its steps on any GPU of its architecture. The SM count decides, for one, whether keys are split. A call
    /// on a cache also brings the steps that merge its results.
    pub fn programs(&self) -> Result<Vec<Program>> {
        let (problem, config) = (self.problem()?, self.config()?);
        let program = |target| kernels::program(&problem, &config, &target);
        let others = SM_COUNTS.into_iter().flat_map(|sm_count| program(Target { arch: self.arch, sm_count }));
        let typical = Target::typical(self.arch);
        let merges = kernels::merge_programs(problem.dtype(), &typical).filter(|_| problem.is_on_cache());
        Ok([program(typical)?].into_iter().chain(others).chain(merges).collect())
    }
}
