//! One measurement: a workload, its fastest config, and what it was measured on.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::StoredConfig;
use crate::{
    arch::{Arch, Target},
    error::{Result, ensure},
    identity::hash_of_kernels,
    kernels::{self, Config},
    problem::Problem,
    workload::Workload,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    #[serde(rename = "problem")]
    pub workload: Workload,
    pub config: StoredConfig,
    pub time_us: f64,
    /// The second fastest config's time, if there was a second.
    pub runner_up_us: Option<f64>,
    /// The rule of thumb's time, unless that was rejected.
    pub default_us: Option<f64>,
    /// What became of all that raced. [`Candidates::of`] makes it; the default says nothing.
    #[serde(default)]
    pub candidates: Candidates,
    pub measured_on: Machine,
}

/// The summary of a search that `report` shows. Dispatch ignores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Candidates {
    #[serde(skip_serializing_if = "Search::is_usual")]
    pub search: Search,
    pub timed: u32,
    /// The fastest time, the three quartiles and the slowest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread_us: Option<[f64; 5]>,
    /// How many were not timed, by cause.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rejected: BTreeMap<String, u32>,
}

/// How thorough a search is, the least first. Tuning again skips what was searched well enough.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Search {
    /// Of given configs alone, or cut short by a budget.
    Partial,
    #[default]
    Usual,
    /// Every candidate is timed at length.
    Exhaustive,
}

impl Search {
    fn is_usual(&self) -> bool {
        *self == Self::Usual
    }
}

impl Candidates {
    /// `times_us` has the best estimate of each timed candidate, the winner and those dropped early
    /// included. `causes` has a short kebab-case name for each rejected one, such as `spills`; any
    /// name will do, and `report` prints it. Candidates that were never tried belong in neither.
    pub fn of(
        times_us: impl IntoIterator<Item = f64>,
        causes: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        let mut times: Vec<_> = times_us.into_iter().map(as_stored).collect();
        times.sort_by(f64::total_cmp);
        let spread = |last: usize| [0, 1, 2, 3, 4].map(|quarter| times[(quarter * last + 2) / 4]);
        let mut rejected = BTreeMap::new();
        causes.into_iter().for_each(|cause| *rejected.entry(cause.to_string()).or_default() += 1);
        let spread_us = times.len().checked_sub(1).map(spread);
        Self { search: Search::Usual, timed: times.len() as u32, spread_us, rejected }
    }
}

/// Rounds microseconds as files store them. No timer here resolves less than a nanosecond.
pub(super) fn as_stored(us: f64) -> f64 {
    if us < 1e12 { (us * 1e3).round() / 1e3 } else { us }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    pub gpu: String,
    pub arch: Arch,
    pub sm_count: u32,
    pub nvrtc: String,
    /// The [`hash_of_kernels`] that were timed.
    #[serde(rename = "templates")]
    pub kernels: String,
}

impl Machine {
    /// Each record adds [its own kernels](Record::with_current_kernels).
    pub fn new(gpu: &str, target: Target, nvrtc: impl fmt::Display) -> Self {
        let Target { arch, sm_count } = target;
        Self { gpu: gpu.to_owned(), arch, sm_count, nvrtc: nvrtc.to_string(), kernels: String::new() }
    }

    pub fn target(&self) -> Target {
        Target { arch: self.arch, sm_count: self.sm_count }
    }

    /// Whether the GPU and NVRTC are the same, whatever the kernels.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.gpu, self.target(), &self.nvrtc) == (&other.gpu, other.target(), &other.nvrtc)
    }
}

impl Record {
    /// For tests and benchmarks of lookup, which reads no time. This one was never measured.
    #[cfg(feature = "internals")]
    pub fn placeholder(workload: impl Into<Workload>, config: &Config, measured_on: Machine) -> Self {
        let (config, candidates) = (config.into(), Candidates::default());
        let record = Self {
            workload: workload.into(),
            config,
            time_us: 1.0,
            runner_up_us: None,
            default_us: None,
            candidates,
            measured_on,
        };
        record.with_current_kernels().expect("a config that is legal for the workload")
    }

    /// The untuned default's time over the winner's.
    pub fn gain(&self) -> Option<f64> {
        Some(self.default_us? / self.time_us)
    }

    /// The problem and its config, or the reason why this record cannot be used.
    pub fn checked(&self) -> Result<(Problem, Config)> {
        let (problem, config) = (self.workload.problem()?, self.config.parse()?);
        let sm_count = self.measured_on.sm_count;
        ensure!((1..=4096).contains(&sm_count), Invalid, "sm_count is {sm_count}; no GPU has that many");
        for time in [Some(self.time_us), self.runner_up_us, self.default_us].into_iter().flatten() {
            ensure!(time.is_finite() && time > 0.0, Invalid, "a time is {time}; measure again");
        }
        kernels::program(&problem, &config, &self.measured_on.target())?;
        Ok((problem, config))
    }

    /// Whether this release would run other kernels than those that were timed. A stale record still serves,
    /// so lookup never asks, and never waits for the rendering that this takes.
    pub fn is_stale(&self) -> bool {
        !self.hash_of_kernels().is_ok_and(|hash| hash == self.measured_on.kernels)
    }

    /// For a measurement that this release has just made.
    pub fn with_current_kernels(mut self) -> Result<Self> {
        self.measured_on.kernels = self.hash_of_kernels()?;
        Ok(self)
    }

    fn hash_of_kernels(&self) -> Result<String> {
        let (problem, config) = self.checked()?;
        hash_of_kernels(&kernels::program(&problem, &config, &self.measured_on.target())?)
    }
}

/// The record's TOML: a line a field, so that a new measurement changes few of them.
impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn line(formatter: &mut fmt::Formatter<'_>, key: &str, value: impl Serialize) -> fmt::Result {
            let mut text = String::new();
            value.serialize(toml::ser::ValueSerializer::new(&mut text)).map_err(|_| fmt::Error)?;
            writeln!(formatter, "{key} = {text}")
        }
        writeln!(formatter, "[[record]]")?;
        line(formatter, "problem", &self.workload)?;
        line(formatter, "config", &self.config)?;
        let times = [
            ("time_us", Some(self.time_us)),
            ("runner_up_us", self.runner_up_us),
            ("default_us", self.default_us),
        ];
        for (key, time) in times {
            time.map_or(Ok(()), |time| line(formatter, key, as_stored(time)))?;
        }
        if self.candidates != Candidates::default() {
            line(formatter, "candidates", &self.candidates)?;
        }
        line(formatter, "measured_on", &self.measured_on)
    }
}
