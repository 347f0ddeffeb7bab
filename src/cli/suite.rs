//! The flags that name a model, a suite or a problem.

use clap::Args;

use super::model;

use crate::{
    error::Result,
    problem::Causal,
    workload::{
        Grid, Workload,
        suite::{distinct, load, names},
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

    #[command(flatten)]
    model: model::Arguments,
}

impl Selection {
    /// `None` where the command line names no problem.
    pub fn workloads(&self) -> Result<Option<Vec<Workload>>> {
        let mut workloads = match self.model.read(&self.grid)? {
            Some((_, of_model)) => of_model,
            None if self.grid.is_empty() => Vec::new(),
            None => self.grid.workloads_with_defaults()?,
        };
        for suite in &self.suite {
            workloads.extend(load(suite)?);
        }
        warn_of_corner(&workloads);
        Ok((!workloads.is_empty()).then(|| distinct(workloads)))
    }
}

/// Of the first workload that is causal from the top left, and so hides most of its keys from every query.
pub fn warn_of_corner<'a>(workloads: impl IntoIterator<Item = &'a Workload>) {
    let is_cut_short = |it: &&Workload| it.causal == Some(Causal::TopLeft) && it.len_q <= it.len_k / 2;
    if let Some(workload) = workloads.into_iter().find(is_cut_short) {
        let seen = match workload.len_q {
            1 => "its one query see one key".to_owned(),
            queries => format!("its queries see only the first {queries} keys"),
        };
        tracing::warn!(
            "{workload}: causality from the top left lets {seen}; for queries that continue a cache, give --causal bottom-right"
        );
    }
}

fn suite_help() -> String {
    format!("A suite file, or a built-in suite: {}. May be repeated", names().join(", "))
}
