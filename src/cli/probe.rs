//! `sdpa-tune probe`: every family on one problem, with its mask and without.

use clap::Args;
use serde_json::{Value, json};

use super::{
    crew::{Crew, Size},
    mask_file,
    options::{self, Options},
    output,
    suite::warn_of_corner,
};
use crate::{
    db::Dispatcher,
    error::{Result, ensure},
    kernels::{Config, families_for},
    tune::{self, Candidate, Job, Limits, Outcome, Rejection, share_of_cells_skipped},
    workload::Grid,
};

#[derive(Args, Debug)]
pub struct Arguments {
    #[command(flatten)]
    grid: Grid,
}

/// The problem with one mask: each family at the config that dispatch has for it.
struct Variant {
    mask: String,
    job: Job,
    /// What dispatch picks when no family is forced.
    dispatched: Option<Config>,
    unsupported: Vec<(&'static str, Rejection)>,
}

struct Line {
    mask: String,
    /// A config, or only the family where it has none.
    kernel: String,
    is_dispatched: bool,
    result: Result<Measured, Rejection>,
}

#[derive(serde::Serialize)]
struct Measured {
    time_us: f64,
    tflops: f64,
    workspace_bytes: u64,
    skipped: f64,
    error: f64,
    /// Whether the output equals that of default dispatch with the mask, if that ran.
    same_bits: Option<bool>,
}

pub fn run(options: &Options, Arguments { grid }: &Arguments) -> Result<()> {
    let masked = masked_job(grid)?;
    warn_of_corner([&masked.workload]);
    let Crew { workers, toolchain, machine } =
        Crew::gather(options, Size::One)?.map_err(options::gpu_needed)?;
    let dispatcher =
        options::dispatcher_for(machine.target(), Some(&machine.gpu), &options.database_so_far()?)?;
    let workload = masked.workload.clone();
    let has_mask = masked.own_mask.is_some() || !workload.mask.is_none();
    let keep = workload.problem()?.options.keep.map(|_| "keep");
    let parts: Vec<_> = has_mask.then(|| &grid.mask[0][..]).into_iter().chain(keep).collect();
    let mut variants = Vec::new();
    if !parts.is_empty() {
        variants.push(Variant::new(&parts.join("+"), masked, &dispatcher)?);
    }
    variants.push(Variant::new("none", Job::new(workload.unmasked()?), &dispatcher)?);

    let jobs: Vec<_> = variants.iter().map(|variant| variant.job.clone()).collect();
    let (mut lines, mut dispatched_digest) = (Vec::new(), None);
    let progress = output::progress(jobs.len()).with_message(workload.to_string());
    let ended = tune::run(workers, toolchain, &jobs, Limits::default(), drop, |outcomes| {
        for (index, Outcome { candidates, .. }) in outcomes {
            let variant = &variants[index];
            if index == 0 {
                let dispatched = candidates.iter().find(|it| Some(&it.config) == variant.dispatched.as_ref());
                dispatched_digest = dispatched.and_then(|it| Some(it.verdict.as_ref().ok()?.digest));
            }
            lines.extend(variant.lines(candidates, dispatched_digest)?);
            progress.inc(1);
        }
        Ok(())
    });
    progress.finish_and_clear();

    if options.json {
        let lines: Vec<_> = lines.iter().map(Line::json).collect();
        output::print_json(&json!({ "gpu": machine.gpu, "problem": workload, "lines": lines }))?;
    } else {
        let headings =
            ["", "mask", ">time", ">TFLOP/s", ">extra memory", ">skipped", ">error", "same bits", "config"];
        output::print_table(headings, lines.iter().map(Line::cells))?;
        output::note(format_args!("{workload} on {}. * marks what dispatch picks.", machine.gpu));
    }
    ended
}

/// The problem of the command line, where a part of `--mask` may name a file.
fn masked_job(grid: &Grid) -> Result<Job> {
    let [mask] = &grid.mask[..] else { return Ok(Job::new(grid.one_workload()?)) };
    let (files, mut rules): (Vec<_>, Vec<_>) =
        mask.split('+').partition(|part| mask_file::is_file_name(part));
    rules.push("none");
    let mut grid = grid.clone();
    grid.mask = vec![rules.join("+")];
    let workload = grid.one_workload()?;
    let tensors = files.len() + usize::from(workload.mask.tensor.is_some());
    ensure!(tensors <= 1, Invalid, "mask `{mask}` has {tensors} tensors; give one");
    let own_mask = files.first().map(|file| mask_file::read(file, &workload)).transpose()?;
    Ok(Job { own_mask, ..Job::new(workload) })
}

impl Variant {
    fn new(mask: &str, mut job: Job, dispatcher: &Dispatcher) -> Result<Self> {
        let problem = job.problem()?;
        let dispatched = dispatcher.lookup(&problem, None).ok().map(|choice| choice.config.clone());
        let mut unsupported = Vec::new();
        for family in families_for(&problem) {
            match (&dispatched, dispatcher.lookup(&problem, Some(family))) {
                (Some(config), _) if config.family().name() == family.name() => {
                    job.starters.push(config.clone())
                }
                (_, Ok(choice)) => job.starters.push(choice.config.clone()),
                (_, Err(cause)) => unsupported.push((family.name(), cause.into())),
            }
        }
        Ok(Self { mask: mask.to_owned(), job, dispatched, unsupported })
    }

