//! A kind's set of kernels as a bundle stores it.

use std::{num::NonZeroU16, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{StoredConfig, Variant};
use crate::{
    arch::{Arch, Target},
    error::Result,
    kernels::{self, Config},
    kind::{Kind, Part},
    problem::Problem,
};

/// One [`Part`]. Its calls stay text until one of the kind is made.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PackedKind {
    pub arch: Arch,
    /// The variants have their kernels on a GPU of this size. On another, dispatch keeps to the same kernels.
    sm_count: NonZeroU16,
    /// Any of the kind.
    call: String,
    single_steps: bool,
    /// Each a call and a config.
    variants: Vec<[String; 2]>,
}

impl PackedKind {
    pub fn new<'a>(
        Target { arch, sm_count }: Target,
        part: &Part,
        variants: impl Iterator<Item = &'a Variant>,
    ) -> Result<Self> {
        let variants = variants.map(|it| [it.problem.to_string(), it.config.to_string()]).collect();
        let sm_count = u16::try_from(sm_count).ok().and_then(NonZeroU16::new).unwrap_or(NonZeroU16::MAX);
        Ok(Self {
            arch,
            sm_count,
            call: part.kind.example()?.to_string(),
            single_steps: part.has_single_steps,
            variants,
        })
    }

    pub fn part(&self) -> Result<Part> {
        Ok(Part { kind: Kind::of(&self.call.parse()?), has_single_steps: self.single_steps })
    }

    pub fn target(&self) -> Target {
        Target { arch: self.arch, sm_count: self.sm_count.get().into() }
    }

    /// As far as this release knows them.
    pub fn variants(&self) -> impl Iterator<Item = Variant> {
        self.variants.iter().filter_map(|[call, config]| {
            let (problem, config): (Problem, Config) =
                call.parse().ok().zip(StoredConfig::of_line(config).parse().ok())?;
            let program = Arc::new(kernels::program(&problem, &config, &self.target()).ok()?);
            Some(Variant { problem, config, program })
        })
    }

    pub fn configs(&self) -> impl Iterator<Item = Config> {
        self.variants.iter().filter_map(|[_, config]| StoredConfig::of_line(config).parse().ok())
    }
}
