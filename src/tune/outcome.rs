//! What became of each candidate of a problem.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{inspect::Inspected, race::Timing};
use crate::{
    db::{Candidates, Machine, Record, Search},
    error::{Error, ErrorKind},
    kernels::Config,
    workload::Workload,
};

/// Why a candidate, or a whole problem, was not timed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    pub cause: Cause,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Unsupported,
    Spills,
    Serialized,
    OutOfMemory,
    DoesNotCompile,
    Wrong,
    Faults,
    Hangs,
    Failed,
    Untried,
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

    pub fn out_of_time() -> Self {
        Self::new(Cause::Untried, "the budget ran out")
    }

    /// For a table's cell: without a compiler's log.
    pub fn headline(&self) -> String {
        self.to_string().lines().next().unwrap_or_default().to_owned()
    }

    /// Whether it shows a fault in a kernel, and not just a poor or impossible choice.
    pub fn is_defect(&self) -> bool {
        matches!(self.cause, Cause::DoesNotCompile | Cause::Wrong | Cause::Failed)
            || self.spoils_the_process()
    }

    pub(super) fn spoils_the_process(&self) -> bool {
        matches!(self.cause, Cause::Faults | Cause::Hangs)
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
            Cause::Faults => "faults:",
            Cause::Hangs => "hangs:",
            Cause::Failed => "failed:",
            Cause::Untried => "untried, because",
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

impl Candidate {
    pub(super) fn rejected(config: Config, rejection: Rejection) -> Self {
        Self { config, resources: None, verdict: Err(rejection), timing: Timing::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// The job's starters first, in their order.
    pub candidates: Vec<Candidate>,
    /// The job's own, unless the budget cut it short.
    pub search: Search,
}

impl Outcome {
    /// Of a job that could not be set up.
    pub(super) fn forfeit(starters: &[Config], rejection: &Rejection) -> Self {
        let candidates = starters.iter().map(|config| Candidate::rejected(config.clone(), rejection.clone()));
        Self { candidates: candidates.collect(), search: Search::Partial }
    }

    /// With their times, the fastest first.
    pub(super) fn finalists(&self) -> Vec<(&Config, f64)> {
        let mut finalists: Vec<_> =
            self.candidates.iter().filter_map(|it| Some((&it.config, it.timing.final_us?))).collect();
        finalists.sort_by(|one, other| one.1.total_cmp(&other.1));
        finalists
    }

    /// The fastest config and its record, or else why the first was rejected. That is the untuned default.
    pub fn winner(&self, workload: Workload, machine: &Machine) -> Result<(Config, Record), Rejection> {
        let (finalists, default) = (self.finalists(), &self.candidates[0]);
        let Some(&(config, time_us)) = finalists.first() else {
            return Err(default.verdict.clone().expect_err("a default that is right runs in the final"));
        };
        let causes = self.candidates.iter().filter_map(|it| Some(it.verdict.as_ref().err()?.cause));
        // The clock drifts between the stages, so a loser of the heat keeps its distance from the winner there.
        let in_heat = self.candidates.iter().find(|it| it.config == *config).and_then(|it| it.timing.heat_us);
        let as_in_final = |heat_us: f64| time_us * (heat_us / in_heat.unwrap_or(time_us)).max(1.0);
        let candidates = Candidates::of(
            self.candidates.iter().filter_map(|it| it.timing.final_us.or(it.timing.heat_us.map(as_in_final))),
            causes.filter(|&cause| cause != Cause::Untried).map(Cause::name),
        );
        let record = Record {
            workload,
            config: config.into(),
            time_us,
            runner_up_us: finalists.get(1).map(|&(_, us)| us),
            default_us: default.timing.final_us,
            candidates: Candidates { search: self.search, ..candidates },
            measured_on: machine.clone(),
        };
        Ok((config.clone(), record.with_current_kernels()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        arch::{Arch, Target},
        kernels,
        problem::DType,
        workload::Outline,
    };

    #[test]
    fn a_spread_is_on_the_clock_of_the_final() {
        let (workload, target) =
            (Workload::from(Outline::new(DType::Bf16, [4, 16, 4096, 64])), Target::typical(Arch::SM_90));
        let configs = kernels::candidates(&workload.problem().unwrap(), &target).unwrap();
        let candidate = |(config, (heat_us, final_us))| Candidate {
            config,
            resources: None,
            verdict: Ok(Inspected { error: 0.0, digest: 0 }),
            timing: Timing { heat_us: Some(heat_us), final_us },
        };
        let times = [(80.0, Some(100.0)), (96.0, None)];
        let candidates = configs.into_iter().zip(times).map(candidate).collect();
        let outcome = Outcome { candidates, search: Search::Usual };
        let (_, record) = outcome.winner(workload, &Machine::new("none", target, "none")).unwrap();
        assert_eq!(record.candidates.spread_us, Some([100.0, 100.0, 120.0, 120.0, 120.0]));
    }
}
