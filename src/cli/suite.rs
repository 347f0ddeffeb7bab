//! The flags that name a suite or a problem.

use clap::Args;

pub use crate::workload::suite::load;
use crate::{
    error::Result,
    workload::{
        Grid, Workload,
        suite::{distinct, names},
    },
};

/// The problems that a command works on.
#[derive(Args, Debug, Default, PartialEq)]
pub struct Selection {
    /// A built-in suite or a suite file; may be repeated
    #[arg(long, value_name = "NAME|FILE", conflicts_with = "Grid", long_help = suite_help())]
    suite: Vec<String>,

    #[command(flatten)]
    grid: Grid,
}

impl Selection {
    /// `None` where the command line names no problem.
    pub fn workloads(&self) -> Result<Option<Vec<Workload>>> {
        if !self.grid.is_empty() {
            return Ok(Some(distinct(self.grid.workloads_with_defaults()?)));
        }
        let suites = self.suite.iter().map(|suite| load(suite)).collect::<Result<Vec<_>>>()?;
        Ok((!suites.is_empty()).then(|| distinct(suites.concat())))
    }
}

fn suite_help() -> String {
    format!("A suite file, or a built-in suite: {}. May be repeated", names().join(", "))
}