    fn lines(&self, candidates: Vec<Candidate>, dispatched_digest: Option<u64>) -> Result<Vec<Line>> {
        let (mut by_rules, mut with_scan) = (0.0, 0.0);
        // Where none ran, the mask may be too large to make.
        if candidates.iter().any(|candidate| candidate.verdict.is_ok()) {
            let inputs = self.job.inputs()?;
            [by_rules, with_scan] = [false, true].map(|it| share_of_cells_skipped(&inputs, it));
        }
        let line =
            |kernel, is_dispatched, result| Line { mask: self.mask.clone(), kernel, is_dispatched, result };
        let ran = candidates.into_iter().map(|Candidate { config, resources, verdict, timing }| {
            let scans = config.knobs().any(|(knob, value)| knob.name == "scan" && value != 0);
            let time_us = timing.final_us.unwrap_or(f64::NAN);
            let result = verdict.map(|inspected| Measured {
                time_us,
                tflops: output::teraflops(self.job.workload.flops(), time_us),
                workspace_bytes: resources.unwrap_or_default().workspace_bytes,
                skipped: if scans { with_scan } else { by_rules },
                error: inspected.error,
                same_bits: dispatched_digest.map(|digest| digest == inspected.digest),
            });
            line(config.to_string(), Some(&config) == self.dispatched.as_ref(), result)
        });
        let absent =
            self.unsupported.iter().map(|(family, why)| line((*family).to_owned(), false, Err(why.clone())));
        Ok(ran.chain(absent).collect())
    }
}

impl Line {
    fn cells(&self) -> [String; 9] {
        let (mark, mask) = (if self.is_dispatched { "*" } else { "" }.to_owned(), self.mask.clone());
        match &self.result {
            Ok(it) => [
                mark,
                mask,
                output::time(it.time_us),
                format!("{:.1}", it.tflops),
                output::size(it.workspace_bytes),
                format!("{:.0}%", 100.0 * it.skipped),
                format!("{:.1e}", it.error),
                it.same_bits.map_or("-", |same| if same { "yes" } else { "no" }).to_owned(),
                self.kernel.clone(),
            ],
            Err(rejection) => {
                let mut cells: [String; 9] = Default::default();
                [cells[0], cells[1], cells[8]] =
                    [mark, mask, format!("{}: {}", self.kernel, rejection.headline())];
                cells
            }
        }
    }

    fn json(&self) -> Value {
        json!({
            "mask": self.mask,
            "config": self.kernel,
            "dispatched": self.is_dispatched,
            "measured": self.result.as_ref().ok(),
            "rejected": self.result.as_ref().err(),
        })
    }
}
