//! What became of each candidate of a problem.

use std::fmt;

use serde::Serialize;

use super::{inspect::Inspected, race::Timing};
use crate::{
    db::{Candidates, Machine, Record},
    error::{Error, ErrorKind},
    kernels::Config,
    workload::Workload,
};

/// Why a candidate, or a whole problem, was not timed.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rejection {
    pub cause: Cause,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Unsupported,
    Spills,
    Serialized,
    OutOfMemory,
    DoesNotCompile,
    Wrong,
    Failed,
}

impl Cause {
    /// As files spell it.
    fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }
}

impl Rejection {
    pub fn new(cause: Cause, detail: impl ToString) -> Self {
        Self { cause, detail: detail.to_string() }
    }

    /// For a table's cell: without a compiler's log.
    pub fn headline(&self) -> String {
        self.to_string().lines().next().unwrap_or_default().to_owned()
    }

    /// Whether it shows a fault in a kernel, and not just a poor or impossible choice.
    pub fn is_defect(&self) -> bool {
        matches!(self.cause, Cause::DoesNotCompile | Cause::Wrong | Cause::Failed)
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::Unsupported => Cause::Unsupported,
            ErrorKind::OutOfMemory => Cause::OutOfMemory,
            ErrorKind::Compile => Cause::DoesNotCompile,
            _ => Cause::Failed,
        };
        Self::new(cause, error)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let opening = match self.cause {
            Cause::Unsupported => "unsupported, because",
            Cause::Spills => "spills",
            Cause::Serialized => "serialised:",
            Cause::OutOfMemory => "out of memory:",
            Cause::DoesNotCompile => "does not compile:",
            Cause::Wrong => "is wrong:",
            Cause::Failed => "failed:",
        };
        write!(formatter, "{opening} {}", self.detail)
    }
}

/// What a candidate takes up: the most of any of its kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Resources {
    pub registers: u32,
    pub spilled_bytes: u32,
    pub shared_bytes: u32,
    pub workspace_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub config: Config,
    /// Known once it has compiled.
    pub resources: Option<Resources>,
    pub verdict: Result<Inspected, Rejection>,
    pub timing: Timing,
}

/// The candidates in the order of their job's configs.
#[derive(Clone, Debug)]
pub struct Outcome(pub Vec<Candidate>);

impl Outcome {
    /// The fastest config and its record, or else why the first was rejected. That is the untuned default.
    pub fn winner(&self, workload: Workload, machine: &Machine) -> Result<(Config, Record), Rejection> {
        let mut finalists: Vec<_> =
            self.0.iter().filter_map(|it| Some((&it.config, it.timing.final_us?))).collect();
        finalists.sort_by(|one, other| one.1.total_cmp(&other.1));
        let default = &self.0[0];
        let Some(&(config, time_us)) = finalists.first() else {
            return Err(default.verdict.clone().expect_err("a default that is right runs in the final"));
        };
        let record = Record {
            workload,
            config: config.into(),
            time_us,
            runner_up_us: finalists.get(1).map(|&(_, us)| us),
            default_us: default.timing.final_us,
            candidates: Candidates::of(
                self.0.iter().filter_map(|it| it.timing.final_us.or(it.timing.heat_us)),
                self.0.iter().filter_map(|it| Some(it.verdict.as_ref().err()?.cause.name())),
            ),
            measured_on: machine.clone(),
        };
        Ok((config.clone(), record))
    }
}
