//! One measurement: a workload, its fastest config, and what it was measured on.

use std::{collections::BTreeMap, fmt, iter};

use serde::{Deserialize, Serialize};
use toml::Value;

use crate::{
    arch::{Arch, Target},
    error::{Result, ensure, error},
    files::as_text,
    kernels::{self, Config},
    problem::Problem,
    render::templates_hash,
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
    #[serde(with = "as_text")]
    pub arch: Arch,
    pub sm_count: u32,
    pub nvrtc: String,
    /// The [`templates_hash`] of the kernels that were timed.
    pub templates: String,
}

impl Machine {
    /// For measurements of this release's templates.
    pub fn new(gpu: &str, target: Target, nvrtc: impl fmt::Display) -> Self {
        let Target { arch, sm_count } = target;
        Self {
            gpu: gpu.to_owned(),
            arch,
            sm_count,
            nvrtc: nvrtc.to_string(),
            templates: templates_hash().to_owned(),
        }
    }

    pub fn target(&self) -> Target {
        Target { arch: self.arch, sm_count: self.sm_count }
    }

    pub fn has_current_templates(&self) -> bool {
        self.templates == templates_hash()
    }
}

/// A config as its file spells it, unchecked, so that rewriting the file loses nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "SpelledConfig", into = "SpelledConfig")]
pub struct StoredConfig {
    pub family: String,
    /// Each name and its value as TOML, all ended by a zero. A map would take ten times the memory.
    knobs: Box<str>,
}

#[derive(Serialize, Deserialize)]
struct SpelledConfig {
    family: String,
    #[serde(flatten)]
    knobs: BTreeMap<String, Value>,
}

impl StoredConfig {
    fn new<'a>(family: &str, knobs: impl Iterator<Item = (&'a str, Value)>) -> Self {
        let mut text = String::new();
        for (name, value) in knobs {
            // `Value` is slow to spell itself, and a database has many.
            let value = match value {
                Value::Boolean(on) => on.to_string(),
                Value::Integer(number) => number.to_string(),
                other => other.to_string(),
            };
            text.extend([name, "\0", &value, "\0"]);
        }
        Self { family: family.to_owned(), knobs: text.as_str().into() }
    }

    fn knobs(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut words = self.knobs.split_terminator('\0');
        iter::from_fn(move || words.next().zip(words.next()))
    }
}

impl TryFrom<SpelledConfig> for StoredConfig {
    type Error = &'static str;

    fn try_from(SpelledConfig { family, knobs }: SpelledConfig) -> Result<Self, Self::Error> {
        if knobs.keys().any(|name| name.contains('\0')) {
            return Err("a knob has U+0000 in its name");
        }
        Ok(Self::new(&family, knobs.iter().map(|(name, value)| (name.as_str(), value.clone()))))
    }
}

impl From<StoredConfig> for SpelledConfig {
    fn from(config: StoredConfig) -> Self {
        let value = |text: &str| text.parse().unwrap_or_else(|_| Value::from(text));
        let knobs = config.knobs().map(|(name, text)| (name.to_owned(), value(text))).collect();
        Self { family: config.family, knobs }
    }
}

impl From<&Config> for StoredConfig {
    fn from(config: &Config) -> Self {
        let knobs = config.knobs().map(|(knob, value)| {
            (knob.name, if knob.is_switch() { Value::from(value != 0) } else { Value::from(value) })
        });
        Self::new(config.family().name(), knobs.collect::<BTreeMap<_, _>>().into_iter())
    }
}

impl Record {
    /// For tests and benchmarks of lookup, which reads no time. This one was never measured.
    #[cfg(feature = "internals")]
    pub fn placeholder(workload: Workload, config: &Config, measured_on: Machine) -> Self {
        let (config, candidates) = (config.into(), Candidates::default());
        Self { workload, config, time_us: 1.0, runner_up_us: None, default_us: None, candidates, measured_on }
    }

    /// The untuned default's time over the winner's.
    pub fn gain(&self) -> Option<f64> {
        Some(self.default_us? / self.time_us)
    }

    /// The problem and its config, or the reason why this record cannot be used.
    pub fn checked(&self) -> Result<(Problem, Config)> {
        let (problem, config) = (self.workload.problem()?, self.parse_config()?);
        let sm_count = self.measured_on.sm_count;
        ensure!((1..=4096).contains(&sm_count), Invalid, "sm_count is {sm_count}; no GPU has that many");
        for time in [Some(self.time_us), self.runner_up_us, self.default_us].into_iter().flatten() {
            ensure!(time.is_finite() && time > 0.0, Invalid, "a time is {time}; measure again");
        }
        kernels::program(&problem, &config, &self.measured_on.target())?;
        Ok((problem, config))
    }

    fn parse_config(&self) -> Result<Config> {
        let (family, knobs) = (&self.config.family, || self.config.knobs());
        let known = kernels::family(family)?.knobs();
        // Other templates may have had knobs that these lack. A misspelt knob is told apart by
        // the one that it displaced.
        let is_retired = |name: &str| {
            let displaced =
                |knob: &str| knobs().all(|it| it.0 != knob) && strsim::damerau_levenshtein(knob, name) <= 2;
            !self.measured_on.has_current_templates()
                && !known.iter().any(|it| it.name == name || displaced(it.name))
        };
        let values = knobs().filter(|(name, _)| !is_retired(name)).map(|(name, value)| {
            let number = value.parse().ok().or_else(|| value.parse::<bool>().ok().map(u32::from));
            let number = number
                .ok_or_else(|| error!(Invalid, "{name} is {value}; give a whole number, true or false"))?;
            Ok((name, number))
        });
        Config::from_names(family, values.collect::<Result<Vec<_>>>()?)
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
        line(formatter, "problem", self.workload)?;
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
