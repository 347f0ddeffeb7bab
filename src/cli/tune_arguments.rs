//! The tuning command's flags, and the search that they ask for.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Args;

use super::{bundle::Reach, shard::Shard, suite::Selection};
use crate::{
    arch::Target,
    db::{Database, Dispatcher, Machine, Record, Search},
    error::Result,
    kernels::{self, Config},
    tune::Job,
    workload::Workload,
};

/// A search starts from the default and from so many records: dispatch's own choice, and the next nearest.
const RECORDS_TO_START_FROM: usize = 2;

#[derive(Args, Debug, Default, PartialEq)]
#[command(next_help_heading = "Tuning")]
#[group(skip)]
pub struct Arguments {
    /// End within this time, as in 90s, 5m or 1h30m, by searching less [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub budget: Option<Duration>,

    /// Tune one part of the problems, as in 3/8 [default: this task's in a Slurm array or Kubernetes job]
    #[arg(long, value_name = "N/COUNT")]
    pub shard: Option<Shard>,

    /// Also tune the shapes that the database has for this GPU and these kernels
    #[arg(long)]
    again: bool,

    /// Time every candidate at length, and drop none early
    #[arg(long, conflicts_with = "configs")]
    exhaustive: bool,

    /// Race only this config, as in "hopper block_q=128 pingpong", the default and dispatch's; may be repeated
    #[arg(long = "config", value_name = "CONFIG")]
    pub configs: Vec<Config>,

    /// When a candidate counts as hanging [default: 5s, and more for large problems]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub time_limit: Option<Duration>,

    /// The folder for the winners' sources and their bundle, which keeps its other shapes [default: out]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Bundle only the kernels of the problems' own batches and lengths
    #[arg(long)]
    sizes_only: bool,

    #[command(flatten)]
    pub selection: Selection,
}

fn duration(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(365 * 24 * 3600);
    let parsed = humantime::parse_duration(&text.to_lowercase()).ok().filter(|it| allowed.contains(it));
    parsed.ok_or_else(|| "give a time with its unit, as in 90s, 5m or 1h30m, from 100ms to 365d".to_owned())
}

impl Arguments {
    pub fn out(&self) -> &Path {
        self.out.as_deref().unwrap_or("out".as_ref())
    }

    /// With no problem named, the kinds would be no program's own, and would take thousands of kernels.
    pub fn reach(&self) -> Reach {
        let names_nothing = self.selection == Selection::default();
        if self.sizes_only || names_nothing { Reach::SizesOnly } else { Reach::Kinds }
    }

    pub fn search(&self) -> Search {
        match (self.exhaustive, self.configs.is_empty()) {
            (true, _) => Search::Exhaustive,
            (_, true) => Search::Usual,
            (_, false) => Search::Partial,
        }
    }

    pub fn job(&self, workload: Workload, target: &Target, dispatcher: &Dispatcher) -> Result<Job> {
        let problem = workload.problem()?;
        let starters = vec![kernels::default_config(&problem, target)?];
        let mut job = Job { starters, search: self.search(), ..Job::new(workload) };
        // A winner is stored, so it has to beat what it will replace.
        let recorded = if self.configs.is_empty() { RECORDS_TO_START_FROM } else { 1 };
        let recorded = dispatcher.choices(&problem, None).take(recorded).map(|choice| choice.config);
        self.configs.iter().cloned().chain(recorded).for_each(|config| job.add_starter(config));
        Ok(job)
    }

    /// The winner that an earlier run found on this machine with these kernels, unless it is to be ignored.
    pub fn earlier(
        &self,
        database: &Database,
        machine: &Machine,
        workload: &Workload,
    ) -> Option<(Config, Record)> {
        let counts = |it: &&Record| {
            !self.again && self.configs.is_empty() && it.measured_on.is_like(machine) && !it.is_stale()
        };
        let record = database.record_of(machine, workload).filter(counts)?;
        Some((record.checked().ok()?.1, record.clone()))
    }
}
