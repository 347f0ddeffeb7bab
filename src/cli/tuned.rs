//! One line of the tuning command's results.

use serde_json::{Value, json};

use super::output;
use crate::{
    db::{Database, Machine, Record, Search},
    kernels::Config,
    tune::{Candidate, Cause, Outcome, Rejection},
    workload::Workload,
};

pub struct Tuned {
    pub workload: Workload,
    winner: Result<(Config, Record), Rejection>,
    candidates: Vec<Candidate>,
    /// The winner is an earlier run's.
    is_kept: bool,
}

impl Tuned {
    pub fn measured(workload: Workload, outcome: Outcome, machine: &Machine) -> Self {
        let winner = outcome.winner(workload.clone(), machine);
        Self { workload, winner, candidates: outcome.candidates, is_kept: false }
    }

    pub fn kept(config: Config, record: Record) -> Self {
        Self {
            workload: record.workload.clone(),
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

    /// The winner of a few replaces a record only by beating its config, or else its time.
    pub fn store(&self, database: &mut Database) {
        let Some(record) = self.record().cloned() else { return };
        let rival = database.rival_of(&record).filter(|_| record.candidates.search == Search::Partial);
        let has_raced = |held: &Record| {
            held.checked().is_ok_and(|(_, config)| self.candidates.iter().any(|it| it.config == config))
        };
        match rival {
            Some(held) if !has_raced(held) => database.merge(&Database::from_iter([record])),
            // It is only confirmed, and a fuller search says more.
            Some(held)
                if (&held.config, &held.measured_on) == (&record.config, &record.measured_on)
                    && held.candidates.search > Search::Partial => {}
            _ => database.insert(record),
        }
    }

    /// Of defects, and of any config that the user `named`.
    pub fn warn_of_rejections(&self, named: &[Config]) {
        let rejected = self.candidates.iter().filter_map(|it| Some((&it.config, it.verdict.as_ref().err()?)));
        let (defects, others): (Vec<_>, Vec<_>) = rejected.partition(|(_, rejection)| rejection.is_defect());
        for (config, rejection) in others.iter().filter(|(config, _)| named.contains(config)) {
            tracing::warn!("{}: `{config}` did not race: {rejection}", self.workload);
        }
        if let Some((config, rejection)) = defects.first() {
            let (workload, defective, all) = (&self.workload, defects.len(), self.candidates.len());
            tracing::warn!(
                "{workload}: {defective} of {all} candidates are defective; `{config}` {rejection}"
            );
        }
    }

    pub fn headline(&self) -> String {
        match &self.winner {
            Ok((config, record)) => {
                format!("{}: {} with {config}", self.workload, output::time(record.time_us))
            }
            Err(rejection) => format!("{}: {}", self.workload, rejection.headline()),
        }
    }

    pub fn cells(&self) -> [String; 6] {
        let shape = self.workload.to_string();
        match &self.winner {
            Ok((config, record)) => [
                shape,
                config.to_string(),
                output::time(record.time_us),
                format!("{:.1}", output::teraflops(self.workload.flops(), record.time_us)),
                output::gigabytes_a_second(&self.workload, record.time_us)
                    .map_or("-".to_owned(), |it| format!("{it:.0}")),
                record.gain().map_or("-".to_owned(), |gain| format!("×{gain:.3}")),
            ],
            Err(rejection) => {
                [shape, rejection.headline(), String::new(), String::new(), String::new(), String::new()]
            }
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
            "gb_per_s": record.and_then(|record| output::gigabytes_a_second(&self.workload, record.time_us)),
            "gain": record.and_then(Record::gain),
            "search": record.map(|record| record.candidates.search),
            "kept": self.is_kept,
            "rejected": self.winner.as_ref().err(),
            "candidates": self.candidates.iter().map(candidate).collect::<Vec<_>>(),
        })
    }
}
