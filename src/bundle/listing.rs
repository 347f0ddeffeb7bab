//! What a manifest says of its kernels, and of the shapes that they were packed for.

use serde::{Deserialize, Serialize};

use super::call;
use crate::{
    arch::{Arch, Target},
    error::Result,
    files::as_text,
    kernels::{self, Config},
    plan::{Constant, Launch, Program},
    problem::Problem,
};

/// From the smallest slice of a GPU to more than any has.
const SM_COUNTS: [u32; 5] = [16, 32, 64, 128, 256];

/// Which kernel a cubin is. This takes no rendering to know, and outlives changes to the templates.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    #[serde(with = "as_text")]
    pub arch: Arch,
    pub name: String,
    /// `NAME=value`, sorted and joined by spaces.
    pub constants: String,
}

/// What a launch has to agree on with the cubin.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interface {
    pub revision: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// The fields of the parameter struct, in order, as `type name`.
    pub params: Vec<String>,
}

impl Identity {
    pub fn of(launch: &Launch) -> Self {
        let spell = |(name, constant): &(&str, Constant)| match constant {
            Constant::Int(number) => format!("{name}={number}"),
            Constant::Bool(on) => format!("{name}={on}"),
            Constant::Type(dtype) => format!("{name}={dtype}"),
        };
        let mut constants: Vec<_> = launch.kernel.constants.iter().map(spell).collect();
        constants.sort_unstable();
        Self { arch: launch.kernel.arch, name: launch.kernel.name.to_owned(), constants: constants.join(" ") }
    }
}

impl Interface {
    pub(super) fn of(launch: &Launch) -> Self {
        let (kernel, params) = (&launch.kernel, launch.params.0.iter());
        let params = params.map(|(name, value)| format!("{} {name}", value.type_name())).collect();
        Self { revision: kernel.revision, threads: kernel.threads, shared_bytes: kernel.shared_bytes, params }
    }
}

/// The manifest's line on one cubin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    /// BLAKE3 of the cubin.
    pub checksum: String,
    pub nvrtc: String,
    pub identity: Identity,
    pub interface: Interface,
}

/// A problem that a bundle serves, and with which config. With no measurement, the rule of thumb of
/// another GPU or release might pick one whose kernels are not there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    #[serde(with = "as_text")]
    pub arch: Arch,
    /// As [`call::spell`] gives it. It stays text until its architecture is asked for.
    pub call: String,
    pub config: String,
    /// For people.
    pub name: String,
}

impl Shape {
    pub fn new(name: impl ToString, arch: Arch, problem: &Problem, config: &Config) -> Self {
        Self { arch, call: call::spell(problem), config: config.to_string(), name: name.to_string() }
    }

    pub fn problem(&self) -> Result<Problem> {
        call::parse(&self.call)
    }

    /// Without the knobs that this release has retired.
    pub fn config(&self) -> Result<Config> {
        let (family, knobs) = self.config.split_once(' ').unwrap_or((&self.config, ""));
        let known = kernels::family(family)?.knobs();
        let is_known = |word: &&str| known.iter().any(|knob| word.split('=').next() == Some(knob.name));
        [family].into_iter().chain(knobs.split(' ').filter(is_known)).collect::<Vec<_>>().join(" ").parse()
    }

    /// Its steps on any GPU of its architecture. The SM count decides, for one, whether keys are split.
    pub fn programs(&self) -> Result<Vec<Program>> {
        let (problem, config) = (self.problem()?, self.config()?);
        let program = |target| kernels::program(&problem, &config, &target);
        let others = SM_COUNTS.into_iter().flat_map(|sm_count| program(Target { arch: self.arch, sm_count }));
        Ok([program(Target::typical(self.arch))?].into_iter().chain(others).collect())
    }
}
