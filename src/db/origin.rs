//! A choice of config, and where it came from.

use std::{fmt, sync::Arc};

use super::Record;
use crate::{kernels::Config, plan::Program};

/// Where a config was found. Earlier sources win over later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// The user's tuning database.
    User,
    /// The records of a bundle.
    Bundle,
    /// The measurements that ship with this crate.
    Shipped,
    /// No measurement applied.
    RuleOfThumb,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::User => "the user's database",
            Self::Bundle => "the bundle",
            Self::Shipped => "the shipped database",
            Self::RuleOfThumb => "the rule of thumb",
        })
    }
}

/// Why a plan has its config. `Display` says so in one line.
#[derive(Clone, Debug)]
pub struct Origin {
    source: Source,
    exact: bool,
    pub(crate) record: Option<Arc<Record>>,
    /// If the config is not the one that the source gave.
    substitute: Option<Substitute>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Substitute {
    /// The source's config would need a kernel outside its kind's set.
    WithinKind,
    /// A kernel could not be had.
    Fallback,
}

impl Origin {
    pub(super) fn new(source: Source, exact: bool, record: Option<Arc<Record>>) -> Self {
        Self { source, exact, record, substitute: None }
    }

    pub(super) fn of_substitute(&self, substitute: Substitute) -> Self {
        Self { exact: false, substitute: Some(substitute), ..self.clone() }
    }

    /// Whether the plan has another config than it should, as a kernel was not in the bundle and could not be
    /// compiled. It may be much slower. The rest of the origin is that of the config it should have.
    pub fn is_fallback(&self) -> bool {
        self.substitute == Some(Substitute::Fallback)
    }

    /// Where the config was found.
    pub fn source(&self) -> Source {
        self.source
    }

    /// Whether it was measured on this very shape, and not borrowed from a near one.
    pub fn is_exact(&self) -> bool {
        self.exact
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.substitute {
            Some(Substitute::WithinKind) => "its kind's nearest kernel to that of ",
            Some(Substitute::Fallback) => "a fallback, for want of a kernel for the choice of ",
            None => "",
        })?;
        let record = match (&self.record, self.source) {
            (Some(record), _) => record,
            (None, Source::Bundle) => return write!(formatter, "the bundle: packed with no measurement"),
            (None, source) => return source.fmt(formatter),
        };
        let Record { workload, time_us, measured_on, .. } = &**record;
        let shape = match (self.exact, workload.mask.tensor) {
            (true, None) => "this shape".to_owned(),
            // Dispatch does not see what a mask holds, so that may have been another pattern.
            (true, Some(tensor)) => format!("this shape, under the mask {tensor}"),
            (false, _) => format!("the nearest shape, {workload}"),
        };
        write!(formatter, "{}: {shape}, {time_us:.1} µs on {}", self.source, measured_on.gpu)
    }
}

/// A config that is legal for its problem, and the steps that prove it.
#[derive(Clone, Debug)]
pub struct Choice {
    pub config: Config,
    pub origin: Origin,
    pub program: Arc<Program>,
}
