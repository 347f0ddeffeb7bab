//! `sdpa-tune` with no command: tune, store and show the winners.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};

use super::{
    artifacts::{Artifacts, Pick},
    gpu::Gpu,
    options::Options,
    output,
    suite::{self, Selection},
    untimed,
};
use crate::{
    arch::Target,
    cuda::Device,
    db::{Database, Machine, Record},
    error::{Result, ensure},
    kernels::{self, Config},
    tune::{self, Candidate, Job, Outcome, Rejection},
    workload::Workload,
};

#[derive(Args, Debug, Default, PartialEq)]
#[command(next_help_heading = "Tuning")]
#[group(skip)]
pub struct Arguments {
    /// Race only this config, as in "hopper block_q=128 block_k=128 pingpong", and the default; may be repeated
    #[arg(long = "config", value_name = "CONFIG")]
    pub configs: Vec<Config>,

    /// The folder for the winners' sources and their bundle [default: out]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    pub selection: Selection,
}

impl Arguments {
    pub fn out(&self) -> &Path {
        self.out.as_deref().unwrap_or("out".as_ref())
    }

    fn job(&self, workload: Workload, target: &Target) -> Result<Job> {
        let problem = workload.problem()?;
        if self.configs.is_empty() {
            return Ok(Job::new(workload, kernels::candidates(&problem, target)?));
        }
        let mut configs = vec![kernels::default_config(&problem, target)?];
        for config in &self.configs {
            if !configs.contains(config) {
                configs.push(config.clone());
            }
        }
        Ok(Job { seeded: configs.len(), ..Job::new(workload, configs) })
    }
}

/// One line of the table.
struct Tuned {
    workload: Workload,
    winner: Result<(Config, Record), Rejection>,
    candidates: Vec<Candidate>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let chosen = arguments.selection.workloads()?;
    let gpu = options.find_gpu()?;
    match &gpu.device {
        Ok(device) => {
            measure(options, arguments, &gpu, device, chosen.map_or_else(|| suite::load("default"), Ok)?)
        }
        Err(absence) => untimed::run(options, arguments, &gpu, absence, chosen),
    }
}

fn measure(
    options: &Options,
    arguments: &Arguments,
    gpu: &Gpu,
    device: &Device,
    workloads: Vec<Workload>,
) -> Result<()> {
    let (toolchain, path) = (gpu.toolchain()?, options.database_path()?);
    let machine = Machine::new(device.name(), gpu.target, toolchain.compiler.version());
    // A database that cannot be read or written is better found before the work than after it.
    Database::update(&path, |_| ())?;

    let (mut jobs, mut lines, mut unserved) = (Vec::new(), Vec::new(), Vec::new());
    for workload in workloads {
        match arguments.job(workload, &gpu.target) {
            Ok(job) => jobs.push(job),
            Err(cause) => {
                unserved.push(Tuned { workload, winner: Err(cause.into()), candidates: Vec::new() })
            }
        }
    }
    let progress = output::progress(jobs.len());
    let announce = |index: usize| {
        let describe =
            |job: &Job| format!("{}: {}", job.workload, output::count(job.configs.len(), "candidate"));
        progress.set_message(jobs.get(index).map(describe).unwrap_or_default());
    };
    announce(0);
    let ended = tune::run(device, toolchain, &jobs, |index, outcome| {
        let line = Tuned::new(jobs[index].workload, outcome, &machine);
        progress.suspend(|| line.warn_of_defects());
        let record = line.winner.as_ref().ok().map(|(_, record)| record.clone());
        lines.push(line);
        progress.inc(1);
        announce(index + 1);
        let Some(record) = record else { return Ok(()) };
        Database::update(&path, |database| match arguments.configs[..] {
            [] => database.insert(record),
            // The winner of a few must not displace a faster one from a full search.
            _ => database.merge(&Database::from_iter([record])),
        })
    });
    progress.finish_and_clear();

    lines.extend(unserved);
    if options.json {
        let shapes: Vec<_> = lines.iter().map(Tuned::json).collect();
        output::print_json(&json!({ "measured": true, "measured_on": machine, "shapes": shapes }))?;
    } else {
        output::print_table(
            ["shape", "winner", ">time", ">TFLOP/s", ">gain"],
            lines.iter().map(Tuned::cells),
        )?;
    }
    let records: Vec<_> = lines.iter().filter_map(|line| Some(&line.winner.as_ref().ok()?.1)).collect();
    let tuned = output::count(records.len(), "shape");
    output::note(format_args!("Tuned {tuned} on {} into {}.", device.name(), path.display()));
    ended?;
    if !records.is_empty() {
        let winners = Artifacts::compile(toolchain, &Pick::of_records(records.iter().copied()))?;
        output::note(winners.write(arguments.out(), &gpu.target)?);
    }
    let failed = lines.len() - records.len();
    ensure!(failed == 0, Unsupported, "found no winner for {}, as shown", output::count(failed, "shape"));
    Ok(())
}

impl Tuned {
    fn new(workload: Workload, outcome: Outcome, machine: &Machine) -> Self {
        let winner = outcome.winner(workload, machine);
        Self { workload, winner, candidates: outcome.0 }
    }

    fn warn_of_defects(&self) {
        let rejected = self.candidates.iter().filter_map(|it| Some((&it.config, it.verdict.as_ref().err()?)));
        let defects: Vec<_> = rejected.filter(|(_, rejection)| rejection.is_defect()).collect();
        if let Some((config, rejection)) = defects.first() {
            let (workload, defective, all) = (self.workload, defects.len(), self.candidates.len());
            tracing::warn!(
                "{workload}: {defective} of {all} candidates are defective; `{config}` {rejection}"
            );
        }
    }

    fn cells(&self) -> [String; 5] {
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

    fn json(&self) -> Value {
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
            "rejected": self.winner.as_ref().err(),
            "candidates": self.candidates.iter().map(candidate).collect::<Vec<_>>(),
        })
    }
}

/// The untuned default's time over the winner's.
fn gain(record: &Record) -> Option<f64> {
    Some(record.default_us? / record.time_us)
}
