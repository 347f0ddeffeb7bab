//! One line of the tuning command's results.

use serde_json::{Value, json};

use super::output;
use crate::{
    db::{Machine, Record},
    kernels::Config,
    tune::{Candidate, Cause, Outcome, Rejection},
    workload::Workload,
};

pub struct Tuned {
    workload: Workload,
    winner: Result<(Config, Record), Rejection>,
    candidates: Vec<Candidate>,
    /// The winner is an earlier run's.
    is_kept: bool,
}

impl Tuned {
    pub fn measured(workload: Workload, outcome: Outcome, machine: &Machine) -> Self {
        let winner = outcome.winner(workload, machine);
        Self { workload, winner, candidates: outcome.candidates, is_kept: false }
    }

    pub fn kept(config: Config, record: Record) -> Self {
        Self {
            workload: record.workload,
            winner: Ok((config, record)),
            candidates: Vec::new(),
            is_kept: true,
        }
    }

    pub fn without_winner(workload: Workload, reason: Rejection) -> Self {
        Self { workload, winner: Err(reason), candidates: Vec::new(), is_kept: false }
    }

    pub fn record(&self) -> Option<&Record> {
        self.winner.as_ref().ok().map(|(_, record)| record)
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept
    }

    pub fn is_untried(&self) -> bool {
        self.winner.as_ref().is_err_and(|rejection| rejection.cause == Cause::Untried)
    }

    pub fn warn_of_defects(&self) {
        let rejected = self.candidates.iter().filter_map(|it| Some((&it.config, it.verdict.as_ref().err()?)));
        let defects: Vec<_> = rejected.filter(|(_, rejection)| rejection.is_defect()).collect();
        if let Some((config, rejection)) = defects.first() {
            let (workload, defective, all) = (self.workload, defects.len(), self.candidates.len());
            tracing::warn!(
                "{workload}: {defective} of {all} candidates are defective; `{config}` {rejection}"
            );
        }
    }

    pub fn cells(&self) -> [String; 5] {
        let shape = self.workload.to_string();
        match &self.winner {
            Ok((config, record)) => [
                shape,
                config.to_string(),
                output::time(record.time_us),
                format!("{:.1}", output::teraflops(self.workload.flops(), record.time_us)),
                gain(record).map_or("-".to_owned(), |gain| format!("×{gain:.3}")),
            ],
            Err(rejection) => [shape, rejection.headline(), String::new(), String::new(), String::new()],
        }
    }

    pub fn json(&self) -> Value {
        let candidate = |it: &Candidate| {
            json!({
                "config": it.config.to_string(),
                "heat_us": it.timing.heat_us,
                "final_us": it.timing.final_us,
                "error": it.verdict.as_ref().ok().map(|inspected| inspected.error),
                "resources": it.resources,
                "rejected": it.verdict.as_ref().err(),
            })
        };
        let (config, record) = self.winner.as_ref().ok().map(|(config, record)| (config, record)).unzip();
        json!({
            "shape": self.workload.to_string(),
            "problem": self.workload,
            "winner": config.map(Config::to_string),
            "time_us": record.map(|record| record.time_us),
            "tflops": record.map(|record| output::teraflops(self.workload.flops(), record.time_us)),
            "gain": record.and_then(gain),
            "search": record.map(|record| record.candidates.search),
            "kept": self.is_kept,
            "rejected": self.winner.as_ref().err(),
            "candidates": self.candidates.iter().map(candidate).collect::<Vec<_>>(),
        })
    }
}

/// The untuned default's time over the winner's.
fn gain(record: &Record) -> Option<f64> {
    Some(record.default_us? / record.time_us)
}
